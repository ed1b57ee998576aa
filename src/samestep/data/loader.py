"""Deal a feed's global batches to the ranks as micro-batches, and gather them."""

import math
import multiprocessing
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from samestep.data import mixing
from samestep.data.contracts import Rows
from samestep.data.custom.iterable import OwnStream, OwnStreamFeed
from samestep.data.feeds import Feed, FirstBatchFeed, Place, TableFeed
from samestep.data.mixing import MixFeed, Mixture
from samestep.data.samplers import LongestFirst, Sampler, Sequential
from samestep.data.stream import Stream, StreamFeed
from samestep.distributed import signals
from samestep.distributed.context import DistributedContext
from samestep.errors import UserError
from samestep.seeding import RngStream, derive_seed
from samestep.settings import LoaderSettings
from samestep.tensors import map_leaves
from samestep.terminal import counted

Batch = dict[str, Tensor]
Trained = Rows | Stream | OwnStream | Mixture
Samplers = Sampler | Mapping[str, Sampler]  # a mixture may have one for each source


class GlobalBatchInfo(NamedTuple):
    """What every micro-batch knows about its global batch."""

    size: int
    next_position: Place
    source: str  # Of a mixture.
    log_message: str | None


@dataclass(slots=True)
class MicroBatch:
    """A rank's part of a global batch is a list of these, which is never empty."""

    info: GlobalBatchInfo
    index: int  # Among the micro-batches of all ranks.
    batch_slice: slice  # Its examples' indices in the global batch.
    example_indices: np.ndarray  # Their indices in the dataset.
    is_dummy: bool  # It has zero loss weight, and keeps a rank with no examples in step.
    tensors: Any  # A `Batch`, unless a custom `collate_fn` returns something else.

    def pin_memory(self) -> MicroBatch:
        """Called by `DataLoader`."""
        self.tensors = map_leaves(self.tensors, Tensor, Tensor.pin_memory)
        return self


def _as_tensor(array: np.ndarray) -> Tensor | np.ndarray:
    return torch.from_numpy(array) if array.dtype.kind in "biuf" else array


_Request = list[tuple[MicroBatch, np.ndarray]]  # still without their tensors, and their keys


class Loader:
    """An iterable over one epoch's steps. Finishing an epoch moves it on to the next one."""

    def __init__(
        self,
        rows: Trained,
        sampler: Samplers,
        settings: LoaderSettings,
        seed: int,
        context: DistributedContext,
    ) -> None:
        self.rows = rows
        self.micro_batches = settings.micro_batches or context.world_size
        self.feed = _feed(rows, sampler, settings, seed)
        if settings.overfit:
            self.feed = FirstBatchFeed(self.feed)
        self._dealer = _Dealer(self.feed, self.micro_batches, context, Place())
        self._gatherer = _Gatherer(rows.sources if isinstance(rows, Mixture) else {"": rows})
        workers = settings.num_workers
        self._loader = DataLoader(
            self._gatherer,
            sampler=self._dealer,
            batch_size=None,
            collate_fn=list,
            num_workers=workers,
            pin_memory=settings.pin_memory and context.device.type == "cuda",
            persistent_workers=settings.persistent_workers and workers > 0,
            prefetch_factor=settings.prefetch_factor if workers else None,
            worker_init_fn=signals.init_worker_signals,
            multiprocessing_context=_start_method() if workers else None,
            generator=torch.Generator(),  # or starting an epoch would draw from the global one
        )

    @property
    def epoch(self) -> int:
        return self._dealer.place.epoch

    def seek(self, epoch: int, batches: int, within: object = None) -> None:
        """Resume from a step's `next_position`, without loading the batches before it."""
        self._dealer.place = Place(epoch, batches, within)

    def steps_in(self, epochs: float) -> int | None:
        """The steps of the first `epochs`; past a hundred, by their average. None for a stream."""
        planned = min(epochs, 100)
        steps = sum(
            math.ceil((self.feed.steps(epoch) or 0) * min(1, planned - epoch))
            for epoch in range(math.ceil(planned))
        )
        return round(steps * epochs / planned) or None

    def notes(self, steps: int | None) -> list[str]:
        """What a run of so many steps leaves out or repeats, for the log."""
        if isinstance(self.feed, MixFeed):
            return mixing.describe(self.feed.usage(steps), steps)
        if isinstance(self.feed, FirstBatchFeed):
            return ["Every step trains on the first batch."]
        if not isinstance(self.feed, TableFeed):
            return []
        (rows, planned, batches), limits, notes = self.feed.counts(0), self.feed.settings, []
        if planned < rows:
            notes.append(f"The sampler leaves {counted(rows - planned, 'row')} out of an epoch.")
        if not limits.max_tokens and batches > 2 * math.ceil(rows / (limits.batch_size or 1)):
            notes.append(f"The sampler allows only {planned / batches:.1f} rows a batch.")
        return notes

    def __len__(self) -> int:
        if (steps := self.feed.steps(self.epoch)) is None:
            raise TypeError("a stream has no length")
        return steps - self._dealer.place.batches

    def __iter__(self) -> Iterator[list[MicroBatch]]:
        shares: Iterator[list[MicroBatch]]
        if self._loader.num_workers or self._loader.pin_memory:
            with signals.block_worker_signals():
                shares = iter(self._loader)
        else:  # `DataLoader` would add only its bookkeeping, which costs more than the gather
            shares = map(self._gatherer.__getitem__, self._dealer)
        place = Place(self.epoch + 1)
        for share in shares:
            yield share
            place = share[0].info.next_position
        self.seek(*place)


def _start_method() -> str | None:
    """Linux's default, a fork server, imports torch and the user's script again for workers."""
    chosen = multiprocessing.get_start_method(allow_none=True)
    return "fork" if sys.platform == "linux" and chosen != "spawn" else chosen


def _feed(rows: Trained, sampler: Samplers, settings: LoaderSettings, seed: int) -> Feed:
    if isinstance(rows, OwnStream):
        if not (isinstance(sampler, Sequential) and settings.batch_size):
            raise UserError(
                "An iterable is read from the front, so it takes no sampler and no "
                "loader.max_tokens; leave them out, and shuffle inside the data set."
            )
        return OwnStreamFeed(rows, settings.batch_size, settings.drop_last, seed)
    if isinstance(rows, Stream):
        size = settings.batch_size or max(1, (settings.max_tokens or 0) // rows.seq_len)
        return StreamFeed(rows, size, seed)
    if not isinstance(rows, Mixture):
        assert not isinstance(sampler, Mapping)
        return TableFeed(rows, sampler, settings, seed)
    feeds = {}
    for number, (name, source) in enumerate(rows.sources.items()):
        own = sampler[name] if isinstance(sampler, Mapping) else sampler
        feeds[name] = _feed(source, own, settings, derive_seed(seed, RngStream.SOURCE, number))
        with mixing.about(name):
            feeds[name].steps(0)
    return MixFeed(rows, feeds, seed)


class Loaders(NamedTuple):
    train: Loader
    held_out: dict[str, Loader]  # by their names in `Data.splits`


def build_loaders(
    splits: Mapping[str, Any],
    sampler: Samplers,
    settings: LoaderSettings,
    seed: int,
    context: DistributedContext,
) -> Loaders:
    held_out = {
        name: evaluation_loader(rows, settings, context)
        for name, rows in splits.items()
        if name != "train"
    }
    return Loaders(Loader(splits["train"], sampler, settings, seed, context), held_out)


def evaluation_loader(
    rows: Rows, settings: LoaderSettings, context: DistributedContext, order: Sampler | None = None
) -> Loader:
    """Every row once, by default beside those of like length; see `MicroBatch.example_indices`."""
    size, tokens = (limit and 4 * limit for limit in (settings.batch_size, settings.max_tokens))
    if settings.eval_batch_size:
        size, tokens = settings.eval_batch_size, None
    settings = settings.model_copy(
        update={"batch_size": size, "max_tokens": tokens, "overfit": None}
    )
    return Loader(rows, order or LongestFirst(), settings, 0, context)


@dataclass
class _Dealer:
    """Says which rows this rank loads at each step. Runs in the main process, not in workers."""

    feed: Feed
    micro_batches: int
    context: DistributedContext
    place: Place

    def __iter__(self) -> Iterator[_Request]:
        for rows, keys, after, source, note in self.feed.batches(self.place):
            size = len(rows)
            whole = GlobalBatchInfo(size, after, source, note)
            pieces = min(self.micro_batches, size)
            request = []
            for number in range(self.context.rank, pieces, self.context.world_size):
                cut = slice(size * number // pieces, size * (number + 1) // pieces)
                request.append((MicroBatch(whole, number, cut, rows[cut], False, {}), keys[cut]))
            yield request or [(MicroBatch(whole, 0, slice(1), rows[:1], True, {}), keys[:1])]


@dataclass
class _Gatherer(Dataset[list[MicroBatch]]):
    sources: Mapping[str, Rows | Stream | OwnStream]

    def __getitem__(self, request: _Request) -> list[MicroBatch]:
        for micro, keys in request:
            arrays = self.sources[micro.info.source].gather(keys)
            micro.tensors = map_leaves(arrays, np.ndarray, _as_tensor)
        return [micro for micro, _ in request]
