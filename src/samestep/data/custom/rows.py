"""A data set with random access. Each row is fetched under a seed of its own."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Subset

from samestep.data.bars import with_bar
from samestep.data.contracts import SPLITS
from samestep.data.custom.generators import Generators
from samestep.data.custom.hashing import row_hash
from samestep.errors import UserError
from samestep.seeding import RngStream, create_rng

Collate = Callable[[list[Any]], Any]
_AT_ONCE = 1000  # rows, in a pass over all


@dataclass(frozen=True)
class OwnRows:
    """A key is a row's index in `whole` and its seed. A batch is whatever `collate` makes."""

    whole: Any  # the user's data set, of which these rows may be a part
    collate: Collate
    split: str
    indices: np.ndarray
    _drawn_from: set[int] = field(default_factory=set, init=False)  # of the generators, so far

    text_bytes = None

    @cached_property
    def dataset(self) -> Any:
        """Just these rows, for a task's `score`."""
        is_all = len(self) == len(self.whole)
        return self.whole if is_all else Subset(self.whole, self.indices.tolist())

    def __len__(self) -> int:
        return len(self.indices)

    def keys(self, seed: int, epoch: int) -> np.ndarray:
        """Held-out rows draw the same in every evaluation."""
        seed, epoch = (seed, epoch) if self.split == "train" else (0, 0)
        rng = create_rng(seed, RngStream.ROWS, SPLITS.index(self.split), epoch)
        return np.column_stack([self.indices, rng.integers(2**32, size=len(self))])

    def lengths(self, keys: np.ndarray) -> np.ndarray:
        return self._lengths[self.indices.searchsorted(keys[:, 0]), None]

    def classes(self, keys: np.ndarray) -> np.ndarray:
        if (labels := self.attribute("labels")) is None:
            raise UserError("sampler=group_by_label needs `labels` on the data set, one a row.")
        return labels[self.indices.searchsorted(keys[:, 0])]

    def gather(self, keys: np.ndarray) -> Any:
        return collated(self.collate, self.fetch(keys), int(keys[0, 1]))

    def fetch(self, keys: np.ndarray) -> list[Any]:
        """Seeding takes longer than most rows do, so it waits until a generator is seen in use."""
        generators, dataset = Generators(self.whole), self.whole
        while True:
            with generators.borrowed() as used:
                if not self._drawn_from and getattr(dataset, "__getitems__", None):
                    rows = list(dataset.__getitems__(keys[:, 0].tolist()))
                else:
                    rows = []
                    for index, seed in keys.tolist():
                        generators.seed(seed, self._drawn_from)
                        rows.append(dataset[index])
                if not (unseeded := used() - self._drawn_from):
                    return rows
            self._drawn_from.update(unseeded)

    def every_row(self, doing: str) -> Iterator[Any]:
        """All under one seed, so that equal rows stay equal whatever they draw."""
        keys = self.keys(0, 0) * [1, 0]
        parts = (self.fetch(keys[at : at + _AT_ONCE]) for at in range(0, len(keys), _AT_ONCE))
        return with_bar((row for part in parts for row in part), doing, len(keys))

    def hashes(self) -> np.ndarray:
        return np.fromiter(map(row_hash, self.every_row("Comparing")), np.uint64, len(self))

    def attribute(self, name: str) -> np.ndarray | None:
        """These rows' entries, if the data set has such a sequence with one for each row."""
        values = getattr(self.whole, name, None)
        if not isinstance(values, Sequence | np.ndarray | Tensor):
            return None
        fits = len(values) == len(self.whole) and not np.ndim(values[0])
        return np.asarray(values)[self.indices] if fits else None

    @cached_property
    def _lengths(self) -> np.ndarray:
        """The data set's own, or else those of batches of one row."""
        if (lengths := self.attribute("lengths")) is None:
            with Generators(self.collate).seeded(0):
                lengths = np.array([width(self.collate([r])) for r in self.every_row("Measuring")])
        return np.maximum(1, lengths).astype(np.int64)


def collated(collate: Collate, rows: list[Any], seed: int) -> Any:
    """Again if it makes a generator as it goes, as those of transformers do in each process."""
    for _ in range(2):
        with (generators := Generators(collate)).seeded(seed + 1):  # not as the first row was
            batch = collate(rows)
        if not generators.lacks_some():
            break
    return batch


def width(batch: Any) -> int:
    """The length to which a batch is padded."""
    if isinstance(batch, Tensor | np.ndarray):
        return batch.shape[1] if batch.ndim > 1 else 1
    if isinstance(batch, Mapping | list | tuple):
        return max(map(width, batch.values() if isinstance(batch, Mapping) else batch), default=1)
    return 1
