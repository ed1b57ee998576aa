"""Turn the results of training steps into logged metrics, without stalling the device."""

import resource
import sys
import time
from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor

from samestep.distributed.context import DistributedContext
from samestep.errors import diverged
from samestep.tasks.base import Metrics
from samestep.training.loggers import MetricLogger
from samestep.training.state import TrainerState
from samestep.training.step import StepResult

_MAX_PENDING_CUDA_STEPS = 4  # How far the host may run ahead of a GPU.
# Dense half-precision TFLOPS from the vendor's data sheets, by a word sequence of the device name.
_PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H100": 989,
    "H200 NVL": 835,
    "H200": 989,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
    "T4": 65,
    "RTX 4090": 165,
    "RTX 3090": 71,
}


class _PendingStep(NamedTuple):
    step: int
    values: Tensor  # `StepResult.values` on the host, valid once `ready` has completed.
    ready: torch.cuda.Event | None
    flops: float
    lr: float
    source: str  # Of a mixture.
    should_log: bool


class MetricsProcessor:
    """Reads each step's results a few steps later, when the device has already produced them."""

    def __init__(
        self,
        state: TrainerState,
        logger: MetricLogger,
        context: DistributedContext,
        target_unit: str,
    ) -> None:
        self._state, self._logger, self._device = state, logger, context.device
        self._target_unit, self._peak_flops = target_unit, _get_peak_flops(context)
        self._pending: deque[_PendingStep] = deque()
        self._clock = time.perf_counter()  # Time after this is not yet in `train_seconds`.
        self._reset_interval()

    def _reset_interval(self) -> None:
        self._seconds = self._target_count = self._token_count = self._flops = 0.0

    def add_step(self, result: StepResult, lr: float, source: str, should_log: bool) -> None:
        """Queue the result of the current step, and process those that are old enough."""
        is_cuda = self._device.type == "cuda"
        values, ready = result.values.to("cpu", non_blocking=is_cuda), None
        if is_cuda:
            (ready := torch.cuda.Event()).record()
        step = self._state.step
        self._pending.append(
            _PendingStep(step, values, ready, result.flops, lr, source, should_log)
        )
        while len(self._pending) > (_MAX_PENDING_CUDA_STEPS if is_cuda else 0):
            self._process(self._pending.popleft())

    def flush_pending_metrics(self) -> None:
        """Wait for the device, so that the state and the logs include every step so far."""
        while self._pending:
            self._process(self._pending.popleft())

    def restart_clock(self) -> None:
        """Exclude the time since the last processed step from the training time."""
        self._clock = time.perf_counter()

    def _process(self, pending: _PendingStep) -> None:
        if pending.ready:
            pending.ready.synchronize()
        loss, target_count, token_count, grad_norm, has_diverged = pending.values.tolist()
        if has_diverged:
            raise diverged("loss or its gradient", pending.step)
        state, now = self._state, time.perf_counter()
        seconds, self._clock = now - self._clock, now
        state.train_seconds += seconds
        if self._target_unit == "tokens":
            token_count = target_count
        if state.tokens_seen is not None:
            state.tokens_seen += int(token_count)
        if pending.source:
            total, count = state.pending_source_losses.get(pending.source, (0, 0))
            totals = [total + loss * target_count, count + target_count]
            state.pending_source_losses[pending.source] = totals
        self._seconds += seconds
        self._target_count += target_count
        self._token_count += token_count
        self._flops += pending.flops
        if pending.should_log:
            metrics = {"loss": loss, "lr": pending.lr, "grad_norm": grad_norm}
            self._logger.log_metrics(pending.step, "train", metrics | self._summarize_interval())
            state.pending_source_losses = {}
            self._reset_interval()

    def _summarize_interval(self) -> Metrics:
        """Return the throughput and each source's loss since the last logged step."""
        state = self._state
        metrics = {f"{self._target_unit}_per_second": self._target_count / self._seconds}
        if self._token_count:
            metrics["tokens_per_second"] = self._token_count / self._seconds
        if state.tokens_seen:
            metrics["tokens_seen"] = state.tokens_seen
        metrics["peak_memory_mb"] = _get_peak_memory(self._device) / 1e6
        if self._peak_flops and self._flops:
            metrics["mfu"] = self._flops / self._seconds / self._peak_flops
        for source, (total, count) in sorted(state.pending_source_losses.items()):
            metrics[f"{source}/loss"] = total / max(1, count)
        return metrics


def _get_peak_flops(context: DistributedContext) -> float | None:
    if context.device.type != "cuda" or context.dtype == torch.float32:
        return None
    name = f" {torch.cuda.get_device_name(context.device).replace('-', ' ')} "
    return next((1e12 * tflops for key, tflops in _PEAK_TFLOPS.items() if f" {key} " in name), None)


def _get_peak_memory(device: torch.device) -> int:
    """Return this process's peak memory in bytes: on the GPU if it has one, else on the host."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
