"""What a step spends on waiting for data, and on all that a bare PyTorch loop leaves out.

The two loops take turns, step by step, so that a change in the machine's speed meets both.
"""

import copy
import json
import sys
import time
from collections.abc import Iterator
from itertools import chain, islice, repeat
from unittest.mock import patch

import torch

from benchmarks import untuned
from benchmarks.measure import cold
from benchmarks.runs import CPU, verdict
from samestep.cli import main as samestep
from samestep.data.loader import Loader
from samestep.tasks.base import ContrastiveTask
from samestep.training.step import TrainingEngine

WARM_UP, STEPS, BATCHES = 10, 100, 1000


def main() -> None:
    for kind, keys in untuned.kinds().items():
        found = cold("-m", __name__, *keys).figures
        wait, more = found["wait"] / found["ours"], found["ours"] / found["bare"] - 1
        print(
            f"  {kind:<10} {1e3 * found['ours']:6.1f} ms a step  "
            f"waiting {wait:5.2%}; under 2%: {verdict(wait < 0.02):<6}  "
            f"over the bare loop {more:+6.1%}; 3%: {verdict(more <= 0.03)}"
        )


class Race:
    """Stands between the training loop and its loader, and runs the bare loop there."""

    def __init__(self) -> None:
        self.seconds: list[tuple[float, float, float]] = []  # waiting, our whole step, a bare one

    def copy_model(self, engine: TrainingEngine) -> None:
        self.task, self.context = copy.deepcopy(engine.task), engine.context
        self.packing_options = engine.packing_options
        tables = [m.weight for m in self.task.modules() if getattr(m, "sparse", False)]
        self.dense = [p for p in self.task.parameters() if not any(p is t for t in tables)]
        self.optimizers = [torch.optim.AdamW(self.dense, 1e-4, fused=True)]
        self.optimizers += [torch.optim.SparseAdam(tables, 1e-4)] if tables else []

    def bare_step(self, batch: object) -> float:
        started = time.perf_counter()
        with self.context.autocast():
            result = self.task(self.task.prepare_batch(batch, self.packing_options))
        parts = (
            self.task.compute_losses(result) if isinstance(self.task, ContrastiveTask) else [result]
        )
        sum(loss / count for loss, count in parts).backward()
        torch.nn.utils.clip_grad_norm_(self.dense, 1.0)
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return time.perf_counter() - started

    def shares(self, epochs: Iterator) -> Iterator:
        for number in range(WARM_UP + STEPS):
            asked = time.perf_counter()
            share = next(epochs)
            wait = time.perf_counter() - asked
            # Whichever goes first builds the kernels for a new shape, so they alternate.
            bare = self.bare_step(share[0].tensors) if number % 2 else 0
            given = time.perf_counter()
            yield share
            ours = wait + time.perf_counter() - given
            self.seconds.append((wait, ours, bare or self.bare_step(share[0].tensors)))
        wait, ours, bare = torch.tensor(self.seconds[WARM_UP:]).mean(0).tolist()
        # So few steps may not reach a new epoch, or a stream's next block. These batches do.
        started = time.perf_counter()
        batches = sum(1 for _ in islice(epochs, BATCHES))
        wait = max(wait, (time.perf_counter() - started) / batches)
        print(json.dumps({"wait": wait, "ours": ours, "bare": bare}))
        sys.exit()


def _race(keys: list[str]) -> None:
    race, build, epoch = Race(), TrainingEngine.__init__, Loader.__iter__

    def built(engine: TrainingEngine, *arguments: object) -> None:
        build(engine, *arguments)
        race.copy_model(engine)

    def raced(loader: Loader) -> Iterator:
        return race.shares(chain.from_iterable(map(epoch, repeat(loader))))

    keys = ["optim=adamw", CPU, "trainer.max_steps=1000", "trainer.eval_every=0", *keys]
    with patch.object(TrainingEngine, "__init__", built), patch.object(Loader, "__iter__", raced):
        samestep(["train", *keys])


if __name__ == "__main__":
    _race(sys.argv[1:])
