"""`samestep.train`."""

from pathlib import Path
from typing import Any

from samestep import process
from samestep.api.jobs import Folder, job_from
from samestep.api.runs import Run
from samestep.distributed import rendezvous
from samestep.distributed.signals import TrainingInterrupted
lazy from samestep.data.custom.generators import Generators
lazy from samestep.data.custom.rows import Collate


def train(
    *overrides: str,
    train: Any = None,
    valid: Any = None,
    test: Any = None,
    collate_fn: Collate | None = None,
    config_dir: Folder | None = None,
) -> Run:
    """Do what `samestep train` does with these overrides, alone or under torchrun.

    `train`, `valid` and `test` are data sets for `data=custom`, in place of a class that builds
    them. On Ctrl-C the run saves and raises `KeyboardInterrupt`; on another signal it exits.
    """
    process.tune()
    datasets = {"train": train, "valid": valid, "test": test}
    job = job_from(overrides, datasets, collate_fn, config_dir)
    try:
        with Generators().borrowed():  # the caller's own draws go on as if nothing had happened
            job.train()
    except TrainingInterrupted as stop:
        raise stop.to_builtin_exception() from None
    return Run(Path(rendezvous.all_gather_object(job.start.tree["run_dir"])[0]), trust_code=True)
