"""Time samestep and the baseline as whole processes, each in an empty folder with a cold cache."""

import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, harmonic_mean
from typing import Any

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.measure import ROOT, TORCHRUN, cold, measure, scratch
from samestep.distributed.context import has_native_bf16
from samestep.runs.directory import RunDirectory

Figures = tuple[float, float, float, float]  # seconds of training and in all, megabytes, a score
CPU = "trainer.device=cpu"


@dataclass(frozen=True)
class Result:
    seconds: float
    megabytes: float
    summary: dict[str, Any]
    tokens_per_second: float  # in the second half of the steps, so after any compiling
    curve: list[tuple[float, float]]  # seconds since the launch, and the training loss
    gpu_megabytes: float

    @property
    def loss(self) -> float:
        return self.summary["valid"]["loss"]

    def figures(self, score: str) -> Figures:
        summary = self.summary
        return summary["train_seconds"], self.seconds, self.megabytes, summary["valid"][score]


def has_bf16() -> bool:
    return has_native_bf16(torch.device("cpu"))


def data_file(name: str) -> Path:
    path = Path(os.getenv("SAMESTEP_DATA", "")).absolute() / name
    if not path.is_file():
        sys.exit(f"{path} is missing; set SAMESTEP_DATA as docs/benchmarks.md describes.")
    return path


def shakespeare() -> Path:
    return data_file("tinyshakespeare/input.txt")


def samestep(
    data: Path,
    *overrides: str,
    keep_in: Path | None = None,
    ranks: int = 1,
    checkout: Path = ROOT,
    **env: str,
) -> Result:
    """Train in a new process, with the code and the conf/ of `checkout`."""
    env["PYTHONPATH"] = str(checkout / "src")
    launcher = [*TORCHRUN, f"--nproc_per_node={ranks}"] if ranks > 1 else []
    with scratch() as folder:
        run, launched = RunDirectory(keep_in or folder / "run"), time.time()
        places = [f"data.path={data}", f"run_dir={run.path}"]
        done = measure(
            folder, *launcher, checkout / "benchmarks/train.py", *places, *overrides, **env
        )
        summary, lines = run.read_summary(), run.read_metrics()
        board = EventAccumulator(str(run.tensorboard_directory)).Reload()
    assert summary
    logged = board.Scalars("train/loss") if "train/loss" in board.Tags()["scalars"] else []
    curve = [(event.wall_time - launched, event.value) for event in logged]
    rates = [line["tokens_per_second"] for line in lines if "tokens_per_second" in line]
    late = harmonic_mean(rates[len(rates) // 2 :]) if rates else 0
    return Result(done.seconds, done.megabytes, summary, late, curve, done.figures / 1e6)


def nanogpt(text: Path, *options: str) -> Result:
    launched, done = time.time(), cold(ROOT / "benchmarks/nanogpt.py", text, *options)
    found = done.figures
    for name in ("curve", "estimates"):
        found[name] = [(moment - launched, loss) for moment, loss in found[name]]
    seconds, rate = done.seconds - found["scoring_seconds"], found["tokens_per_second"]
    on_gpu = found["gpu_bytes"] / 1e6
    return Result(seconds, done.megabytes, {"valid": found}, rate, found["curve"], on_gpu)


def trainer(script: str, *arguments: object) -> Figures:
    """Of a peer's script in this folder, which prints its seconds of training and its score."""
    done = cold(ROOT / "benchmarks" / script, *arguments)
    return done.figures["seconds"], done.seconds, done.megabytes, done.figures["score"]


def start(*overrides: str, **options: Any) -> subprocess.Popen[str]:
    command = [sys.executable, str(ROOT / "train.py"), *overrides]
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, encoding="utf-8", **pipes, **options)


def finish(process: subprocess.Popen[str]) -> None:
    output = process.communicate()[0]
    assert process.returncode == 0, output


def report(name: str, score: str, figures: list[Figures]) -> tuple[float, float]:
    """Print the means over some seeds, and return those of the training time and the score."""
    seconds, whole, megabytes, mean = map(fmean, zip(*figures, strict=True))
    each = ", ".join(f"{figure[-1]:.3f}" for figure in figures)
    print(
        f"  {name:<24} {seconds:6.1f} s of training  {whole:6.1f} s in all  {megabytes:5.0f} MB  "
        f"{score} {mean:.4f} ({each})"
    )
    return seconds, mean


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"
