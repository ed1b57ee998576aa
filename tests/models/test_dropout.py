"""Keyed dropout has the statistics of dropout, and masks that do not depend on the sharding."""

import numpy as np
import pytest
import torch
from pretrained_models import SOURCE_LENGTHS, build_random_model, create_sequences

from samestep.models.dropout import (
    KeyedDropout,
    compute_token_keys,
    draw_sequence_keys,
    dropout_scope,
)
from samestep.models.packing import PackingOptions, PaddedSequences, pack_sequences


def draw_keys(step, sequence_count=300, seq_len=100):
    with dropout_scope(0, step, range(sequence_count)):
        sequence_keys = draw_sequence_keys(sequence_count)
    return torch.from_numpy(compute_token_keys(sequence_keys[:, None], np.arange(seq_len)))


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_each_channel_is_dropped_with_probability_p_and_keeps_its_mean(p):
    x = torch.ones(300, 100, 9, requires_grad=True)
    output = KeyedDropout(p, site=0)(x, draw_keys(0), residual=torch.full_like(x, 2)) - 2
    assert (output == 0).float().mean((0, 1)).tolist() == pytest.approx([p] * 9, abs=0.012)
    assert output.mean().item() == pytest.approx(1, abs=0.01)
    output.sum().backward()
    torch.testing.assert_close(x.grad, output)


def test_masks_are_uncorrelated_across_sites_steps_examples_positions_and_channels():
    mask, other_site, other_step = (
        KeyedDropout(0.5, site).get_mask(draw_keys(seed), 16, torch.float32)
        for site, seed in [(0, 0), (1, 0), (0, 1)]
    )
    for other in (other_site, other_step, *(mask.roll(1, dim) for dim in range(3))):
        assert abs(torch.corrcoef(torch.stack([mask.flatten(), other.flatten()]))[0, 1]) < 0.015


def test_the_compiled_form_has_the_same_mask():
    dropout, inputs = KeyedDropout(0.3, site=0), (torch.ones(5, 7, 16), draw_keys(0, 5, 7))
    assert torch.equal(torch.compile(dropout, backend="eager")(*inputs), dropout(*inputs))


def test_two_passes_of_a_custom_task_get_different_masks():
    model, ids = build_random_model("builtin", dropout=0.3), create_sequences([5, 5]).input_ids
    with dropout_scope(0, 0, range(2)):
        first, second = model.hidden(ids), model.hidden(ids)
    with dropout_scope(0, 0, range(1, 2)):
        torch.testing.assert_close(model.hidden(ids[1:]), first[1:])
    assert not torch.allclose(first, second, atol=0.1)


@pytest.mark.parametrize(
    "model_type",
    [
        *("builtin", "builtin_seq2seq", "builtin_classifier", "builtin_embedder", "bert"),
        *("roberta", "distilbert", "electra", "modernbert", "deberta-v2", "big_bird", "mpnet"),
        *("xlm", "gpt2", "opt", "openai-gpt", "t5"),
    ],
)
def test_outputs_with_dropout_do_not_depend_on_the_micro_batch_or_the_generator(model_type):
    model, count = build_random_model(model_type, dropout=0.2), len(SOURCE_LENGTHS)

    def run_examples(start, stop, step=0, static_shapes=False):
        torch.manual_seed(start + stop)
        longest = max(SOURCE_LENGTHS[start:stop])
        side = PaddedSequences(*(x[start:stop, :longest] for x in create_sequences(SOURCE_LENGTHS)))
        options = model.get_packing_options(PackingOptions(static_shapes=static_shapes))
        with dropout_scope(0, step, range(start, stop)):
            if hasattr(model, "loss") and not model.supports_packing:
                return model.loss(side.input_ids, side.labels, side.mask)
            output = model(*pack_sequences([side] * (1 + hasattr(model, "generate")), options))
        return output[: stop - start].sin().sum() if output.ndim else output

    expected = run_examples(0, count)
    torch.testing.assert_close(
        run_examples(0, 3) + run_examples(3, 4) + run_examples(4, count), expected
    )
    torch.testing.assert_close(run_examples(0, count, static_shapes=True), expected)
    assert abs(run_examples(0, count, step=1) - expected) > 1e-4


@pytest.mark.parametrize("model_type", ["bert", "distilbert", "xlm"])
@torch.no_grad()
def test_dropout_spreads_the_logits_as_in_transformers(model_type):
    no_attention_dropout = {"attention_probs_dropout_prob": 0.0, "attention_dropout": 0.0}
    model = build_random_model(model_type, dropout=None, **no_attention_dropout)
    ids = torch.tensor([[2, 30, 31, 32, 3]]).expand(8000, -1)
    actual, expected = model(ids), model.inner(ids).logits
    torch.testing.assert_close(actual.std(0), expected.std(0), rtol=0.05, atol=0)
    assert expected.std(0).min() > 0.01


def test_a_module_that_is_called_twice_draws_two_masks():
    model, masks = build_random_model("roberta", dropout=0.5), []
    model.inner.classifier.dropout.register_forward_hook(lambda *call: masks.append(call[2] == 0))
    model(*create_sequences(SOURCE_LENGTHS)[:2])
    first, second = masks
    assert 0.3 < (first == second).float().mean() < 0.7
