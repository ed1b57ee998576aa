"""A packed batch gives the loss and gradients of its examples run alone or padded."""

import math
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from pretrained_models import (
    SOURCE_LENGTHS,
    TARGET_LENGTHS,
    build_random_model,
    compute_loss_and_gradients,
    create_sequences,
    get_flat_gradient,
)

from samestep.models.hf_packing import ARCHITECTURES
from samestep.models.packing import PackingOptions, PaddedSequences, pack_sequences
from samestep.models.wrappers import PretrainedClassifier, PretrainedLM, PretrainedT5

BUILTIN_TYPES = ["builtin", "builtin_seq2seq", "builtin_classifier", "builtin_embedder"]
PADDED_TYPES = ["big_bird", "mpnet", "xlm", "opt"]
ENCODER_TYPES = [name for name, each in ARCHITECTURES.items() if each.pooling_module]
OPTIONS = [PackingOptions(), PackingOptions(static_shapes=True)]


def compute_padded_loss(model):
    """Run the transformers model itself on the padded batch."""
    ids, mask, segments, labels = create_sequences(SOURCE_LENGTHS)
    if isinstance(model, PretrainedT5):
        target = create_sequences(TARGET_LENGTHS)
        decoder_ids = target.input_ids.clone()
        decoder_ids[:, 0] = model.inner.config.decoder_start_token_id
        logits = model.inner(ids, attention_mask=mask, decoder_input_ids=decoder_ids).logits
        return F.cross_entropy(logits.mT, target.labels, reduction="sum")
    if isinstance(model, PretrainedLM):
        return F.cross_entropy(model.inner(ids).logits.mT, labels, reduction="sum")
    extra_inputs = {"token_type_ids": segments} if model.has_segments else {}
    output = model.inner(ids, attention_mask=mask.long(), **extra_inputs)
    if isinstance(model, PretrainedClassifier):
        return output.logits.sin().sum()
    means = (output.last_hidden_state * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
    return means.sin().sum()


@pytest.mark.parametrize(
    ("model_type", "head", "changes"),
    [
        *((name, None, {}) for name in [*ARCHITECTURES, *PADDED_TYPES]),
        *((name, "embedder", {}) for name in [*ENCODER_TYPES, "mpnet"]),
        ("modernbert", None, {"classifier_pooling": "mean"}),
        ("deberta-v2", None, {"position_biased_input": False, "share_att_key": True}),
        ("deberta-v2", None, {"conv_kernel_size": 3}),
        ("bert", None, {"gradient_checkpointing": True}),
        ("gpt2", None, {"scale_attn_by_inverse_layer_idx": True}),
    ],
)
def test_packed_pass_matches_the_padded_pass_of_transformers(model_type, head, changes):
    model = build_random_model(model_type, head, **changes)
    expected_loss = compute_padded_loss(model)
    expected = expected_loss.detach(), get_flat_gradient(expected_loss, model)
    assert model.supports_packing == (
        model_type in ARCHITECTURES and "conv_kernel_size" not in changes
    )
    for options in OPTIONS:
        actual = compute_loss_and_gradients(model, options)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("model_type", BUILTIN_TYPES)
def test_packed_pass_matches_each_example_alone(model_type, options):
    model, loss = build_random_model(model_type), 0
    sides = [SOURCE_LENGTHS, TARGET_LENGTHS][: 1 + model_type.endswith("seq2seq")]
    for index in range(len(SOURCE_LENGTHS)):
        example = [
            PaddedSequences(*(x[index, None, : lengths[index]] for x in create_sequences(lengths)))
            for lengths in sides
        ]
        if model_type == "builtin":
            logits = model(example[0].input_ids)
            loss += F.cross_entropy(logits.mT, example[0].labels, reduction="sum")
        else:
            output = model(*pack_sequences(example, PackingOptions()))
            loss += output.sin().sum() if output.ndim else output
    expected = loss.detach(), get_flat_gradient(loss, model)
    actual = compute_loss_and_gradients(model, options)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


def emulate_varlen_attn(q, k, v, cu_q, cu_k, max_q, max_k, *, scale, window_size):
    """Compute FlashAttention's variable-length attention one sequence at a time."""
    assert (cu_q.dtype, cu_q[-1], cu_k[-1]) == (torch.int32, len(q), len(k))
    lengths = cu_q.diff().tolist(), cu_k.diff().tolist()
    assert max(lengths[0]) <= max_q and max(lengths[1]) <= max_k
    left, right = (math.inf if size < 0 else size for size in window_size)
    outputs = []
    for sequence in zip(q.split(lengths[0]), k.split(lengths[1]), v.split(lengths[1]), strict=True):
        assert bool(len(sequence[0])) == bool(len(sequence[1]))
        distances = torch.arange(len(sequence[0]))[:, None] - torch.arange(len(sequence[1]))
        mask = (distances <= left) & (-distances <= right)
        heads_first = (x.transpose(0, 1) for x in sequence)
        outputs.append(
            F.scaled_dot_product_attention(*heads_first, mask, scale=scale).transpose(0, 1)
        )
    return torch.cat(outputs)


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("model_type", [*BUILTIN_TYPES, "bert", "modernbert", "gpt2", "qwen3"])
def test_varlen_arguments_describe_the_same_attention(model_type, options, monkeypatch):
    kernel = Mock(wraps=emulate_varlen_attn)
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", kernel)
    model = build_random_model(model_type)
    actual = compute_loss_and_gradients(model, replace(options, varlen=True))
    assert kernel.called
    torch.testing.assert_close(
        actual, compute_loss_and_gradients(model, options), atol=1e-4, rtol=1e-3
    )


@pytest.mark.parametrize("model_type", [*BUILTIN_TYPES, *ARCHITECTURES])
@torch.no_grad()
def test_no_example_attends_to_another(model_type):
    model = build_random_model(model_type).eval()

    def run_examples(changed_index):
        sides = [create_sequences(SOURCE_LENGTHS)]
        if hasattr(model, "generate"):
            sides.append(create_sequences(TARGET_LENGTHS))
        for side in sides:
            side.input_ids[changed_index] = 2
        batches = pack_sequences(sides, PackingOptions())
        assert len(batches[0].rows.token_indices) < len(SOURCE_LENGTHS)
        if hasattr(model, "encode"):
            return model(*batches)[:, 0]
        return batches[-1].sum_sequences(model(*batches, reduce=False))

    unchanged = run_examples([])
    for index in (1, 5):
        assert (run_examples(index) != unchanged).nonzero().flatten().tolist() == [index]


@given(
    lengths=st.lists(st.tuples(st.integers(1, 90), st.integers(1, 30)), min_size=1, max_size=40),
    static_shapes=st.booleans(),
)
def test_rows_hold_every_token_once_and_pair_the_sides(lengths, static_shapes):
    sides = [create_sequences(side_lengths) for side_lengths in zip(*lengths, strict=True)]
    batches = pack_sequences(sides, PackingOptions(static_shapes=static_shapes))
    row_indices = []
    for side, batch in zip(sides, batches, strict=True):
        ids, sequence_ids = batch.rows.to_rows(batch.input_ids), batch.rows.sequence_ids
        for index in range(len(lengths)):
            assert torch.equal(ids[sequence_ids == index], side.input_ids[index][side.mask[index]])
        count = int(side.mask.sum())
        assert torch.equal(batch.rows.from_rows(ids)[0, :count], side.input_ids[side.mask])
        assert batch.cu_seqlens.diff().max() <= batch.max_seqlen
        assert batch.cu_seqlens[-1] == batch.input_ids.numel() > count
        row_indices.append([set(row.tolist()) - {-1} for row in sequence_ids])
    assert row_indices[0] == row_indices[1]


@pytest.mark.parametrize("model_type", ["builtin_classifier", "builtin_embedder", "bert"])
def test_an_encoder_also_takes_the_padded_tensors_of_a_custom_task(model_type):
    model, sequences = build_random_model(model_type), create_sequences(SOURCE_LENGTHS)
    expected = model(*pack_sequences([sequences], PackingOptions()))
    torch.testing.assert_close(model(*sequences[:3]), expected)


@pytest.mark.parametrize("model_type", ["builtin", "llama"])
def test_the_loss_goes_through_the_forward_hooks_of_the_head(model_type):
    model, calls = build_random_model(model_type), []
    expected = compute_loss_and_gradients(model, PackingOptions())
    model.get_output_embeddings().register_forward_hook(lambda *_: calls.append(None))
    torch.testing.assert_close(compute_loss_and_gradients(model, PackingOptions()), expected)
    assert calls


@pytest.mark.parametrize("model_type", ["builtin_classifier", "electra", "big_bird"])
def test_a_classifier_head_runs_in_float32_under_autocast(model_type):
    model = build_random_model(model_type)
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(*create_sequences(SOURCE_LENGTHS)[:3])
    assert (logits != logits.bfloat16()).all()


def test_a_batch_of_empty_sequences_has_finite_outputs():
    ids = torch.zeros(2, 3, dtype=torch.long)
    assert build_random_model("builtin_embedder")(ids, ids > 0).isfinite().all()
