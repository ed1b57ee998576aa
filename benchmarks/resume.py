"""The time from a launch to its first step, early and late in a run."""

import shutil
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks import runs

STEPS, ROUNDS = (10, 1_000, 50_000), 7
RECIPE = [
    *("tokenizer=char", "data.seq_len=16", "model.layers=1", "model.width=16"),
    *("loader.batch_size=2", "trainer.log_every=1", "trainer.eval_every=0"),
]


def seconds_to_first_step(*overrides: str) -> float:
    started = time.perf_counter()
    with runs.start(*overrides, "trainer.max_steps=1000000") as process:
        assert process.stdout
        next(line for line in process.stdout if line.startswith("step "))
        process.kill()
        return time.perf_counter() - started


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        recipe = [f"data.path={runs.shakespeare()}", f"cache_dir={scratch}/cache", *RECIPE]
        for steps in STEPS:
            own = [f"run_dir={scratch}/{steps}", f"trainer.max_steps={steps}"]
            runs.finish(runs.start(*recipe, *own))

        times: dict[int, list[float]] = {steps: [] for steps in (0, *STEPS)}
        for number in range(ROUNDS):
            times[0].append(seconds_to_first_step(*recipe, f"run_dir={scratch}/new{number}"))
            for steps in STEPS:
                copy = shutil.copytree(Path(scratch, str(steps)), f"{scratch}/{steps}_{number}")
                times[steps].append(seconds_to_first_step(f"resume={copy}"))
    medians = {steps: statistics.median(seconds) for steps, seconds in times.items()}
    for steps, seconds in medians.items():
        print(f"  {f'after step {steps:,}' if steps else 'a new run'}: {seconds:.2f} s")
    ratio = medians[STEPS[-1]] / medians[STEPS[0]]
    print(f"  latest over earliest: {ratio:.2f}, at most 1.1: {runs.verdict(ratio <= 1.1)}")
