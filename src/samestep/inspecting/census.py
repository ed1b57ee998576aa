"""Count what an epoch's batches hold, and which rows two splits share."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from samestep.data.bars import Bar
from samestep.data.contracts import Data
from samestep.data.custom.hashing import row_hash
from samestep.data.custom.iterable import OwnStream
from samestep.data.custom.rows import OwnRows
from samestep.data.feeds import Drawn, Feed, Place
from samestep.data.stream import Stream, StreamFeed
from samestep.data.windows import Windows
from samestep.inspecting.views import View, view

STREAM_STEPS = 1000  # that are read of a stream
_BASE = np.uint64(0x9E3779B97F4A7C15)  # odd, so that it has an inverse in 64 bits
_INVERSE = np.uint64(pow(int(_BASE), -1, 2**64))
_TOKENS_AT_ONCE, _STREAM_STRETCHES = 1 << 20, 4


@dataclass(frozen=True)
class Census:
    rows: Any
    steps: int
    is_whole: bool  # or else it is the start of a stream
    lengths: np.ndarray  # of each row, over all its sides
    places: int  # for tokens, padding included
    unknown: int | None
    labels: np.ndarray | None
    hashes: np.ndarray  # of each row's inputs

    @classmethod
    def of(cls, rows: Any, feed: Feed, data: Data, name: str) -> Census:
        steps, places, unknown = feed.steps(0), 0, 0
        lengths, labels, hashes = [], [], []
        batches = islice(feed.batches(Place()), steps or STREAM_STEPS)
        for drawn in Bar(batches, name, steps, unit="batch"):
            seen = view(rows.gather(drawn.keys), rows, data)
            lengths.append(_lengths(seen, drawn))
            places += sum(side.ids.size for side in seen.sides)
            for ids, mask, tokenizer in seen.sides:
                unknown += int((ids[mask] == tokenizer.unknown_id).sum()) if tokenizer else 0
            labels += [] if seen.labels is None else [seen.labels]
            hashes.append(_hashes(seen, rows, drawn))
        return cls(
            rows,
            len(lengths),
            drawn.after.epoch > 0,
            np.concatenate(lengths),
            places,
            unknown if data.tokenizer else None,
            np.concatenate(labels) if labels else None,
            rows.hashes() if isinstance(rows, OwnRows) else np.concatenate(hashes),
        )

    def found_in(self, train: Census) -> np.ndarray:
        """Whether `train` has each of these rows: a window at any offset, or else as a row."""
        if not isinstance(self.rows, Windows):
            return np.isin(self.hashes, train.hashes)
        found = np.zeros(len(self.hashes), bool)
        for ids in _stretches(train.rows, self.rows.seq_len):
            windows = np.sort(_window_hashes(ids, self.rows.seq_len))
            found |= windows.take(windows.searchsorted(self.hashes), mode="clip") == self.hashes
        return found


def _lengths(seen: View, drawn: Drawn) -> np.ndarray:
    return sum((side.mask.sum(1) for side in seen.sides), np.zeros(len(drawn.rows), np.int64))


def _hashes(seen: View, rows: Any, drawn: Drawn) -> np.ndarray:
    if isinstance(rows, OwnStream):
        return np.array([row_hash(row) for row, _ in drawn.keys], np.uint64)
    hashes = np.zeros(len(drawn.rows), np.uint64)
    for ids, mask, _ in seen.inputs.values():
        hashes = (hashes ^ hashes >> np.uint64(31)) * _BASE + (_terms(ids) * mask).sum(1)
    return hashes


def _terms(ids: np.ndarray) -> np.ndarray:
    """Their sum is a hash. Ids are mixed first, or small differences could cancel."""
    mixed = (ids.astype(np.uint64) + np.uint64(1)) * _INVERSE
    return (mixed ^ mixed >> np.uint64(29)) * np.full(ids.shape[-1], _BASE).cumprod()


def _window_hashes(ids: np.ndarray, length: int) -> np.ndarray:
    """As `_hashes` gives them, for the window at each offset."""
    sums = np.concatenate([np.zeros(1, np.uint64), _terms(ids).cumsum()])
    moved = sums[length:] - sums[:-length]
    return moved * np.full(len(moved), _INVERSE).cumprod() * _BASE


def _stretches(rows: Windows | Stream, overlap: int) -> Iterator[np.ndarray]:
    """Of the training text, in reading order, each at least `overlap` tokens long."""
    if isinstance(rows, Windows):
        ids = rows.stream.ids
        starts = range(0, len(ids) - overlap + 1, _TOKENS_AT_ONCE)
        return (ids[start : start + _TOKENS_AT_ONCE + overlap] for start in starts)
    feed = StreamFeed(replace(rows, shuffle_buffer=0), _TOKENS_AT_ONCE // rows.seq_len + 1, 0)
    texts = (rows.gather(drawn.keys)["inputs"].ravel() for drawn in feed.batches(Place()))
    return (ids for ids in islice(texts, _STREAM_STRETCHES) if len(ids) >= overlap)
