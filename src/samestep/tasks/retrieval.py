"""Retrieval metrics: each text is a query against all candidates of its split."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from samestep.tasks.base import Metrics
from samestep.tasks.contrastive import split_query_indices

_RECALL_AT = (1, 10)
_TIE_TOLERANCE = 1e-6  # The cosines of equal embeddings differ by less than this.


def compute_pair_metrics(embeddings: Tensor, text_ids: np.ndarray) -> Metrics:
    """Rank each anchor's positive among the distinct positives and negatives.

    `text_ids` identifies equal texts. The anchor and its other positives are not negatives.
    """
    candidate_ids, first_indices = np.unique(text_ids[:, 1:], return_index=True)
    candidates = embeddings[:, 1:].flatten(0, 1)[torch.from_numpy(first_indices)]
    positive_ids = candidate_ids.searchsorted(text_ids[:, 1])

    def get_relevance_masks(indices: Tensor) -> tuple[Tensor, Tensor]:
        queries, inverse = np.unique(text_ids[indices.numpy(), 0], return_inverse=True)
        matching_pairs = np.flatnonzero(np.isin(text_ids[:, 0], queries))
        excluded = queries[:, None] == candidate_ids
        pair_rows = queries.searchsorted(text_ids[matching_pairs, 0])
        excluded[pair_rows, positive_ids[matching_pairs]] = True
        positive_mask = positive_ids[indices.numpy(), None] == np.arange(len(candidate_ids))
        return torch.from_numpy(positive_mask), torch.from_numpy(~excluded[inverse])

    return _compute_ranking_metrics(embeddings[:, 0], candidates, get_relevance_masks)


def compute_label_metrics(embeddings: Tensor, classes: Tensor) -> Metrics:
    """Rank all other texts for each one. A text whose label is unique is not counted."""

    def get_relevance_masks(indices: Tensor) -> tuple[Tensor, Tensor]:
        same_label = classes[indices, None] == classes
        return same_label & (indices[:, None] != torch.arange(len(classes))), ~same_label

    return _compute_ranking_metrics(embeddings[:, 0], embeddings[:, 0], get_relevance_masks)


def _compute_ranking_metrics(
    queries: Tensor,
    candidates: Tensor,
    get_relevance_masks: Callable[[Tensor], tuple[Tensor, Tensor]],
) -> Metrics:
    """`get_relevance_masks` marks the positives and negatives of queries. Negatives win ties."""
    rank_chunks = []
    for indices in split_query_indices(len(queries), candidates):
        positive_mask, negative_mask = get_relevance_masks(indices)
        similarities = queries[indices] @ candidates.T
        best = similarities.masked_fill(~positive_mask, -2).amax(1, keepdim=True)
        is_ranked_higher = negative_mask & ~(similarities < best - _TIE_TOLERANCE)
        rank_chunks.append(1 + is_ranked_higher.sum(1)[positive_mask.any(1)])
    ranks = torch.cat(rank_chunks).double()
    recalls = {f"recall@{k}": ranks <= k for k in _RECALL_AT}
    return {k: float(v.sum()) / max(1, len(v)) for k, v in {"mrr": 1 / ranks, **recalls}.items()}
