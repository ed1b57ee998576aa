"""Rows for classification and regression: one text or two, and unless it is hidden a label."""

import json
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from samestep.data.store import Ragged, StoredTexts, TokenFile


@dataclass(frozen=True)
class Labelled(StoredTexts):
    """Batches of `ids`, `mask` and `segments`, all (batch, length), and `labels`, (batch,).

    A row's texts stand between the tokenizer's own marks. Its segment is 1 from the second text on.
    """

    has_labels: bool
    pad_to: int | None  # None pads to a batch's longest row
    label_type: type = np.float32  # in a batch

    @cached_property
    def records(self) -> Ragged:
        """In held-out splits, the texts of each row as its file has them, in JSON."""
        return Ragged(TokenFile(self.folder / "records", 256))

    @cached_property
    def second_starts(self) -> np.ndarray:
        return self._mapped("second_starts.npy")

    def __len__(self) -> int:
        return len(self.ids)

    def keys(self, seed: int, epoch: int) -> np.ndarray:
        return np.arange(len(self))

    def lengths(self, keys: np.ndarray) -> np.ndarray:
        lengths = np.full(len(keys), self.pad_to) if self.pad_to else self.ids.lengths(keys)
        return lengths[:, None]

    def classes(self, keys: np.ndarray) -> np.ndarray:
        return self.labels[keys]

    def gather(self, keys: np.ndarray) -> dict[str, np.ndarray]:
        ids, positions, mask = self.ids.padded(keys, self.pad_to)
        segments = (positions >= self.second_starts[keys, None]).astype(np.int64)
        batch = {"ids": ids, "mask": mask, "segments": segments}
        if self.has_labels:
            batch["labels"] = self.labels[keys].astype(self.label_type)
        return batch

    def texts(self, row: int) -> list[str]:
        return json.loads(self.records[row].tobytes())
