"""Samplers: pure functions from (rows, seed, epoch) to the epoch's batches of row numbers.

A sampler knows nothing of ranks. The loader deals out what it plans.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np
lazy import torch

from samestep.data import duplicates
from samestep.errors import UserError
from samestep.seeding import RngStream, create_rng
from samestep.settings import LoaderSettings, Settings

_POOL = 200  # batches whose rows are sorted together; fewer would leave more padding


@dataclass(frozen=True)
class Plan:
    """An epoch: batch `i` holds the rows `order[bounds[i] : bounds[i + 1]]`."""

    order: np.ndarray
    bounds: np.ndarray

    @classmethod
    def in_batches(cls, order: np.ndarray, size: int, drop_last: bool) -> Plan:
        """Cut `order` every `size` rows. The only batch of an epoch is kept, however short."""
        if drop_last and len(order) > size:
            order = order[: len(order) - len(order) % size]
        return cls(order, np.append(np.arange(0, len(order), size), len(order)))

    @classmethod
    def within_limits(cls, order: np.ndarray, lengths: np.ndarray, limits: LoaderSettings) -> Plan:
        """Cut `order` into the largest batches that keep to `max_tokens` and to `batch_size`."""
        most_rows, most_tokens = limits.batch_size or len(order), limits.max_tokens
        if most_tokens is None:
            return cls.in_batches(order, most_rows, drop_last=False)
        lengths, bounds = lengths[order], [0]
        while (start := bounds[-1]) < len(order):
            ahead = lengths[start : start + min(most_rows, most_tokens // lengths[start].sum())]
            padded = np.maximum.accumulate(ahead).sum(1) * np.arange(1, len(ahead) + 1)
            bounds.append(start + max(1, int(padded.searchsorted(most_tokens, side="right"))))
        return cls(order, np.array(bounds))

    @classmethod
    def joined(cls, plans: Sequence[Plan]) -> Plan:
        sizes = np.concatenate([np.diff(plan.bounds) for plan in plans])
        return cls(np.concatenate([plan.order for plan in plans]), np.append(0, sizes.cumsum()))

    def shuffled(self, rng: np.random.Generator) -> Plan:
        """The same batches in another order."""
        batches = rng.permutation(len(self))
        sizes = np.diff(self.bounds)[batches]
        bounds = np.append(0, sizes.cumsum())
        shifts = np.repeat(self.bounds[batches] - bounds[:-1], sizes)
        return Plan(self.order[np.arange(len(self.order)) + shifts], bounds)

    def __len__(self) -> int:
        return len(self.bounds) - 1


class Sampler(Protocol):
    """The `_target_` of a file in conf/sampler."""

    def plan(self, lengths: np.ndarray, seed: int, epoch: int, limits: LoaderSettings) -> Plan:
        """Batches of numbers below `len(lengths)`; see `Rows.lengths`.

        A sampler whose `reads` names another method of the `Rows` gets that one's result instead.
        """


class _Ordering(Settings):
    """A sampler that orders the rows and cuts them into batches of equal size."""

    reads: ClassVar[str | None] = None  # only the number of rows, so none need be measured

    def order(self, rows: int, seed: int, epoch: int) -> np.ndarray:
        raise NotImplementedError

    def plan(self, lengths: np.ndarray, seed: int, epoch: int, limits: LoaderSettings) -> Plan:
        assert limits.batch_size
        order = self.order(len(lengths), seed, epoch)
        return Plan.in_batches(order, limits.batch_size, limits.drop_last)


class Sequential(_Ordering):
    """The rows in their own order."""

    def order(self, rows: int, seed: int, epoch: int) -> np.ndarray:
        return np.arange(rows)


class Random(_Ordering):
    """An independent shuffle for each (seed, epoch)."""

    def order(self, rows: int, seed: int, epoch: int) -> np.ndarray:
        return create_rng(seed, RngStream.ORDER, epoch).permutation(rows)


class Distributed(_Ordering):
    """The order of torch's `DistributedSampler`, without the rows it repeats as padding.

    That sampler deals one shuffle to the ranks in turn, so the rows that all ranks hold at a step
    are a slice of the shuffle, whatever their number. It adds the epoch to the seed.
    """

    def order(self, rows: int, seed: int, epoch: int) -> np.ndarray:
        return torch.randperm(rows, generator=torch.Generator().manual_seed(seed + epoch)).numpy()


class Bucketed(Settings):
    """Batches of `batch_size` rows of like length, in random order."""

    def plan(self, lengths: np.ndarray, seed: int, epoch: int, limits: LoaderSettings) -> Plan:
        size = limits.batch_size
        assert size
        rng = create_rng(seed, RngStream.ORDER, epoch)
        plan = Plan.in_batches(rng.permutation(len(lengths)), size, limits.drop_last)
        return Plan(_sorted_in_pools(plan.order, lengths, size), plan.bounds).shuffled(rng)


class TokenBudget(Settings):
    """Batches of rows of like length that hold up to `max_tokens` once padded, in random order."""

    def plan(self, lengths: np.ndarray, seed: int, epoch: int, limits: LoaderSettings) -> Plan:
        if limits.max_tokens is None:
            return Bucketed().plan(lengths, seed, epoch, limits)
        tokens = lengths.sum(1)
        if tokens.max() > limits.max_tokens:
            raise UserError(
                f"loader.max_tokens={limits.max_tokens} cannot hold the longest training row, of "
                f"{tokens.max():,} tokens; raise it, or lower data.max_length or data.seq_len."
            )
        rng, size = create_rng(seed, RngStream.ORDER, epoch), limits.max_tokens / tokens.mean()
        order = _sorted_in_pools(rng.permutation(len(lengths)), lengths, int(size))
        return Plan.within_limits(order, lengths, limits).shuffled(rng)


class NoDuplicates(Settings):
    """Each row once, in batches in which no two rows share a text."""

    reads: ClassVar[str] = "text_numbers"

    def plan(self, texts: np.ndarray, seed: int, epoch: int, limits: LoaderSettings) -> Plan:
        size = limits.batch_size
        assert size
        rng, plans = create_rng(seed, RngStream.ORDER, epoch), []
        rows = Plan.in_batches(rng.permutation(len(texts)), size, limits.drop_last).order
        while len(rows):
            # A text that is in more rows than there are batches makes all of them smaller.
            if (batches := duplicates.most_rows_of_a_text(texts[rows])) * size < len(rows) + size:
                bounds = Plan.in_batches(rows, size, drop_last=False).bounds
            else:
                bounds = np.arange(batches + 1) * len(rows) // batches
            rows, clashes = duplicates.separate(rows, bounds, texts, rng)
            plans.append(Plan(rows[~clashes], np.append(0, (~clashes).cumsum())[bounds]))
            rows = rows[clashes]
        return Plan.joined(plans)


class GroupByLabel(Settings):
    """Batches of two labels or more, with two rows or more of each.

    Rows go in twos, so an odd one is left out. So are those of a label that is too common for every
    batch to have another.
    """

    reads: ClassVar[str] = "classes"

    def plan(self, classes: np.ndarray, seed: int, epoch: int, limits: LoaderSettings) -> Plan:
        assert limits.batch_size
        if (room := limits.batch_size // 2) < 2:
            raise UserError("sampler=group_by_label needs a loader.batch_size of 4 or more.")
        rng = create_rng(seed, RngStream.ORDER, epoch)
        twos, commonest = _in_twos(classes, room, rng)
        batches = min(math.ceil(len(twos) / room), len(twos) // 2)
        if limits.drop_last:
            batches = max(1, len(twos) // room)
        # What does not fit comes off the commonest label, if every batch can still open with it.
        spare = max(0, len(twos) - batches * room)
        twos = twos[spare:] if commonest - spare >= batches else twos[: batches * room]
        # They are dealt out in turn, so no label is long enough to be a batch's first and last.
        batch_of = np.arange(len(twos)) % batches
        bounds = 2 * np.append(0, np.bincount(batch_of).cumsum())
        return Plan(twos[batch_of.argsort(kind="stable")].ravel(), bounds).shuffled(rng)


def _in_twos(classes: np.ndarray, room: int, rng: np.random.Generator) -> tuple[np.ndarray, int]:
    """Rows of one label, (twos, 2), label after label; and how many the first, the commonest, has.

    That one has no more than leave another label a place in each batch of `room` twos.
    """
    _, classes, sizes = np.unique(classes, return_inverse=True, return_counts=True)
    turns = rng.random(len(sizes))
    turns[sizes.argmax()] = -1
    rows = rng.permutation(len(classes))
    rows, sizes = rows[turns[classes[rows]].argsort(kind="stable")], sizes[turns.argsort()]
    twos = sizes // 2
    if not (others := twos[1:].sum()):
        raise UserError("sampler=group_by_label needs two labels that have two rows each.")
    twos[0] = min(twos[0], others * (room - 1))
    into_its_label = np.arange(len(rows)) - (sizes.cumsum() - sizes).repeat(sizes)
    return rows[into_its_label < 2 * twos.repeat(sizes)].reshape(-1, 2), int(twos[0])


class LongestFirst(Settings):
    """For evaluation, where the order changes no result, and a lack of memory should show early."""

    def plan(self, lengths: np.ndarray, seed: int, epoch: int, limits: LoaderSettings) -> Plan:
        return Plan.within_limits(np.lexsort(-lengths.T[::-1]), lengths, limits)


class InOrder(Settings):
    """For evaluation in a loop that expects the rows as they came."""

    def plan(self, lengths: np.ndarray, seed: int, epoch: int, limits: LoaderSettings) -> Plan:
        return Plan.within_limits(np.arange(len(lengths)), lengths, limits)


# As in conf/sampler, for the sources of a mixture.
BY_NAME: dict[str, type[Settings]] = {
    "random": Random,
    "sequential": Sequential,
    "distributed": Distributed,
    "bucketed": Bucketed,
    "token_budget": TokenBudget,
    "no_duplicates": NoDuplicates,
    "group_by_label": GroupByLabel,
}


def _sorted_in_pools(order: np.ndarray, lengths: np.ndarray, batch_size: int) -> np.ndarray:
    """By the last side's length, then by the others', up and down in turn so that none jumps."""
    order = order.copy()
    for pool in np.split(order, range(_POOL * batch_size, len(order), _POOL * batch_size)):
        sides = lengths[pool]
        last, others = sides[:, -1], sides[:, :-1].sum(1)
        pool[:] = pool[np.lexsort([np.where(last % 2, -others, others), last])]
    return order
