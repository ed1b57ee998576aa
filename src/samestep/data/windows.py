"""Rows for language modelling: windows of a token stream, shifted into input and target.

A stream begins with one primer token that is not part of the text. It is only ever an input, and
lets the text's first token be a target like any other.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from samestep.data.store import TokenFile
from samestep.seeding import RngStream, create_rng


@dataclass(frozen=True)
class Windows(ABC):
    """Batches of `inputs` and `targets`, both (batch, length)."""

    stream: TokenFile
    seq_len: int
    text_bytes: int | None  # the UTF-8 size of a held-out text that the ids spell in full

    @property
    def tokens(self) -> int:
        return len(self.stream.ids) - 1

    @abstractmethod
    def keys(self, seed: int, epoch: int) -> np.ndarray: ...

    @abstractmethod
    def lengths(self, keys: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def gather(self, keys: np.ndarray) -> dict[str, np.ndarray]: ...

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.stream, self.seq_len, self.text_bytes)  # without cached views


class RandomWindows(Windows):
    """`tokens // seq_len` full windows an epoch, at offsets drawn anew for each epoch.

    Row `i` starts anywhere in the `i`-th equal stretch of the text. Every offset is as likely as
    any other, an epoch is spread over the whole text, and rows are numbered in reading order.
    """

    def keys(self, seed: int, epoch: int) -> np.ndarray:
        rows, offsets = self.tokens // self.seq_len, self.tokens - self.seq_len
        places = np.arange(rows) + create_rng(seed, RngStream.WINDOWS, epoch).random(rows)
        return 1 + np.minimum((places * (offsets / rows)).astype(np.int64), offsets - 1)

    def lengths(self, keys: np.ndarray) -> np.ndarray:
        return np.broadcast_to(self.seq_len, (len(keys), 1))

    def gather(self, keys: np.ndarray) -> dict[str, np.ndarray]:
        return shifted(self._every_window[keys].view(self.stream.ids.dtype))

    @cached_property
    def _every_window(self) -> np.ndarray:
        """(offsets, 1). Each window is one opaque item, which numpy copies faster than a row."""
        windows = sliding_window_view(self.stream.ids, self.seq_len + 1)
        return windows.view((np.void, windows[0].nbytes))


class TiledWindows(Windows):
    """Windows laid end to end, so that every token is a target exactly once.

    A key is a window's (start, length). A window at the edge of the text is short, so batches
    also hold `lengths`, (batch,). What lies past a row's length is padding.
    """

    def keys(self, seed: int, epoch: int) -> np.ndarray:
        starts = np.union1d(0, np.arange(self.phase(seed, epoch), self.tokens, self.seq_len))
        return np.stack([starts, np.diff(starts, append=self.tokens)], axis=1)

    def phase(self, seed: int, epoch: int) -> int:
        return 0

    def lengths(self, keys: np.ndarray) -> np.ndarray:
        return keys[:, 1:]

    def gather(self, keys: np.ndarray) -> dict[str, np.ndarray]:
        starts, lengths = keys.T
        places = starts[:, None] + np.arange(lengths.max() + 1)
        return {**shifted(self.stream.ids.take(places, mode="clip")), "lengths": lengths.copy()}


class ShiftingTiles(TiledWindows):
    """Tiles that are cut at other places in each epoch, so that a token meets other contexts."""

    def phase(self, seed: int, epoch: int) -> int:
        return int(create_rng(seed, RngStream.WINDOWS, epoch).integers(self.seq_len))


def shifted(windows: np.ndarray) -> dict[str, np.ndarray]:
    windows = windows.astype(np.int64)
    return {"inputs": windows[:, :-1], "targets": windows[:, 1:]}
