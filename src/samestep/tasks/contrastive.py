"""Embedding losses. Each takes unit vectors of (batch_size, column_count, hidden_size).

Each yields summed losses and target counts in chunks, so that a large batch never holds all of its
pairwise similarities at once.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

LossChunks = Iterator[tuple[Tensor, Tensor]]
_SIMILARITY_CHUNK_SIZE = 1 << 22
_MASKED_LOGIT = -1e4  # An infinite one would give NaN in a fully masked row.


def split_query_indices(query_count: int, candidates: Tensor) -> tuple[Tensor, ...]:
    """Split the query indices into chunks that can be compared with all `candidates` at once."""
    chunk_size = max(1, _SIMILARITY_CHUNK_SIZE // len(candidates))
    return torch.arange(query_count, device=candidates.device).split(chunk_size)


def compute_pair_cosines(embeddings: Tensor) -> Tensor:
    return (embeddings[:, 0] * embeddings[:, 1]).sum(1)


def compute_in_batch_loss(embeddings: Tensor, scale: float) -> LossChunks:
    """Classify each anchor's positive among all positives and negatives of the batch."""
    for indices in split_query_indices(len(embeddings), embeddings):
        logits = scale * embeddings[indices, 0] @ embeddings[:, 1:].transpose(0, 1).flatten(0, 1).T
        yield F.cross_entropy(logits, indices, reduction="sum"), logits.new_full((), len(indices))


def compute_supervised_contrastive_loss(
    embeddings: Tensor, scale: float, classes: Tensor
) -> LossChunks:
    """Treat the other texts with the same label as positives (Khosla et al., 2020)."""
    for indices in split_query_indices(len(embeddings), embeddings):
        is_self = indices[:, None] == torch.arange(len(embeddings), device=indices.device)
        positive_mask = (classes[indices, None] == classes) & ~is_self
        logits = (scale * embeddings[indices, 0] @ embeddings[:, 0].T).masked_fill(
            is_self, _MASKED_LOGIT
        )
        losses = -(logits.log_softmax(1) * positive_mask).sum(1) / positive_mask.sum(1).clamp(min=1)
        yield losses.sum(), positive_mask.any(1).sum().float()


def compute_cosent_loss(embeddings: Tensor, scale: float, scores: Tensor) -> LossChunks:
    """log(1 + sum of exp(a - b)) over the scaled cosines a and b where a's score is the lower.

    By Su, 2022. Sorting by score gives each b its sum over a, with no table of all pairs.
    """
    scores, order = scores.sort(stable=True)
    logits, zero = scale * compute_pair_cosines(embeddings)[order], embeddings.new_zeros(1)
    lower = torch.cat([zero + _MASKED_LOGIT, logits.logcumsumexp(0)])[
        torch.searchsorted(scores, scores)
    ]
    count = embeddings.new_full((), len(embeddings))
    yield count * torch.cat([zero, lower - logits]).logsumexp(0), count


def compute_cosine_loss(embeddings: Tensor, scale: float, scores: Tensor) -> LossChunks:
    yield (
        (compute_pair_cosines(embeddings) - scores).square().sum(),
        embeddings.new_full((), len(embeddings)),
    )
