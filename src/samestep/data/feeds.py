"""A feed gives the global batches of a run, from any place in it. It knows nothing of ranks."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np

from samestep.data.contracts import Rows
from samestep.data.samplers import Plan, Sampler
from samestep.errors import UserError
from samestep.settings import LoaderSettings


class Place(NamedTuple):
    """Between two steps. A checkpoint holds it as JSON."""

    epoch: int = 0
    batches: int = 0  # into that epoch
    within: Any = None  # what else the feed needs, to go on without reading the past again


class Drawn(NamedTuple):
    """One global batch."""

    rows: np.ndarray  # its row numbers
    keys: np.ndarray  # for `gather`
    after: Place  # the start of the next epoch, for the last batch of one
    source: str = ""  # of a mixture
    note: str | None = None  # for the log


class Counts(NamedTuple):
    """Of an epoch of a table."""

    rows: int
    planned: int  # of those
    steps: int


class Feed(Protocol):
    def steps(self, epoch: int) -> int | None:
        """None if that is known only once the epoch has been read."""

    def batches(self, place: Place) -> Iterator[Drawn]:
        """The rest of that epoch."""


def new_pass_note(what: str, epoch: int) -> str | None:
    """For the first batch of an epoch. It speaks ever more rarely, and not of the first."""
    return f"{what} has ended, and starts pass {epoch + 1:,}." if epoch.bit_count() == 1 else None


def endless(feed: Feed, place: Place) -> Iterator[Drawn]:
    """Epoch after epoch."""
    while True:
        batches, place = feed.batches(place), Place(place.epoch + 1)
        for drawn in batches:
            yield drawn
            place = drawn.after


@dataclass(frozen=True)
class FirstBatchFeed:
    """The first batch of another feed, in place of each of its batches."""

    feed: Feed

    def steps(self, epoch: int) -> int | None:
        return self.feed.steps(epoch)

    def batches(self, place: Place) -> Iterator[Drawn]:
        first, last = next(self.feed.batches(Place())), self.steps(place.epoch)
        for done in count(place.batches + 1):
            yield first._replace(
                after=Place(place.epoch + 1) if done == last else Place(place.epoch, done)
            )
            if done == last:
                return


@dataclass
class TableFeed:
    """Rows with random access, in the order that a sampler plans."""

    rows: Rows
    sampler: Sampler
    settings: LoaderSettings
    seed: int
    _counts: dict[int, Counts] = field(default_factory=dict)

    def _plan(self, epoch: int) -> tuple[np.ndarray, Plan]:
        keys, wanted = self.rows.keys(self.seed, epoch), getattr(self.sampler, "reads", "lengths")
        if (read := getattr(self.rows, wanted, None) if wanted else np.asarray) is None:
            raise UserError(
                "That sampler needs what these rows lack: no_duplicates is for data=pairs, and "
                "group_by_label for labelled texts; choose another."
            )
        return keys, self.sampler.plan(read(keys), self.seed, epoch, self.settings)

    def counts(self, epoch: int) -> Counts:
        if epoch not in self._counts:
            keys, plan = self._plan(epoch)
            self._counts[epoch] = Counts(len(keys), len(plan.order), len(plan))
        return self._counts[epoch]

    def steps(self, epoch: int) -> int:
        return self.counts(epoch).steps

    def batches(self, place: Place) -> Iterator[Drawn]:
        epoch, done, _ = place
        keys, plan = self._plan(epoch)
        keys, rows = keys[plan.order], plan.order
        for number, (start, stop) in enumerate(pairwise(plan.bounds[done:].tolist()), done + 1):
            after = Place(epoch, number) if stop < len(rows) else Place(epoch + 1)
            yield Drawn(rows[start:stop], keys[start:stop], after)
