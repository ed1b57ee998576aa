"""Rows for learning embeddings: one, two or three texts, and perhaps a score or a label."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from samestep.data.store import StoredTexts
from samestep.errors import UserError

Loss = Literal["in_batch", "cosent", "cosine", "labels"]


@dataclass(frozen=True)
class Tuples(StoredTexts):
    """Batches of `ids` and `mask`, both (batch, columns, length).

    Scores or labels, (batch,), go under the name of the loss that they are for.
    """

    columns: int  # a row's texts follow one another in `ids`
    loss: Loss | None  # None for texts that are only to be embedded
    span: tuple[float, float] = (0, 1)  # the scores that stand for cosines of 0 and 1
    label_names: Sequence[str] = ()  # each split numbers its own

    @property
    def has_scores(self) -> bool:
        return self.loss in ("cosent", "cosine")

    def __len__(self) -> int:
        return len(self.ids) // self.columns

    def keys(self, seed: int, epoch: int) -> np.ndarray:
        return np.arange(len(self))

    def lengths(self, keys: np.ndarray) -> np.ndarray:
        longest = self.ids.lengths(self._texts(keys)).max(1, keepdims=True)
        return longest.repeat(self.columns, 1)

    def text_numbers(self, keys: np.ndarray) -> np.ndarray:
        """(rows, columns). Texts that the model reads as the same tokens have the same number."""
        return np.load(self.folder / "numbers.npy", mmap_mode="r")[self._texts(keys)]

    def classes(self, keys: np.ndarray) -> np.ndarray:
        if self.loss != "labels":
            raise UserError("sampler=group_by_label needs single texts and data.label.")
        return self.labels[keys]

    def targets(self, keys: np.ndarray) -> dict[str, np.ndarray]:
        if self.has_scores:
            low, high = self.span
            return {str(self.loss): ((self.labels[keys] - low) / (high - low)).astype(np.float32)}
        return {"labels": self.labels[keys].astype(np.int64)} if self.loss == "labels" else {}

    def gather(self, keys: np.ndarray) -> dict[str, np.ndarray]:
        ids, _, mask = self.ids.padded(self._texts(keys).ravel())
        shape = len(keys), self.columns, -1
        return {"ids": ids.reshape(shape), "mask": mask.reshape(shape), **self.targets(keys)}

    def _texts(self, keys: np.ndarray) -> np.ndarray:
        return keys[:, None] * self.columns + np.arange(self.columns)
