"""The keys of a source whose splits the user names, or leaves to be held out."""

import math
from collections.abc import Container
from pathlib import Path

from samestep.data import tables
from samestep.data.cache import Cache
from samestep.data.files import find_splits
from samestep.settings import Fraction, Settings

HELD_OUT = 0.05  # the share of a split that is not named
_MOST_HELD_OUT = 5000  # rows


def too_few_note(kind: str, split: str) -> str:
    return f"There are too few {kind} to hold out a {split} split."


class HeldOutKeys(Settings):
    valid_fraction: Fraction | None
    test_fraction: Fraction | None

    def shares_to_hold_out(self, have: Container[str]) -> dict[str, float | None]:
        """Of each split that is wanted and has no files, test first. None is the default share."""
        shares = {"test": self.test_fraction, "valid": self.valid_fraction}
        return {split: share for split, share in shares.items() if split not in have and share != 0}

    def rows_to_hold_out(
        self, have: Container[str], rows: int, most: int = _MOST_HELD_OUT
    ) -> dict[str, int]:
        """Likewise, out of so many rows. A count is 0 where there are too few."""
        return {
            split: math.ceil(round(rows * share, 6)) if share else min(int(rows * HELD_OUT), most)
            for split, share in self.shares_to_hold_out(have).items()
        }


class SplitKeys(HeldOutKeys):
    path: str | None
    train: str | None
    valid: str | None
    test: str | None

    @property
    def named(self) -> dict[str, str]:
        splits = {"train": self.train, "valid": self.valid, "test": self.test}
        return {split: name for split, name in splits.items() if name is not None}

    @property
    def runs_the_sample(self) -> bool:
        return self.path is None and not self.named

    def find_tables(self, cache: Cache) -> tuple[dict[str, list[Path]], list[str]]:
        in_folder = self.path is not None and Path(self.path).is_dir()
        return find_splits(self.path, self.named, tables.IN_A_FOLDER, cache, strict=in_folder)
