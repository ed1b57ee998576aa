"""Embeddings and their samplers, against sentence-transformers."""

import time
from collections.abc import Callable
from statistics import median

import numpy as np

from benchmarks import runs
from benchmarks.loader import loading
from benchmarks.runs import Figures, report, verdict
from benchmarks.untuned import BERT_TINY
from samestep.data.samplers import NoDuplicates

MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"
SEEDS, RATE, TARGET = 3, 3e-4, 0.755
ROWS, BATCH = 200_000, 64


def train() -> None:
    ours = report("samestep", "Spearman", [_ours(f"seed={seed}") for seed in range(SEEDS)])
    theirs = report("its trainer", "Spearman", [_theirs(BERT_TINY, s, 3) for s in range(SEEDS)])
    met = theirs[0] >= 2.5 * ours[0] and ours[1] >= TARGET
    print(f"    {theirs[0] / ours[0]:.1f}x; 2.5x at {TARGET}: {verdict(met)}")
    # Emulated, bf16 takes minutes, and one seed shows that.
    seeds = range(SEEDS if runs.has_bf16() else 1)
    report("its trainer in bf16", "Spearman", [_theirs(BERT_TINY, s, 3, "bf16") for s in seeds])


def untrained() -> None:
    ours = _ours(f"model.name={MINI_LM}", "trainer.max_steps=0", "trainer.precision=fp32")
    report("samestep", "Spearman", [ours])
    report("sentence-transformers", "Spearman", [_theirs(MINI_LM, 0, 0)])


def _ours(*overrides: str) -> Figures:
    folder = runs.data_file("glue/STS-B/dev.tsv").parents[2]
    return runs.samestep(folder, "experiment=embed_mix", *overrides).figures("spearman")


def _theirs(model: str, seed: int, epochs: int, *mode: str) -> Figures:
    folder = runs.data_file("glue/STS-B/dev.tsv").parents[2]
    return runs.trainer("st_trainer.py", folder, model, RATE, seed, epochs, *mode)


def planning() -> None:
    from datasets import Dataset, disable_progress_bars
    from sentence_transformers.base.sampler import NoDuplicatesBatchSampler

    disable_progress_bars()
    random, rows = np.random.default_rng(0), np.arange(ROWS)
    limits = loading(batch_size=BATCH)
    firsts = {
        "no text twice": rows,
        "each first text 3 times": rows // 3,
        "1,000 first texts": random.integers(1000, size=ROWS),
        "one text in every 100th row": np.where(rows % 100, rows, 0),
    }
    for name, first in firsts.items():
        texts = np.stack([first, ROWS + rows], axis=1)
        table = Dataset.from_dict({"a": texts[:, 0].astype(str), "b": texts[:, 1].astype(str)})
        peer = NoDuplicatesBatchSampler(table, BATCH, False, precompute_hashes=True)
        list(peer)  # it hashes the texts in its first epoch
        theirs = _seconds(list, peer)
        ours = _seconds(NoDuplicates().plan, texts, 0, 0, limits)
        print(
            f"  {name:<32} {ours:6.3f} s against {theirs:6.3f} s  "
            f"{theirs / ours:.1f}x; 3x: {verdict(theirs >= 3 * ours)}",
        )


def _seconds(work: Callable[..., object], *arguments: object) -> float:
    times = []
    for _ in range(3):
        started = time.perf_counter()
        work(*arguments)
        times.append(time.perf_counter() - started)
    return median(times)
