"""A data set that can only be read from the front. Every rank reads all of it, and takes its share.

A place in it is the data set's `state_dict`, if it has one. That is trusted only if it leads to the
very rows that came next before. Otherwise the pass is replayed from its start.
"""

import base64
import io
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
import torch

from samestep.data.custom.generators import Generators
from samestep.data.custom.hashing import value_hash
from samestep.data.custom.rows import Collate, collated
from samestep.data.feeds import Drawn, Place, new_pass_note
from samestep.errors import UserError
from samestep.seeding import RngStream, derive_seed
from samestep.terminal import counted


@dataclass(frozen=True)
class OwnStream:
    """A key is a row itself, and a seed."""

    dataset: Any
    collate: Collate
    first_state: str | None

    def gather(self, keys: np.ndarray) -> Any:
        return collated(self.collate, [row for row, _ in keys], keys[0][1])

    def start(self, epoch: int, state: str | None) -> Iterator[Any]:
        """The rows of that pass, from that state on."""
        if set_epoch := getattr(self.dataset, "set_epoch", None):
            set_epoch(epoch)
        if state:
            self.dataset.load_state_dict(_loaded(state))
        yield from self.dataset


def state_of(dataset: Any) -> str | None:
    """As text, for a checkpoint's header."""
    if not (hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")):
        return None
    torch.save(dataset.state_dict(), file := io.BytesIO())
    return base64.b64encode(file.getbuffer()).decode()


def _loaded(state: str) -> Any:
    try:
        return torch.load(io.BytesIO(base64.b64decode(state)), weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            "The data set's state_dict holds more than plain values and tensors, and loading a "
            "checkpoint never runs code; turn its arrays and objects into lists or tensors."
        ) from error


class _Batch(NamedTuple):
    number: int
    rows: list[Any]
    state: str | None  # after it

    @property
    def checksum(self) -> int:
        return value_hash([len(self.rows), self.rows[:1], self.rows[-1:]])


@dataclass(frozen=True)
class OwnStreamFeed:
    """`Place.within` is the state at the pass's start, that now, and the next batch's checksum."""

    stream: OwnStream
    batch_size: int
    drop_last: bool
    seed: int

    def steps(self, epoch: int) -> None:
        return None

    def batches(self, place: Place) -> Iterator[Drawn]:
        epoch, (opening, state, expected) = place.epoch, place.within or (None, None, None)
        opening = opening or self.stream.first_state
        if place.batches:
            batch, batches, note = self._find(place, opening, state, expected)
        else:
            batch = next(batches := self._read(epoch, 0, opening))
            if not batch.rows:  # its state stays at the end of a pass
                batch = next(batches := self._read(epoch, 0, opening := self.stream.first_state))
            note = new_pass_note("The data", epoch)
        if not batch.rows:
            raise UserError(
                f"The data set gives no rows in pass {epoch + 1}; let its __iter__ start anew."
            )
        for following in batches:
            is_last = len(following.rows) < (self.batch_size if self.drop_last else 1)
            after = Place(epoch, following.number, [opening, batch.state, following.checksum])
            if is_last:
                after = Place(epoch + 1, 0, [following.state, None, None])
            numbers = batch.number * self.batch_size + np.arange(len(batch.rows))
            seeds = count(self._seed(epoch, batch.number) + 1)
            keys = np.fromiter(zip(batch.rows, seeds, strict=False), object, len(numbers))
            yield Drawn(numbers, keys, after, note=note)
            if is_last:
                return
            batch, note = following, None

    def _find(
        self, place: Place, opening: str | None, state: str | None, expected: int | None
    ) -> tuple[_Batch, Iterator[_Batch], str | None]:
        """The batch at a place inside a pass, those after it, and a note if it took a replay."""
        epoch, done, _ = place
        if state and (batch := next(rest := self._read(epoch, done, state))).checksum == expected:
            return batch, rest, None
        batch = next(islice(rest := self._read(epoch, 0, opening), done, None))
        if batch.checksum != expected:
            raise UserError(
                "The data set does not give the rows that this run was reading; restore its "
                "files, and let its order depend only on set_epoch(epoch)."
            )
        why = "leads to other rows than before" if state else "is missing"
        rows = counted(done * self.batch_size, "row")
        return batch, rest, f"Replayed {rows} to find the place: the data set's state_dict {why}."

    def _read(self, epoch: int, first: int, state: str | None) -> Iterator[_Batch]:
        """Without end: after the last row, batches are empty."""
        dataset = self.stream.dataset
        rows = self.stream.start(epoch, state)
        for number in count(first):
            with Generators(dataset).seeded(self._seed(epoch, number)):
                batch = _Batch(number, list(islice(rows, self.batch_size)), state_of(dataset))
            yield batch

    def _seed(self, epoch: int, batch: int) -> int:
        return derive_seed(self.seed, RngStream.ROWS, 0, epoch, batch)
