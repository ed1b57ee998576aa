"""Rows for sequence-to-sequence learning: a source and, unless it is to be predicted, a target."""

from dataclasses import dataclass

import numpy as np

from samestep.data.store import Ragged


@dataclass(frozen=True)
class Pairs:
    """Batches padded with the end token. Each array is (batch, its side's longest row).

    `source` has `source_mask` and `source_positions`. `targets` has `target_mask` and
    `target_positions`, and so has `inputs`: the end token, then the targets but their last.
    """

    sources: Ragged
    targets: Ragged | None
    references: Ragged | None  # in held-out splits, the UTF-8 of each target as its file has it

    def __len__(self) -> int:
        return len(self.sources)

    def keys(self, seed: int, epoch: int) -> np.ndarray:
        return np.arange(len(self))

    def lengths(self, keys: np.ndarray) -> np.ndarray:
        sides = [side for side in (self.sources, self.targets) if side is not None]
        return np.stack([side.lengths(keys) for side in sides], axis=1)

    def gather(self, keys: np.ndarray) -> dict[str, np.ndarray]:
        source, positions, mask = self.sources.padded(keys)
        batch = {"source": source, "source_positions": positions, "source_mask": mask}
        if self.targets is not None:
            targets, positions, mask = self.targets.padded(keys)
            batch["inputs"] = np.concatenate([targets[:, -1:], targets[:, :-1]], axis=1)
            batch |= {"targets": targets, "target_positions": positions, "target_mask": mask}
        return batch

    def reference(self, row: int) -> str:
        assert self.references is not None
        return self.references[row][:-1].tobytes().decode()
