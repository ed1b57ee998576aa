"""Batches a second, 64 x 256, against loaders that slice each row and stack them."""

import tempfile
import time
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from statistics import median

import numpy as np
import torch
import yaml
from torch.utils.data import DataLoader, Dataset, RandomSampler

from benchmarks.measure import ROOT
from benchmarks.nanogpt import random_batch
from benchmarks.runs import verdict
from samestep.data.loader import Loader
from samestep.data.samplers import Random
from samestep.data.store import TokenFile
from samestep.data.windows import RandomWindows
from samestep.distributed.context import DistributedContext
from samestep.settings import LoaderSettings

ROWS, LENGTH, TOKENS, VOCAB = 64, 256, 20_000_000, 50_257


class PerRow(Dataset):
    def __init__(self, ids: np.ndarray) -> None:
        self.ids = ids

    def __len__(self) -> int:
        return len(self.ids) - LENGTH

    def __getitem__(self, start: int) -> tuple[torch.Tensor, torch.Tensor]:
        row = torch.from_numpy(self.ids[start : start + LENGTH + 1].astype(np.int64))
        return row[:-1], row[1:]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        stream = TokenFile(Path(folder, "ids"), VOCAB)
        stream.write([np.random.default_rng(0).integers(VOCAB, size=TOKENS)])
        ids = np.memmap(stream.path, stream.dtype, mode="r")
        settings = loading(batch_size=ROWS)
        ours = Loader(
            RandomWindows(stream, LENGTH, None), Random(), settings, 0, DistributedContext()
        )
        rows = PerRow(ids)
        per_row = DataLoader(rows, ROWS, sampler=RandomSampler(rows, replacement=True))
        loaders: dict[str, Callable[[], Iterable]] = {
            "samestep": lambda: ours,  # a whole epoch, so its planning counts
            "a per-row Dataset": lambda: islice(per_row, 300),
            "slice and stack in a loop": lambda: (
                random_batch(ids, ROWS, LENGTH) for _ in range(300)
            ),
        }
        compare(loaders)


def compare(loaders: dict[str, Callable[[], Iterable]]) -> None:
    rounds = [{name: _rate(start) for name, start in loaders.items()} for _ in range(9)]
    rates = {name: median(rates[name] for rates in rounds) for name in loaders}
    best = rates.pop("samestep")
    print(f"  {'samestep':<28} {best:8,.0f} batches/s")
    for name, rate in rates.items():
        ratio = best / rate
        print(f"  {name:<28} {rate:8,.0f} batches/s  {ratio:.1f}x; 20x: {verdict(ratio >= 20)}")


def loading(**changes: object) -> LoaderSettings:
    return LoaderSettings(
        **yaml.safe_load((ROOT / "conf/loader/default.yaml").read_text()) | changes
    )


def _rate(start: Callable[[], Iterable]) -> float:
    started = time.perf_counter()
    return sum(1 for _ in start()) / (time.perf_counter() - started)
