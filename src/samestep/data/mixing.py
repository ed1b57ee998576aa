"""Several sources in one run: which of them gives each step its batch."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, count, islice, repeat, takewhile
from typing import Literal, NamedTuple

import numpy as np

from samestep.data.contracts import Rows
from samestep.data.feeds import Drawn, Feed, Place, TableFeed, endless
from samestep.data.stream import Stream
from samestep.errors import UserError
from samestep.seeding import RngStream, create_rng
from samestep.terminal import counted, format_table

Strategy = Literal["proportional", "round_robin", "weighted"]

_ROUND = 1000  # steps that are shared out at once, where a stream leaves a mixture no epochs
_MOST_COUNTED, _MOST_EPOCHS = 20_000, 100  # by `usage`, unless one epoch is longer


@dataclass(frozen=True)
class Mixture:
    sources: Mapping[str, Rows | Stream]
    strategy: Strategy
    weights: Mapping[str, float] | None  # None weighs each source by its batches
    temperature: float


class Usage(NamedTuple):
    steps: int
    # Unknown for a stream:
    rows: int | None = None
    repeats: int | None = None  # of a row that was trained on before
    unused: int | None = None


@dataclass(frozen=True)
class MixFeed:
    """Under weights, each source goes through its own epochs, and `Place.within` has their places.

    The other strategies start every source anew with each epoch.
    """

    mixture: Mixture
    feeds: Mapping[str, Feed]
    seed: int

    def steps(self, epoch: int) -> int | None:
        return len(self._turns(epoch)) if all(self._sizes(0)) else None

    def batches(self, place: Place) -> Iterator[Drawn]:
        epoch, done, within = place
        names, last = list(self.feeds), self.steps(epoch)
        places = {name: Place(*within[name]) if within else Place(epoch) for name in names}
        sources = {name: endless(self.feeds[name], places[name]) for name in names}
        rounds = map(self._turns, [epoch] if last else count(done // _ROUND))
        turns = islice(chain.from_iterable(rounds), done if last else done % _ROUND, None)
        for number, turn in enumerate(turns, done + 1):
            drawn = next(sources[name := names[turn]])
            places = places | {name: drawn.after}
            after = Place(epoch, number, places)
            if number == last:
                after = Place(epoch + 1, 0, places if self.mixture.strategy == "weighted" else None)
            note = drawn.note and f"{name}: {drawn.note}"
            yield drawn._replace(after=after, source=name, note=note)

    def _sizes(self, epoch: int) -> list[int]:
        """The batches of each source; 0 for a stream."""
        return [feed.steps(epoch) or 0 for feed in self.feeds.values()]

    def _turns(self, epoch: int) -> np.ndarray:
        """The number of each step's source."""
        rng, strategy = create_rng(self.seed, RngStream.MIXTURE, epoch), self.mixture.strategy
        sizes, weights = self._sizes(0 if strategy == "weighted" else epoch), self.mixture.weights
        if strategy == "round_robin":
            return np.tile(np.arange(len(sizes)), min(sizes))
        if strategy == "proportional":
            return rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
        shares = np.array([weights[name] for name in self.feeds] if weights else sizes, float)
        ends = ((shares / shares.max()) ** (1 / self.mixture.temperature)).cumsum()
        # Evenly spaced draws give each source its share to within a batch, and exactly on average.
        steps = sum(sizes) if all(sizes) else _ROUND
        draws = (np.arange(steps) + rng.random()) * (ends[-1] / steps)
        return rng.permutation(ends[:-1].searchsorted(draws, side="right"))

    def usage(self, steps: int | None) -> dict[str, Usage]:
        """Of the run's `steps`, or of the first ones if they are many or their number unknown."""
        epoch = self.steps(0) or _ROUND
        steps = epoch if steps is None else min(steps, max(epoch, _MOST_COUNTED))
        tables = {name: feed for name, feed in self.feeds.items() if isinstance(feed, TableFeed)}
        unread = replace(self, feeds={name: tables.get(name, _Unread()) for name in self.feeds})
        early = takewhile(lambda d: d.after[:2] <= (_MOST_EPOCHS, 0), endless(unread, Place()))
        # Windows that are cut anew in each epoch can be one more or fewer.
        times = {name: np.zeros(feed.counts(0).rows + 1, np.int32) for name, feed in tables.items()}
        turns: Counter[str] = Counter()
        for drawn in islice(early, steps):
            turns[drawn.source] += 1
            if drawn.source in times:
                times[drawn.source][drawn.rows] += 1
        usage = {name: Usage(turns[name]) for name in self.feeds}
        for name, used in times.items():
            rows, different = int(used.sum()), int(np.count_nonzero(used))
            unused = int((used[:-1] == 0).sum())
            usage[name] = Usage(turns[name], rows, rows - different, unused)
        return usage


class _Unread:
    """Takes a stream's turns, and reads nothing."""

    def steps(self, epoch: int) -> None:
        return None

    def batches(self, place: Place) -> Iterator[Drawn]:
        return repeat(Drawn(np.zeros(0), np.zeros(0), place))


def describe(usage: Mapping[str, Usage], of_steps: int | None) -> list[str]:
    """A table for the log."""
    steps = sum(each.steps for each in usage.values())
    if not steps:
        return []
    title = f"In {'all' if steps == of_steps else 'the first'} {counted(steps, 'step')}:"
    table = [[title, "share", "steps", "rows", "repeats", "unused rows"]]
    for name, each in usage.items():
        counts = ("-" if number is None else f"{number:,}" for number in each)
        table.append([f"  {name}", f"{each.steps / steps:.1%}", *counts])
    return format_table(table)


@contextmanager
def about(name: str) -> Iterator[None]:
    """Make an error name the source, and its keys as they are typed."""
    try:
        yield
    except UserError as error:
        ours = r"(?<![\w./-])data\.(?!sources\b|objective\b)(?=[a-z])"
        raise UserError(
            f"Source {name}: {re.sub(ours, f'data.sources.{name}.', str(error))}"
        ) from error
