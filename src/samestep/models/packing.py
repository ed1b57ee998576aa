"""The packed batch: sequences laid end to end, which is the input of every built-in model.

Batches are packed on the host, after sharding, so packing never changes the examples of a step.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from samestep.models.dropout import compute_token_keys, draw_sequence_keys

IGNORE_INDEX = -100
_MIN_BUCKET_STEP, _MAX_BUCKET_STEP = 64, 512  # In tokens.
_MAX_SHARED_PADDING = 1024  # Tokens that a side may gain in order to share the other's bucket.
_FILLER_SEQUENCES = 4  # Enough that none is longer than the largest bucket step.
_MIN_STATIC_ROW_LENGTH = 64


@dataclass(frozen=True)
class PackingOptions:
    static_shapes: bool = False  # Round all sizes up to buckets, for CUDA graphs and compilation.
    varlen: bool = False  # Attention reads `cu_seqlens`, so no `RowLayout` is built.
    share_rows: bool = True  # False gives each sequence its own row of the `RowLayout`.
    alignment: int = 1  # Without `static_shapes`, the token count is a multiple of this.
    dropout: bool = False  # Draw `token_keys`.


class RowLayout(NamedTuple):
    """The packed tokens arranged in a rectangle, for attention kernels that need one.

    Short sequences share a row, and a block-diagonal mask keeps them apart.
    """

    token_indices: Tensor  # (row_count, row_length): the token in each slot; any if it is empty.
    sequence_ids: Tensor  # (row_count, row_length): that token's sequence; -1 if it is empty.
    slot_indices: Tensor  # (token_count,): each token's index in the flattened rectangle.

    def to_rows(self, values: Tensor) -> Tensor:
        """Rearrange (1, token_count, ...) as (row_count, row_length, ...)."""
        slots = values.squeeze(0).index_select(0, self.token_indices.flatten())
        return slots.unflatten(0, self.token_indices.shape)

    def from_rows(self, values: Tensor) -> Tensor:
        """Rearrange (row_count, row_length, ...) as (1, token_count, ...)."""
        return values.flatten(0, 1).index_select(0, self.slot_indices)[None]

    def build_mask(self, keys: RowLayout, causal: bool) -> Tensor:
        """Return which slots of `keys` each slot may attend to: (row_count, queries, keys)."""
        query_ids = self.sequence_ids[:, :, None]
        # An empty slot attends to its whole row, since a softmax over nothing is NaN.
        mask = (query_ids == keys.sequence_ids[:, None]) | (query_ids < 0)
        return mask.tril() if causal else mask


class PackedBatch(NamedTuple):
    """Token sequences, either packed into one row or as a rectangle of one sequence per row.

    A packed row ends with filler sequences that have no labels. Before them come
    `sequence_capacity` sequences, of which the last are empty if shapes are static. A rectangle
    has no `cu_seqlens`, and only causal models take one, since it may be padded on the right.
    """

    input_ids: Tensor  # (1, token_count), or (batch_size, seq_len).
    position_ids: Tensor  # (1, token_count), or (1, seq_len).
    max_seqlen: int  # An upper bound on the length of any sequence.
    token_keys: Tensor | None = None  # Like `input_ids`. None disables dropout.
    token_type_ids: Tensor | None = None  # Like `input_ids`.
    labels: Tensor | None = None  # Like `input_ids`: each position's target, or IGNORE_INDEX.
    label_indices: Tensor | None = None  # If set, logits are needed only at these flat indices.
    cu_seqlens: Tensor | None = None  # int32 offsets of all sequences, filler included.
    sequence_ids: Tensor | None = None  # (token_count,).
    rows: RowLayout | None = None

    @property
    def label_mask(self) -> Tensor:
        """Whether each position has a label, in the shape of `input_ids`."""
        assert self.labels is not None
        return self.labels != IGNORE_INDEX

    @property
    def start_indices(self) -> Tensor:
        """The index of each sequence's first token, of shape (sequence_capacity,)."""
        assert self.cu_seqlens is not None
        return self.cu_seqlens[: -_FILLER_SEQUENCES - 1]

    @property
    def lengths(self) -> Tensor:
        """The token count of each sequence, of shape (sequence_capacity,)."""
        assert self.cu_seqlens is not None
        return self.cu_seqlens[:-_FILLER_SEQUENCES].diff()

    def count_tokens(self) -> int:
        """Return the number of tokens without the filler. Call it only on the host."""
        return (
            self.input_ids.numel()
            if self.cu_seqlens is None
            else int(self.cu_seqlens[-_FILLER_SEQUENCES - 1])
        )

    def sum_sequences(self, values: Tensor) -> Tensor:
        """Sum values of shape (*input_ids.shape, ...) over each sequence's tokens."""
        if self.sequence_ids is None:
            return values.sum(1)
        sums = values.new_zeros(len(self.start_indices) + 1, *values.shape[2:])
        return sums.index_add(0, self.sequence_ids, values.squeeze(0))[:-1]

    def mean_pool(self, hidden_states: Tensor) -> Tensor:
        """Return the float32 mean of each sequence, of shape (sequence_capacity, hidden_size)."""
        return self.sum_sequences(hidden_states.float()) / self.lengths.clamp(min=1)[:, None]

    def unpack(self, values: Tensor, sequences: slice) -> tuple[Tensor, Tensor]:
        """Return `values` of some sequences, padded to the longest, and their attention mask."""
        lengths = self.lengths[sequences, None]
        positions = torch.arange(int(lengths.max()), device=lengths.device)
        mask = positions < lengths
        return values[0, self.start_indices[sequences, None] + positions * mask], mask


class PaddedSequences(NamedTuple):
    """Right-padded sequences on the host. All tensors are (sequence_count, seq_len)."""

    input_ids: Tensor
    mask: Tensor
    token_type_ids: Tensor | None = None
    labels: Tensor | None = None


def round_up_to_bucket(token_count: int) -> int:
    """Return the next static size. There are four per doubling, at most 512 tokens apart."""
    step = min(_MAX_BUCKET_STEP, max(_MIN_BUCKET_STEP, (1 << token_count.bit_length()) // 8))
    return _round_up(token_count, step)


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _next_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def build_rectangular_batch(
    input_ids: Tensor, labels: Tensor | None = None, dropout: bool = False
) -> PackedBatch:
    """Wrap `input_ids` of shape (batch_size, seq_len), on any device, without packing them."""
    batch_size, seq_len = input_ids.shape
    token_keys = None
    if dropout:
        if input_ids.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("dropout keys are generated on the host during the forward pass")
        keys = compute_token_keys(draw_sequence_keys(batch_size)[:, None], np.arange(seq_len))
        token_keys = torch.from_numpy(keys).to(input_ids.device, non_blocking=True)
    position_ids = torch.arange(seq_len, device=input_ids.device)[None]
    return PackedBatch(input_ids, position_ids, seq_len, token_keys, labels=labels)


def select_labeled_positions(batch: PackedBatch, static_shapes: bool = False) -> PackedBatch:
    """Set `label_indices` of a batch on the host, if some of its positions have no label."""
    assert batch.labels is not None
    ignored = batch.labels.numpy().ravel() == IGNORE_INDEX
    count = max(1, len(ignored) - int(ignored.sum()))
    if static_shapes:
        count = round_up_to_bucket(count)
    # Each further static shape costs a capture, which a small saving does not repay.
    if count >= len(ignored) * (0.8 if static_shapes else 1):
        return batch
    indices = np.argsort(ignored, kind="stable")[:count]
    return batch._replace(label_indices=torch.from_numpy(indices))


def pack_sequences(sides: Sequence[PaddedSequences], options: PackingOptions) -> list[PackedBatch]:
    """Pack each side of a batch, such as its sources and its targets.

    Sequence `i` of every side lands in the same row of its `RowLayout`, for cross-attention.
    """
    lengths = np.stack([np.count_nonzero(side.mask.numpy(), axis=1) for side in sides])
    token_counts, capacity = _choose_sizes(lengths, options)
    batches = [
        _pack_side(side, side_lengths, token_count, capacity, options)
        for side, side_lengths, token_count in zip(sides, lengths, token_counts, strict=True)
    ]
    if options.varlen:
        return batches
    row_lengths = lengths.max(1).clip(min=1)
    if options.static_shapes:
        row_lengths[:] = max(_MIN_STATIC_ROW_LENGTH, _next_power_of_two(int(lengths.max())))
    row_indices, starts = _assign_rows(lengths, row_lengths, options.share_rows)
    row_count = int(row_indices.max()) + 1
    if options.static_shapes:
        row_count = max(2, _next_power_of_two(row_count))
    layouts = []
    for batch, start, row_length in zip(batches, starts, row_lengths.tolist(), strict=True):
        first_slots = row_indices * row_length + start
        layouts.append(_build_row_layout(batch, first_slots, row_count, row_length))
    return [batch._replace(rows=rows) for batch, rows in zip(batches, layouts, strict=True)]


def pad_examples(values: Tensor, batch: PackedBatch) -> Tensor:
    """Pad one value per sequence, of shape (sequence_count,), to the batch's capacity."""
    padding = len(batch.start_indices) - len(values)
    return F.pad(values, (0, padding)) if padding else values


def _choose_sizes(lengths: np.ndarray, options: PackingOptions) -> tuple[list[int], int]:
    """Return each side's token count, including the filler, and the sequence capacity."""
    minimum_counts, sequence_count = (lengths.sum(1) + _FILLER_SEQUENCES).tolist(), lengths.shape[1]
    if not options.static_shapes:
        return [_round_up(count, options.alignment) for count in minimum_counts], sequence_count
    token_counts = [round_up_to_bucket(count) for count in minimum_counts]
    capacity = max(2, _next_power_of_two(sequence_count))
    if len(token_counts) > 1:  # The sides' buckets multiply, so they are coarser.
        capacity = 4 ** (capacity.bit_length() // 2)
        if max(token_counts) <= min(2 * min(token_counts), min(token_counts) + _MAX_SHARED_PADDING):
            token_counts = [max(token_counts)] * len(token_counts)
    return token_counts, capacity


def _pack_side(
    side: PaddedSequences,
    lengths: np.ndarray,
    token_count: int,
    capacity: int,
    options: PackingOptions,
) -> PackedBatch:
    mask = side.mask.numpy().astype(bool, copy=False)
    sequence_count, real_count = len(lengths), int(lengths.sum())
    filler_count = token_count - real_count
    max_seqlen = max(int(lengths.max()), filler_count)
    if options.static_shapes:
        max_seqlen = _next_power_of_two(max(_MAX_BUCKET_STEP, int(lengths.max())))

    def append_filler(values: np.ndarray, value: int = 0) -> Tensor:
        filled = np.full((1, token_count), value, np.int64)
        filled[0, :real_count] = values
        return torch.from_numpy(filled)

    def pack(values: Tensor | None, value: int = 0) -> Tensor | None:
        return None if values is None else append_filler(values.numpy()[mask], value)

    cu_seqlens = np.full(capacity + 1 + _FILLER_SEQUENCES, real_count, np.int32)
    cu_seqlens[:sequence_count] = lengths.cumsum() - lengths
    filler_ends = filler_count * np.arange(1, _FILLER_SEQUENCES + 1) // _FILLER_SEQUENCES
    cu_seqlens[-_FILLER_SEQUENCES:] += filler_ends
    sequence_ids = np.arange(sequence_count).repeat(lengths)
    position_ids = np.arange(real_count) - cu_seqlens[sequence_ids]
    token_keys = None
    if options.dropout:
        sequence_keys = draw_sequence_keys(sequence_count)[sequence_ids]
        token_keys = append_filler(compute_token_keys(sequence_keys, position_ids))
    return PackedBatch(
        input_ids=append_filler(side.input_ids.numpy()[mask]),
        position_ids=append_filler(position_ids),
        max_seqlen=max_seqlen,
        token_keys=token_keys,
        token_type_ids=pack(side.token_type_ids),
        labels=pack(side.labels, IGNORE_INDEX),
        cu_seqlens=torch.from_numpy(cu_seqlens),
        sequence_ids=append_filler(sequence_ids, capacity)[0],
    )


def _assign_rows(
    lengths: np.ndarray, row_lengths: np.ndarray, share_rows: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return each sequence's row index, and its first slot in that row on each side.

    The longest remaining sequence opens a row, and the shortest ones fill it.

    Args:
        lengths: Token counts of shape (side_count, sequence_count).
        row_lengths: The number of slots in a row on each side.
        share_rows: Whether a row may hold more than one sequence.
    """
    row_size = int(row_lengths.prod())
    sizes = (lengths * (row_size // row_lengths)[:, None]).max(0)
    if not share_rows or 2 * sizes.min() > row_size:
        return np.arange(len(sizes)), np.zeros_like(lengths)
    by_size, size_list = np.argsort(sizes, kind="stable").tolist(), sizes.tolist()
    order: list[int] = []
    opening_indices, shortest = [], 0
    while len(by_size) > shortest:
        opening_indices.append(len(order))
        order.append(by_size.pop())
        free = row_size - size_list[order[-1]]
        while len(by_size) > shortest and size_list[by_size[shortest]] <= free:
            order.append(by_size[shortest])
            free -= size_list[order[-1]]
            shortest += 1
    rows = np.searchsorted(opening_indices, np.arange(len(order)), side="right") - 1
    offsets = lengths[:, order].cumsum(1) - lengths[:, order]
    inverse = np.argsort(order)
    return rows[inverse], (offsets - offsets[:, opening_indices][:, rows])[:, inverse]


def _build_row_layout(
    batch: PackedBatch, first_slots: np.ndarray, row_count: int, row_length: int
) -> RowLayout:
    assert batch.sequence_ids is not None
    real_count = batch.count_tokens()
    sequence_ids = batch.sequence_ids.numpy()[:real_count]
    slots = first_slots[sequence_ids] + batch.position_ids.numpy()[0, :real_count]
    slot_indices = np.zeros(batch.input_ids.shape[1], np.int64)
    slot_indices[:real_count] = slots
    token_indices = np.full((row_count, row_length), real_count)
    token_indices.ravel()[slots] = np.arange(real_count)
    slot_sequence_ids = np.full((row_count, row_length), -1)
    slot_sequence_ids.ravel()[slots] = sequence_ids
    return RowLayout(*map(torch.from_numpy, (token_indices, slot_sequence_ids, slot_indices)))
