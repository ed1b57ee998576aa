"""Autoregressive decoding: sampling and beam search."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from samestep.models.attention import AttentionMask
from samestep.models.cache import LayerCache
from samestep.models.ops import topk_log_probs
from samestep.models.packing import PackedBatch
from samestep.models.protocols import BeamSearchConfig, CausalLanguageModel
from samestep.models.transformer import EncoderOutput
from samestep.settings import GenerationConfig


def generate_tokens(
    model: CausalLanguageModel,
    prompt_ids: list[int],
    context_length: int,
    config: GenerationConfig,
    device: torch.device,
) -> Iterator[int]:
    """Yield up to `config.max_new_tokens` ids that follow `prompt_ids`.

    The model never sees more than `context_length` tokens. A full cache is refilled from the
    latter half of the context, which costs one pass every `context_length / 2` tokens.
    """
    generator = torch.Generator().manual_seed(config.seed)
    ids = list(prompt_ids)
    pending_ids, cached_count = ids[-context_length:], 0
    decode_step = model.create_decode_step(context_length)
    for _ in range(config.max_new_tokens):
        if cached_count + len(pending_ids) > context_length:
            pending_ids, cached_count = ids[-max(1, context_length // 2) :], 0
            decode_step = model.create_decode_step(context_length)
        logits = decode_step(torch.tensor(pending_ids, device=device))
        cached_count += len(pending_ids)
        probabilities = compute_sampling_probabilities(logits.float().cpu(), config)
        pending_ids = [int(torch.multinomial(probabilities, 1, generator=generator))]
        ids += pending_ids
        yield ids[-1]


def compute_sampling_probabilities(logits: Tensor, config: GenerationConfig) -> Tensor:
    """Apply temperature, top-k and top-p, in that order, to logits of shape (vocab_size,)."""
    if config.temperature < 1e-6:
        return torch.zeros_like(logits).index_fill_(0, logits.argmax(), 1)
    logits = (logits - logits.max()) / config.temperature
    if config.top_k is not None and config.top_k < len(logits):
        logits = logits.masked_fill(logits < logits.topk(config.top_k).values[-1], -torch.inf)
    if config.top_p < 1:
        probabilities, order = logits.softmax(0).sort(descending=True)
        logits[order[probabilities.cumsum(0) - probabilities >= config.top_p]] = -torch.inf
    return logits.softmax(0)


def beam_search(
    decoder: nn.Module,
    encoder: EncoderOutput,
    caches: list[LayerCache],
    max_lengths: Tensor,
    config: BeamSearchConfig,
) -> list[list[int]]:
    """Return the best output of at most `max_lengths[i]` ids for each example `i`.

    Decoding starts from EOS and ends with it. An example leaves the batch once no longer
    hypothesis can beat its best one, or once `num_beams` have finished and no beam is ahead.

    An example's beams share one row of the caches, as a tree in which each token attends to its
    ancestors. Reordering beams therefore reorders a mask, not the keys and values.
    """
    eos_token_id, num_beams, length_penalty = config
    batch_size, device = len(max_lengths), max_lengths.device
    results = max_lengths.new_full((batch_size, int(max_lengths.max()) + 1), eos_token_id)
    active = torch.arange(batch_size, device=device)
    best_scores = torch.full((batch_size,), -torch.inf, device=device)
    finished_counts = torch.zeros_like(max_lengths)
    scores = torch.zeros(batch_size, 1, device=device)  # (examples, beams)
    beams = max_lengths.new_full((batch_size, 1, 1), eos_token_id)  # (examples, beams, length)
    tree_mask = torch.ones(batch_size, 1, 1, dtype=torch.bool, device=device)
    for length in range(1, results.shape[1] + 1):
        batch = PackedBatch(beams[..., -1], max_lengths.new_full((1, 1), length - 1), length)
        logits = decoder(batch, encoder=encoder, caches=caches, tree_mask=tree_mask)
        token_log_probs, ids = _find_candidates(logits, max_lengths < length, config)
        totals = (scores[..., None] + token_log_probs).flatten(1)
        scores, selected = totals.topk(min(num_beams, totals.shape[1]))
        parents = torch.arange(len(active), device=device)[:, None], selected // ids.shape[2]
        beams = torch.cat([beams[parents], ids.flatten(1).gather(1, selected)[..., None]], dim=2)
        diagonal = torch.eye(selected.shape[1], dtype=torch.bool, device=device)
        tree_mask = torch.cat([tree_mask[parents], diagonal.expand(len(active), -1, -1)], dim=2)

        is_finished = beams[..., -1] == eos_token_id
        score, beam = torch.where(is_finished, scores / length**length_penalty, -torch.inf).max(1)
        improved = (score > best_scores).nonzero()[:, 0]
        results[active[improved], :length] = beams[improved, beam[improved], 1:]
        finished_counts += (is_finished & scores.isfinite()).sum(1)
        best_scores = best_scores.maximum(score)
        scores = scores.masked_fill(is_finished, -torch.inf)

        final_lengths = torch.where(finished_counts < num_beams, max_lengths + 1, length)
        can_improve = scores.amax(1) / final_lengths**length_penalty > best_scores
        if not can_improve.any():
            break
        if not can_improve.all():
            kept = _compact_active_indices(can_improve)
            for cache in caches:
                cache.select_batch_indices(kept)
            assert encoder.mask.dense is not None
            encoder = encoder._replace(mask=AttentionMask(False, encoder.mask.dense[kept]))
            active, max_lengths, finished_counts, best_scores = (
                x[kept] for x in (active, max_lengths, finished_counts, best_scores)
            )
            scores, beams, tree_mask = scores[kept], beams[kept], tree_mask[kept]
    return [ids[: ids.index(eos_token_id)] for ids in results.tolist()]


def _find_candidates(
    logits: Tensor, must_end: Tensor, config: BeamSearchConfig
) -> tuple[Tensor, Tensor]:
    """Return each beam's best log-probabilities and their ids. `must_end` allows only EOS."""
    eos_log_probs = logits[must_end].float().log_softmax(-1)[..., config.eos_token_id]
    log_probs, ids = topk_log_probs(logits, config.num_beams)
    log_probs[must_end], ids[must_end] = -torch.inf, config.eos_token_id
    log_probs[must_end, :, 0] = eos_log_probs
    return log_probs, ids


def _compact_active_indices(is_active: Tensor) -> Tensor:
    """Return the active indices. The last ones fill the gaps, so that few cache rows move."""
    count = int(is_active.sum())
    indices = torch.arange(count, device=is_active.device)
    indices[~is_active[:count]] = count + is_active[count:].nonzero()[:, 0]
    return indices
