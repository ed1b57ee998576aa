"""Where a run's metrics go: the console with train.log, metrics.jsonl and TensorBoard."""

import json
import os
import sys
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Protocol, TextIO

import numpy as np
from torch.utils.tensorboard import SummaryWriter
lazy from matplotlib.backends.backend_agg import FigureCanvasAgg
lazy from matplotlib.figure import Figure

from samestep.data.bars import Bar
from samestep.runs.directory import RunDirectory
from samestep.tasks.base import Metrics
from samestep.terminal import format_scores, indented
from samestep.training.state import TrainerState

_CONSOLE_INTERVAL_SECONDS = 5  # Between lines of training metrics, if there is no progress bar.


class MetricLogger(Protocol):
    """A destination of a run's logs. A subclass overrides the methods that apply to it."""

    def log_metrics(self, step: int, split: str, metrics: Metrics) -> None:
        """Record the metrics of a split at a step."""
        return

    def log_message(self, message: str) -> None:
        """Show a message to the user."""
        return

    def log_text(self, step: int, text: str) -> None:
        """Record a sample of the model's output."""
        return

    def log_figure(self, step: int, split: str, figure: Figure) -> None:
        """Record a plot of a split's results."""
        return

    def update_progress(self, step: int | None) -> None:
        """Note that `step` has been launched, or with None that training has ended."""
        return

    def flush(self) -> None:
        """Write everything to disk, so that a checkpoint is never ahead of its metrics."""
        return


class LoggerGroup(MetricLogger):
    """Forwards each call to several loggers. On every rank but the first it has none."""

    def __init__(self, loggers: Sequence[MetricLogger] = ()) -> None:
        self._loggers = loggers

    def log_metrics(self, step: int, split: str, metrics: Metrics) -> None:
        for logger in self._loggers:
            logger.log_metrics(step, split, metrics)

    def log_message(self, message: str) -> None:
        for logger in self._loggers:
            logger.log_message(message)

    def log_text(self, step: int, text: str) -> None:
        for logger in self._loggers:
            logger.log_text(step, text)

    def log_figure(self, step: int, split: str, figure: Figure) -> None:
        for logger in self._loggers:
            logger.log_figure(step, split, figure)

    def update_progress(self, step: int | None) -> None:
        for logger in self._loggers:
            logger.update_progress(step)

    def flush(self) -> None:
        for logger in self._loggers:
            logger.flush()


class JsonLinesLogger(MetricLogger):
    def __init__(self, file: TextIO) -> None:
        self._file = file

    def log_metrics(self, step: int, split: str, metrics: Metrics) -> None:
        print(json.dumps({"step": step, "split": split, **metrics}), file=self._file)

    def flush(self) -> None:
        os.fsync(self._file.fileno())


class TensorBoardLogger(MetricLogger):
    def __init__(self, writer: SummaryWriter) -> None:
        self._writer = writer

    def log_metrics(self, step: int, split: str, metrics: Metrics) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(f"{split}/{name}", value, step)

    def log_text(self, step: int, text: str) -> None:
        self._writer.add_text("sample", indented(text), step)  # Indented text is not Markdown.

    def log_figure(self, step: int, split: str, figure: Figure) -> None:
        with warnings.catch_warnings(action="ignore"):  # About glyphs that the font lacks.
            (canvas := FigureCanvasAgg(figure)).draw()
        pixels = np.asarray(canvas.buffer_rgba())
        self._writer.add_image(f"{split}/picture", pixels, step, dataformats="HWC")

    def flush(self) -> None:
        self._writer.flush()


class ConsoleLogger(MetricLogger):
    """Writes to the terminal, with a progress bar, and to train.log."""

    def __init__(self, log_file: TextIO, progress_bar: Bar) -> None:
        self._log_file, self._progress_bar = log_file, progress_bar
        self._step_suffix = f"/{progress_bar.total}" if progress_bar.total else ""
        self._next_line_time = 0.0

    def log_message(self, message: str) -> None:
        print(message, file=self._log_file)
        with Bar.external_write_mode():
            print(message, file=sys.stdout, flush=True)

    def log_metrics(self, step: int, split: str, metrics: Metrics) -> None:
        line = f"step {step}{self._step_suffix}  {split}  {format_scores(metrics)}"
        if split == "valid":
            self.log_message(line)
        elif split == "train":
            postfix = f"loss {metrics['loss']:.3f}"
            if throughput := metrics.get("tokens_per_second"):
                postfix += f", {throughput:,.0f} tokens/s"
            self._progress_bar.set_postfix_str(postfix, refresh=False)
            if self._progress_bar.disable and time.monotonic() >= self._next_line_time:
                self._next_line_time = time.monotonic() + _CONSOLE_INTERVAL_SECONDS
                self.log_message(line)
            else:
                print(line, file=self._log_file)

    def update_progress(self, step: int | None) -> None:
        if step is None:
            self._progress_bar.close()
        else:
            self._progress_bar.update(step - self._progress_bar.n)


@contextmanager
def open_loggers(
    run: RunDirectory, state: TrainerState, total_steps: int | None
) -> Iterator[MetricLogger]:
    """Open the loggers of rank 0, discarding what an earlier invocation logged after `state`."""
    run.rewind_metrics(state.step, state.validated_step)
    with ExitStack() as stack:
        # TensorBoard's thread would print a traceback on a full disk. Its writer raises here too.
        excepthook = threading.excepthook
        stack.callback(setattr, threading, "excepthook", excepthook)
        threading.excepthook = lambda args: issubclass(args.exc_type, OSError) or excepthook(args)
        enter = stack.enter_context
        log_file = enter(
            run.log_path.open("a", buffering=1, encoding="utf-8", errors="backslashreplace")
        )
        metrics_file = enter(run.metrics_path.open("a", buffering=1))
        purge_step = state.step + 1 if run.tensorboard_directory.exists() else None
        writer = enter(
            SummaryWriter(str(run.tensorboard_directory), purge_step=purge_step, flush_secs=10)
        )
        bar = enter(
            Bar(initial=state.step, total=total_steps, unit="step", delay=0, dynamic_ncols=True)
        )
        yield LoggerGroup(
            [JsonLinesLogger(metrics_file), TensorBoardLogger(writer), ConsoleLogger(log_file, bar)]
        )
