"""The signals that make a run save a checkpoint and stop, and their synchronization over ranks."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

lazy import torch

from samestep import process
from samestep.errors import CollectiveError
lazy from samestep.distributed.context import DistributedContext

_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP}
# A worker must still exit on its parent's SIGTERM. Identifying the sender needs `sigwaitinfo`.
_BLOCKED_IN_WORKERS = (
    _STOP_SIGNALS if hasattr(signal, "sigwaitinfo") else _STOP_SIGNALS - {signal.SIGTERM}
)


class TrainingInterrupted(BaseException):
    """Raised on all ranks at the same point after a stop signal.

    It is not an `Exception`, which Hydra would catch before it starts the sweep's next job.
    """

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal = signal.Signals(signal_number)

    def to_builtin_exception(self) -> BaseException:
        """Return `KeyboardInterrupt` for SIGINT, else `SystemExit` with 128 plus the signal."""
        if self.signal == signal.SIGINT:
            return KeyboardInterrupt()
        return SystemExit(128 + self.signal)


@dataclass
class SignalState:
    """The first stop signal that this process received."""

    signal_number: int = 0  # 0 if there was none
    _received_at: float = 0.0

    def record_signal(self, signal_number: int, _frame: object) -> None:
        """Handle a signal. A SIGINT over a second after the first signal stops without saving."""
        if not self.signal_number:
            self.signal_number, self._received_at = signal_number, time.monotonic()
        elif signal_number == signal.SIGINT and time.monotonic() > self._received_at + 1:
            raise KeyboardInterrupt


class StopMonitor:
    """The elapsed time and the stop signal, with the same values on all ranks.

    Every rank must call each method at the same points.
    """

    def __init__(
        self, signal_state: SignalState, context: DistributedContext, elapsed_seconds: float
    ) -> None:
        self._signal_state, self._context = signal_state, context
        self._start_time = time.monotonic() - elapsed_seconds
        self.elapsed_seconds = elapsed_seconds  # over all launches of the run
        self.signal_number = 0  # that any rank has received

    def synchronize_state(self) -> None:
        """Set `elapsed_seconds` and `signal_number` to their maxima over the ranks."""
        state = [time.monotonic() - self._start_time, float(self._signal_state.signal_number)]
        if self._context.world_size > 1:  # on the CPU, to avoid synchronizing with a GPU
            state = self._context.all_reduce_max(torch.tensor(state, dtype=torch.float64)).tolist()
        self.elapsed_seconds, self.signal_number = state[0], int(state[1])

    def raise_if_signaled(self) -> None:
        """Synchronize, and raise `TrainingInterrupted` if any rank has received a stop signal."""
        self.synchronize_state()
        if self.signal_number:
            raise TrainingInterrupted(self.signal_number)


@contextmanager
def install_stop_handler(
    handler: Callable[[int, object], None],
) -> Iterator[dict[signal.Signals, Any]]:
    """Install `handler` for the stop signals, and yield the previous handlers to be restored."""
    handled_signals = set(_STOP_SIGNALS)
    if os.getenv("SUBMITIT_EXECUTOR"):  # it ignores SLURM's SIGTERM, and requeues on SIGUSR2
        handled_signals.remove(signal.SIGTERM)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup
        handled_signals.remove(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():  # only it can set handlers
        handled_signals.clear()
    previous_handlers = {number: signal.signal(number, handler) for number in handled_signals}
    try:
        yield previous_handlers
    finally:
        for number, previous_handler in previous_handlers.items():
            signal.signal(number, previous_handler)


@contextmanager
def catch_stop_signals() -> Iterator[SignalState]:
    """Record stop signals instead of exiting. A launcher's handler runs after the run has saved."""
    state = SignalState()
    with install_stop_handler(state.record_signal) as previous_handlers:
        try:
            yield state
        except TrainingInterrupted as interruption:
            handler = previous_handlers.get(interruption.signal)
            if callable(handler) and handler is not signal.default_int_handler:
                handler(interruption.signal, None)
            raise
        except Exception as error:
            is_distributed_main = process.rank() == 0 and process.world_size() > 1
            if is_distributed_main and not isinstance(error, CollectiveError):
                # Keep catching, so that torchrun's SIGTERM cannot truncate the error report.
                previous_handlers.clear()
            raise


@contextmanager
def block_worker_signals() -> Iterator[None]:
    """Block the stop signals, so that processes started in this block inherit the mask.

    A terminal, torchrun and SLURM signal a whole process group, and a loader worker that exited
    would end the run before it had saved.
    """
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED_IN_WORKERS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def init_worker_signals(_worker_id: int) -> None:
    """Make a loader worker exit only on its parent's SIGTERM. Pass it as `worker_init_fn`."""
    parent = multiprocessing.parent_process()
    assert parent is not None

    def wait_for_parent_sigterm() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent.pid:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED_IN_WORKERS)  # spawning may reset the mask
    if signal.SIGTERM in _BLOCKED_IN_WORKERS:
        threading.Thread(target=wait_for_parent_sigterm, daemon=True).start()
