"""Token ids on disk, mapped into memory and shared by every rank and worker."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

_HASH_AT_ONCE = 1 << 14  # rows


@dataclass(frozen=True)
class TokenFile:
    """A flat file of ids below `vocab_size`, in the narrowest type that holds them."""

    path: Path
    vocab_size: int

    @property
    def dtype(self) -> np.dtype:
        return np.min_scalar_type(self.vocab_size - 1)

    @cached_property
    def ids(self) -> np.ndarray:
        # Indexing a plain array is several times faster than indexing a `memmap`.
        return np.asarray(np.memmap(self.path, self.dtype, mode="r"))

    def write(self, chunks: Iterable[np.ndarray]) -> None:
        with self.path.open("wb") as file:
            for chunk in chunks:
                file.write(chunk.astype(self.dtype).data)

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker maps the file again. Pickling the array would copy all of it.
        return TokenFile, (self.path, self.vocab_size)


@dataclass(frozen=True)
class Ragged:
    """Rows of any length but zero: their values end to end, and where each row starts."""

    values: TokenFile

    @cached_property
    def offsets(self) -> np.ndarray:
        return np.asarray(np.memmap(self.values.path.with_suffix(".offsets"), np.int64, mode="r"))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> np.ndarray:
        return self.values.ids[self.offsets[row] : self.offsets[row + 1]]

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        return self.offsets[1:][rows] - self.offsets[rows]

    def hashes(self) -> np.ndarray:
        """64 bits that stand for each row."""
        found = [np.zeros(0, np.uint64)]
        for start in range(0, len(self), _HASH_AT_ONCE):
            offsets = self.offsets[start : start + _HASH_AT_ONCE + 1]
            values, lengths = self.values.ids[offsets[0] : offsets[-1]], np.diff(offsets)
            starts = offsets[:-1] - offsets[0]
            factors = np.random.PCG64(0).random_raw(lengths.max()) | np.uint64(1)
            factors = factors[np.arange(len(values)) - starts.repeat(lengths)]
            found.append(np.add.reduceat((values + np.uint64(1)) * factors, starts))
        return np.concatenate(found)

    def padded(
        self, rows: np.ndarray, length: int | None = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Values, positions and a mask, all (rows, `length` or the longest row's).

        Padding repeats a row's last place.
        """
        starts = self.offsets[rows, None]
        last = self.offsets[1:][rows, None] - starts - 1
        steps = np.arange(length or last.max() + 1)
        positions = np.minimum(steps, last)
        return self.values.ids.take(starts + positions).astype(np.int64), positions, steps <= last

    @contextmanager
    def writing(self) -> Iterator[Callable[[Sequence[np.ndarray]], None]]:
        """Gives a function that appends some rows."""
        path, dtype = self.values.path, self.values.dtype
        with path.open("wb") as values, path.with_suffix(".offsets").open("wb") as offsets:

            def append(rows: Sequence[np.ndarray]) -> None:
                if rows:
                    ends = np.cumsum([len(row) for row in rows], dtype=np.int64)
                    offsets.write((values.tell() // dtype.itemsize + ends).data)
                    values.write(np.concatenate(rows).astype(dtype).data)

            offsets.write(np.zeros(1, np.int64).data)
            yield append

    def __reduce__(self) -> tuple[Any, ...]:
        return Ragged, (self.values,)


@dataclass(frozen=True)
class StoredTexts:
    """Rows whose tokenised texts, and any labels, lie in an entry of the cache."""

    folder: Path
    id_count: int

    @cached_property
    def ids(self) -> Ragged:
        return Ragged(TokenFile(self.folder / "ids", self.id_count))

    @cached_property
    def labels(self) -> np.ndarray:
        """The number of each row's class, or its score."""
        return self._mapped("labels.npy")

    def _mapped(self, name: str) -> np.ndarray:
        return np.asarray(np.load(self.folder / name, mmap_mode="r"))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), astuple(self)  # without cached views
