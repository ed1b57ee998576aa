"""Derive independent random streams from one seed, so that no two uses share their draws."""

from enum import IntEnum

import numpy as np


class RngStream(IntEnum):
    """What a stream is used for. The values determine every run's steps, and must not change."""

    WEIGHTS = 0
    ORDER = 1
    WINDOWS = 2
    DROPOUT = 3
    MIXTURE = 4
    SOURCE = 5
    ROWS = 6


def derive_seed(seed: int, stream: RngStream, *indices: int) -> int:
    """Return the 64-bit seed of `stream` at `indices`, such as an epoch or a step."""
    sequence = np.random.SeedSequence(seed, spawn_key=(stream, *indices))
    return int(sequence.generate_state(1, np.uint64)[0])


def create_rng(seed: int, stream: RngStream, *indices: int) -> np.random.Generator:
    """Return a NumPy generator that is seeded by `derive_seed`."""
    return np.random.default_rng(derive_seed(seed, stream, *indices))
