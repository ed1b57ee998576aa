"""Resolve `trainer.compile=auto` and `trainer.cuda_graphs=auto` by what pays for the run."""

from importlib.util import find_spec
from shutil import which
from typing import NamedTuple

import torch

from samestep.settings import TrainerSettings
from samestep.tasks.base import Task
from samestep.training.state import StoppingCriteria

# Estimates for an H100, from the eager and compiled rates of an earlier model in
# docs/benchmarks.md. A slower GPU saves more per step.
_COMPILE_SECONDS = 20
_SECONDS_SAVED_PER_ACTIVATION = 8e-11
_FRACTION_SAVED = 0.25  # Of a run that is limited only by time.
_MIN_GRAPH_STEPS = 20


class Decision(NamedTuple):
    enabled: bool
    reason: str

    def __str__(self) -> str:
        return f"{'on' if self.enabled else 'off'} ({self.reason})"


def decide_cuda_graphs(
    config: TrainerSettings, task: Task, device: torch.device, criteria: StoppingCriteria
) -> Decision:
    if device.type != "cuda":
        return Decision(False, "no CUDA device")
    if config.cuda_graphs != "auto":
        return Decision(config.cuda_graphs, f"trainer.cuda_graphs={config.cuda_graphs}".lower())
    if not task.is_capturable():
        return Decision(False, "this task or model is not known to be capturable")
    if criteria.max_steps is not None and criteria.max_steps < _MIN_GRAPH_STEPS:
        return Decision(False, f"fewer than {_MIN_GRAPH_STEPS} steps")
    return Decision(True, "they remove the kernel launch overhead")


def decide_compilation(
    config: TrainerSettings,
    task: Task,
    device: torch.device,
    criteria: StoppingCriteria,
    activations_per_step: float,
) -> Decision:
    """`activations_per_step` is this rank's sum of `TokenCost.count_activations`."""
    if config.compile != "auto":
        return Decision(config.compile, f"trainer.compile={config.compile}".lower())
    if device.type != "cuda":
        return Decision(False, "it pays only on CUDA")
    if not task.is_capturable():
        return Decision(False, "this task or model is not known to compile")
    has_c_compiler = which("gcc") or which("clang")
    if not (find_spec("triton") and has_c_compiler) or torch.cuda.get_device_capability(device) < (
        8,
        0,
    ):
        return Decision(False, "it needs Triton, a C compiler and compute capability 8.0")
    savings = []
    if criteria.max_steps is not None:
        savings.append(criteria.max_steps * activations_per_step * _SECONDS_SAVED_PER_ACTIVATION)
    if criteria.max_seconds:
        savings.append(criteria.max_seconds * _FRACTION_SAVED)
    reason = f"estimated to save {min(savings):,.0f} s and to take {_COMPILE_SECONDS} s"
    return Decision(min(savings) > _COMPILE_SECONDS, reason)
