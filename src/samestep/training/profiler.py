"""`trainer.profile`: record a few steps with `torch.profiler`."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import profiler

from samestep.terminal import short
from samestep.training.loggers import MetricLogger

_SKIPPED_STEPS, _RECORDED_STEPS = 5, 10  # The first steps allocate memory and build kernels.
_SUMMARY_LENGTH = 12  # Operators.


@contextmanager
def profile_steps(
    trace_path: Path, device: torch.device, logger: MetricLogger
) -> Iterator[Callable[[], None]]:
    """Yield the function to call after each step."""

    def log_summary(profile: profiler.profile) -> None:
        profile.export_chrome_trace(str(trace_path))
        field = "self_device_time_total" if device.type == "cuda" else "self_cpu_time_total"
        # Time outside torch's operators, such as data loading, is the step's self time.
        names = {"ProfilerStep*": "Python and loading"}
        times = {names.get(op.key, op.key): getattr(op, field) for op in profile.key_averages()}
        total = sum(times.values())
        lines = [
            f"  {times[name] / total:6.1%}  {name}"
            for name in sorted(times, key=times.__getitem__, reverse=True)[:_SUMMARY_LENGTH]
        ]
        trace = f"The trace is {short(trace_path)}; open it at ui.perfetto.dev."
        logger.log_message("\n".join(["Profiler summary:", *lines, trace]))

    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Silences its start and stop messages.
    schedule = profiler.schedule(
        wait=_SKIPPED_STEPS - 1, warmup=1, active=_RECORDED_STEPS, repeat=1
    )
    with profiler.profile(
        schedule=schedule, on_trace_ready=log_summary, acc_events=True
    ) as profile:
        yield profile.step
