"""Text that is tokenised as it is read, packed into windows, and shuffled a block at a time.

The documents of a pass lie end to end. A block is a fixed number of windows of them, so its start
and a count of batches say where a run stands, and no buffer has to be saved.
"""

import math
import zlib
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice
from threading import Event
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from samestep.data import text
from samestep.data.corpus import encode_pieces
from samestep.data.feeds import Drawn, Place, new_pass_note
from samestep.data.remote import File
from samestep.data.tokenizer import Tokenizer
from samestep.data.windows import shifted
from samestep.errors import UserError
from samestep.seeding import RngStream, create_rng


@dataclass(frozen=True)
class Stream:
    """Batches as those of `Windows`. A key is a window's tokens, followed by its length."""

    shards: Sequence[File]
    held_out: Sequence[int]  # the characters at the start of each shard
    column: str | int | None
    encoding: str
    tokenizer: Tokenizer
    seq_len: int
    shuffle_buffer: int  # tokens; 0 keeps the reading order
    tokens: int  # about as many as it has

    def pieces(self, shard: int) -> Iterator[str]:
        """Each document follows an `END`."""
        whole = text.read_pieces([self.shards[shard]], self.column, self.encoding)
        pieces = text.between(whole, self.held_out[shard], math.inf)
        if first := next(pieces, None):
            yield from chain([text.END, first], pieces)

    def gather(self, keys: np.ndarray) -> dict[str, np.ndarray]:
        batch, lengths = shifted(keys[:, :-1]), keys[:, -1].astype(np.int64)
        return batch if lengths.min() == self.seq_len else batch | {"lengths": lengths}


class _Mark(NamedTuple):
    """Of a token."""

    shard: int = 0  # in this pass's order
    piece: int = 0
    token: int = 0


class _Block(NamedTuple):
    start: _Mark
    ids: np.ndarray  # its last is also the first of the next block
    following: _Mark | None


_Part = tuple[_Mark, np.ndarray]  # some ids, and where the first is
_UNSHUFFLED_BLOCK = 1 << 18  # tokens


@dataclass(frozen=True)
class StreamFeed:
    """An epoch is a pass over the shards. `Place.within` is a block's mark and checksum."""

    stream: Stream
    batch_size: int
    seed: int

    def steps(self, epoch: int) -> None:
        return None

    def batches(self, place: Place) -> Iterator[Drawn]:
        epoch, done, within = place
        size, length, shuffles = self.batch_size, self.stream.seq_len, self.stream.shuffle_buffer
        in_block = max(1, (shuffles or _UNSHUFFLED_BLOCK) // (size * length))  # batches
        *start, expected = within or [*_Mark(), None]
        blocks = _ahead(lambda stop: self._blocks(epoch, _Mark(*start), in_block * size, stop))
        for number, block in enumerate(blocks, done // in_block):
            if expected not in (None, checksum := zlib.crc32(block.ids.data)):
                raise UserError(
                    f"The text from {self.stream.shards[self._order(epoch)[block.start.shard]]} on "
                    "is not what this run was reading; restore it, or start anew with init_from."
                )
            keys, expected = _windows(block.ids, length), None
            rng = create_rng(self.seed, RngStream.WINDOWS, epoch, number)
            order = rng.permutation(len(keys)) if shuffles else np.arange(len(keys))
            for first in range(done % in_block * size, len(keys), size):
                note = None if done else new_pass_note("The stream", epoch)
                done += 1
                after = Place(epoch, done, [*block.start, checksum])
                if first + size >= len(keys):
                    onward = block.following
                    after = Place(epoch, done, [*onward, None]) if onward else Place(epoch + 1)
                rows = order[first : first + size]
                yield Drawn(number * in_block * size + rows, keys[rows], after, note=note)

    def _order(self, epoch: int) -> np.ndarray:
        shards = np.arange(len(self.stream.shards))
        rng = create_rng(self.seed, RngStream.ORDER, epoch)
        return rng.permutation(shards) if self.stream.shuffle_buffer else shards

    def _pieces(self, epoch: int, start: _Mark, stop: Event) -> Iterator[tuple[_Mark, str]]:
        for turn, shard in islice(enumerate(self._order(epoch)), start.shard, None):
            for number, piece in enumerate(self.stream.pieces(shard)):
                if stop.is_set():
                    return
                if (turn, number) >= start[:2]:
                    yield _Mark(turn, number), piece

    def _blocks(self, epoch: int, start: _Mark, windows: int, stop: Event) -> Generator[_Block]:
        size = windows * self.stream.seq_len
        parts: list[_Part] = []  # what has been read from the block's start on
        count = 0
        for mark, ids in encode_pieces(self._pieces(epoch, start, stop), self.stream.tokenizer):
            if mark[:2] == start[:2]:
                mark, ids = start, ids[start.token :]
            parts.append((mark, ids.astype(np.int32)))
            count += len(ids)
            while count > size + 1:  # so the next block has a target
                rest = _after(parts, size)
                yield _Block(parts[0][0], _joined(parts)[: size + 1], rest[0][0])
                parts, count = rest, count - size
        if count < 2:
            raise UserError(f"{self.stream.shards[0]} has no text left to train on; check it.")
        yield _Block(parts[0][0], _joined(parts), None)


def _joined(parts: list[_Part]) -> np.ndarray:
    return np.concatenate([ids for _, ids in parts])


def _after(parts: list[_Part], tokens: int) -> list[_Part]:
    """Without the first `tokens`."""
    ends = np.cumsum([len(ids) for _, ids in parts])
    first = int(ends.searchsorted(tokens, side="right"))
    mark, ids = parts[first]
    skip = tokens - int(ends[first]) + len(ids)
    return [(mark._replace(token=mark.token + skip), ids[skip:]), *parts[first + 1 :]]


def _windows(ids: np.ndarray, length: int) -> np.ndarray:
    """Their keys. Only the last window of a pass can be short."""
    starts = np.arange(0, len(ids) - 1, length)
    windows = sliding_window_view(np.pad(ids, (0, length)), length + 1)[starts]
    return np.column_stack([windows, np.minimum(length, len(ids) - 1 - starts).astype(ids.dtype)])


def _ahead(read: Callable[[Event], Generator[_Block]]) -> Iterator[_Block]:
    """Each block is read in a thread, while the one before it is trained on."""
    stop = Event()
    with closing(read(stop)) as blocks, ThreadPoolExecutor(1) as thread:
        try:
            coming = thread.submit(next, blocks, None)
            while block := coming.result():
                coming = thread.submit(next, blocks, None)
                yield block
        finally:
            stop.set()
