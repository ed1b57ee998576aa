"""What must happen after Hydra has composed the configuration, and before it touches a folder."""

import multiprocessing
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, cast

from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf, read_write

from samestep.distributed import rendezvous, signals
from samestep.errors import Fatal, UserError
from samestep.runs.directory import RunDirectory

_SECONDS_TO_SAVE = 30


@dataclass
class Sweep:
    """Has a folder once Hydra has begun a sweep."""

    folder: Path | None = None
    held: ExitStack = field(default_factory=ExitStack)


_watched: list[Sweep] = []  # Hydra makes the hooks itself, so they can be given nothing


@contextmanager
def watching() -> Iterator[Sweep]:
    _watched.append(sweep := Sweep())
    try:
        with sweep.held:
            yield sweep
    finally:
        _watched.pop()


class Hooks(Callback):
    """Named by conf/hydra/default.yaml."""

    def on_run_start(self, config: DictConfig, **_: Any) -> None:
        _keep_the_first_time(config)

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        try:
            _keep_the_first_time(config)
            _seed_the_sweeper(config)
            sweep, folder = _watched[-1], Path(config.hydra.sweep.dir).absolute()
            _claim(RunDirectory(folder), sweep)
            if "joblib" in config.hydra.launcher._target_:
                sweep.held.enter_context(
                    signals.install_stop_handler(partial(_stop_joblib, folder))
                )
        except Exception as error:
            raise Fatal from error


def _keep_the_first_time(config: DictConfig) -> None:
    """So that a rank that torchrun restarts finds the same folder under `${now:...}`."""
    for key in ("run_dir", "hydra.run.dir", "hydra.sweep.dir"):
        OmegaConf.select(config, key, throw_on_resolution_failure=False)
    times = OmegaConf.get_cache(config)["now"]
    for pattern, time in times.items():
        times[pattern] = rendezvous.get_first_attempt_value(f"now{pattern}", time)


def _seed_the_sweeper(config: DictConfig) -> None:
    """Optuna must propose the same trials on every rank, and again when a sweep is repeated."""
    sampler = config.hydra.sweeper.get("sampler")
    if sampler is not None and "seed" in sampler and sampler.seed is None:
        with read_write(sampler):
            sampler.seed = 0


def _claim(folder: RunDirectory, sweep: Sweep) -> None:
    if folder.config_path.exists():
        raise UserError(f"{folder.path} holds a single run; give the sweep another run_dir.")
    sweep.held.enter_context(folder.acquire_lock())
    sweep.folder = folder.path


def _stop_joblib(sweep: Path, number: int, _frame: object) -> None:
    """Let its jobs save. Left alone, joblib kills them on Ctrl-C and abandons them on SIGTERM."""
    if workers := [p for p in multiprocessing.active_children() if p.name.startswith("Loky")]:
        live = [run for run in map(RunDirectory, sweep.glob("*/")) if run.is_locked()]
        for worker in workers:
            with suppress(ProcessLookupError):
                os.kill(cast(int, worker.pid), number)
        for run in live:
            run.is_locked(timeout=_SECONDS_TO_SAVE)
    raise signals.TrainingInterrupted(number)
