from itertools import product

import pytest
import torch
from factories import build_language_model, compute_unpacked_logits
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from samestep.models.encoder_decoder import EncoderDecoder
from samestep.models.generation import compute_sampling_probabilities, generate_tokens
from samestep.models.packing import PackingOptions, PaddedSequences, pack_sequences
from samestep.models.protocols import BeamSearchConfig
from samestep.models.transformer import TransformerConfig
from samestep.settings import GenerationConfig

CPU = torch.device("cpu")


@pytest.mark.parametrize("top_p", [0.01, 0.6, 1.0])
@pytest.mark.parametrize("top_k", [1, 5, 100])
@pytest.mark.parametrize("temperature", [0.5, 2.0])
def test_probabilities_equal_those_of_transformers(temperature, top_k, top_p):
    expected = logits = torch.randn(1, 30, generator=torch.Generator().manual_seed(0))
    for warp in (
        TemperatureLogitsWarper(temperature),
        TopKLogitsWarper(top_k),
        TopPLogitsWarper(top_p),
    ):
        expected = warp(None, expected)
    config = GenerationConfig(temperature=temperature, top_k=top_k, top_p=top_p)
    torch.testing.assert_close(
        compute_sampling_probabilities(logits[0], config), expected[0].softmax(0)
    )


@pytest.mark.parametrize("prompt", [[3], [1, 2, 3], list(range(12))])
@pytest.mark.parametrize("small", [True, False])
@torch.no_grad()
def test_greedy_text_equals_a_plain_loop_also_past_the_context(prompt, small, monkeypatch):
    monkeypatch.setattr("samestep.models.causal_lm._MAX_FP32_DECODING_PARAMETERS", 10**9 * small)
    model, ids, seen = build_language_model().model, list(prompt), min(8, len(prompt))
    for _ in range(20):
        ids.append(int(model(torch.tensor([ids[-seen:]]))[0, -1].argmax()))
        seen = seen + 1 if seen < 8 else 4
    generated = generate_tokens(
        model, prompt, 8, GenerationConfig(temperature=0, max_new_tokens=20), CPU
    )
    assert prompt + list(generated) == ids


@torch.no_grad()
def test_the_seed_decides_the_text():
    model = build_language_model().model
    first, again, other = (
        list(generate_tokens(model, [1], 8, GenerationConfig(seed=s), CPU)) for s in (0, 0, 1)
    )
    assert first == again != other


EOS = 0


def create_translator(vocab_size, seed):
    torch.manual_seed(seed)
    model = EncoderDecoder(None, vocab_size, TransformerConfig(1, 16, 2, 32, 100, 0), 2, tied=False)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=1.5 * parameter.shape[1] ** -0.5)
    lengths = torch.tensor([3, 1, 6, 2, 4, 5])
    return model.requires_grad_(False), torch.randint(vocab_size, (6, 6)), lengths


def run_beam_search(model, sources, lengths, limits, num_beams, penalty):
    padded = PaddedSequences(sources, torch.arange(sources.shape[1]) < lengths[:, None])
    (source,) = pack_sequences([padded], PackingOptions())
    states, mask = source.unpack(model(source), slice(None))
    return model.generate(states, mask, limits, BeamSearchConfig(EOS, num_beams, penalty))


def compute_log_probs(model, source, texts):
    """Of each token after each prefix of equally long texts: with no cache and no padding."""
    inputs = torch.tensor([[EOS, *text] for text in texts])
    return compute_unpacked_logits(model, source.expand(len(texts), -1), inputs).log_softmax(-1)


@pytest.mark.parametrize("penalty", [0, 1, 2])
@pytest.mark.parametrize("seed", range(3))
def test_a_wide_beam_equals_brute_force(seed, penalty):
    model, sources, lengths = create_translator(4, seed)
    limits, expected = torch.tensor([4, 2, 0, 4, 3, 1]), []
    for source, length, limit in zip(sources, lengths, limits, strict=True):
        scores = {}
        for size in range(limit + 1):
            texts = list(product([1, 2, 3], repeat=size))
            targets = torch.tensor([[*text, EOS] for text in texts])[..., None]
            totals = compute_log_probs(model, source[:length], texts).gather(2, targets).sum((1, 2))
            scores |= dict(zip(texts, totals / (size + 1) ** penalty, strict=True))
        expected.append(list(max(scores, key=scores.get)))
    assert run_beam_search(model, sources, lengths, limits, 128, penalty) == expected
    assert penalty < 2 or any(expected)


def run_reference_beam_search(model, source, limit, num_beams):
    """One row, until `num_beams` texts have ended and the best of them is ahead of every beam."""
    live, ended = {(): 0.0}, {}
    while live:
        log_probs = compute_log_probs(model, source, list(live))[:, -1].tolist()
        longer = {
            (*text, token): score + log_prob
            for (text, score), token_log_probs in zip(live.items(), log_probs, strict=True)
            for token, log_prob in enumerate(token_log_probs)
            if len(text) < limit or token == EOS
        }
        kept = sorted(longer, key=longer.get)[-num_beams:]
        ended |= {text: longer[text] / len(text) for text in kept if text[-1] == EOS}
        live = {text: longer[text] for text in kept if text[-1] != EOS}
        so_far = [score / len(text) for text, score in live.items()]
        if len(ended) >= num_beams and max(ended.values()) >= max(so_far, default=-torch.inf):
            break
    return list(max(ended, key=ended.get)[:-1])


@pytest.mark.parametrize("num_beams", [1, 3])
@pytest.mark.parametrize(("vocab_size", "seed"), [(5, 0), (5, 1), (9, 2), (200, 3)])
def test_a_batch_equals_a_plain_search_of_each_row(vocab_size, seed, num_beams):
    model, sources, lengths = create_translator(vocab_size, seed)
    limits = 2 * lengths + 1
    rows = zip(sources, lengths, limits, strict=True)
    expected = [
        run_reference_beam_search(model, source[:length], limit, num_beams)
        for source, length, limit in rows
    ]
    assert run_beam_search(model, sources, lengths, limits, num_beams, 1.0) == expected


def test_finished_rows_leave_the_batch():
    (model, sources, lengths), sizes = create_translator(200, 0), []
    model.decoder.stack.register_forward_hook(lambda _, inputs, out: sizes.append(len(out)))
    run_beam_search(model, sources, lengths, lengths, 2, 1.0)
    assert sizes == [6, 6, 5, 4, 3, 2, 1]
