"""examples/next_item on Amazon Beauty, and what a user's own data set costs to load."""

import sys
import time
from collections.abc import Iterable
from statistics import median

from torch.utils.data import DataLoader

from benchmarks.measure import ROOT
from benchmarks.runs import data_file, samestep, verdict
from samestep import loaders

EXAMPLE = ROOT / "examples/next_item"


def main() -> None:
    sys.path.insert(0, str(EXAMPLE))
    import next_item

    file = data_file("interactions/s3rec/Beauty.txt")
    _show("popularity", next_item.popularity(str(file)))
    for seed in range(3):
        run = samestep(file, "experiment=next_item", f"seed={seed}", "--config-dir", str(EXAMPLE))
        test, step = run.summary["test"], run.summary["train_seconds"] / run.summary["steps"]
        _show(f"seed {seed}", test, f"{run.seconds:.0f} s; 0.08: {verdict(test['hr@10'] >= 0.08)}")

    rows = next_item.Histories(str(file), "train")
    ours = loaders("experiment=next_item", f"data.path={file}", config_dir=EXAMPLE).train
    plain = DataLoader(rows, 64, shuffle=True, collate_fn=rows.collate_fn)
    rounds = [[_seconds_a_batch(loader) for loader in (ours, plain)] for _ in range(9)]
    for name, times in zip(("samestep", "DataLoader"), zip(*rounds, strict=True), strict=True):
        each = median(times)
        print(f"  {name:<12} {1e3 * each:.2f} ms a batch, {each / step:.1%} of a step")


def _show(name: str, scores: dict[str, float], more: str = "") -> None:
    print(f"  {name:<12} HR@10 {scores['hr@10']:.4f}  NDCG@10 {scores['ndcg@10']:.4f}  {more}")


def _seconds_a_batch(loader: Iterable) -> float:
    started = time.perf_counter()
    batches = sum(1 for _ in loader)
    return (time.perf_counter() - started) / batches
