"""Run `train` or `prepare` as a Hydra application: once, or for each job of a sweep."""

import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import hydra
from omegaconf import DictConfig

from samestep import hydra_hooks, overrides, process, terminal
from samestep.distributed import rendezvous
from samestep.errors import Fatal, UserError
from samestep.hydra_errors import FAULTS, in_our_words
from samestep.hydra_job import Launch, run_job
from samestep.reports.sweep_table import Table


def run(command: str, arguments: list[str], conf_dir: Path) -> None:
    launch = Launch(command, arguments, conf_dir, terminal.train_command())
    if process.world_size() > 1:
        # From here on, a rank that dies is detected immediately, on any node.
        rendezvous.init_process_groups()
    # Hydra writes a sweep's files before any job starts, and would do so on every rank.
    writes = command == "train" and process.rank() == 0
    with tempfile.TemporaryDirectory() as scratch, hydra_hooks.watching() as sweep:
        silence = [] if writes else [f"hydra.sweep.dir={overrides.quote(scratch)}"]
        silence += ["hydra/hydra_logging=none"] if process.rank() else []
        sys.argv[1:] = overrides.for_hydra(arguments, silence)
        try:
            _call_hydra(launch)
        except Exception:
            if writes and sweep.folder:
                with suppress(UserError):  # it must not hide the first error
                    _close_sweep(sweep.folder)
            raise
        if writes and sweep.folder:
            _close_sweep(sweep.folder)


def _call_hydra(launch: Launch) -> None:
    def job(composed: DictConfig) -> float | None:
        return run_job(composed, launch)

    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that errors reach the handlers here
    try:
        hydra.main(str(launch.conf_dir), "config", version_base="1.3")(job)()
    except Fatal as fatal:
        cause = fatal.__cause__
    except FAULTS as error:
        own_dir = overrides.split_config_dir(launch.arguments)[1]
        raise in_our_words(error, launch.conf_dir, own_dir) from error
    else:
        return
    assert cause
    raise cause  # out here, its traceback has no word of `Fatal`


def _close_sweep(folder: Path) -> None:
    if table := Table.read(folder):
        print("", table.write(), "", sep="\n")
        print(f"Next: {terminal.command('report', f'run={terminal.short(folder)}')}", flush=True)
