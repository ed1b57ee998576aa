"""From the arguments of a Python call to a `Job`."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike, fspath
from typing import Any

from samestep import config
from samestep.commands.job import Job
from samestep.data.contracts import Given
from samestep.errors import UserError
from samestep.hydra_compose import compose_job
from samestep.installed import conf_dir
lazy from samestep.data.custom.rows import Collate

Folder = str | PathLike[str]


def job_from(
    overrides: Sequence[str],
    datasets: dict[str, Any],
    collate_fn: Collate | None,
    config_dir: Folder | None,
) -> Job:
    """`datasets` has None for each split that was not given."""
    if odd := [each for each in overrides if not isinstance(each, str)]:
        raise UserError(
            f"An override is a text such as 'seed=1', not a {type(odd[0]).__name__}; "
            "pass data sets by name, as train=, valid= and test=."
        )
    datasets = {split: each for split, each in datasets.items() if each is not None}
    if datasets and "train" not in datasets:
        raise UserError("valid= and test= go with train=; pass that too.")
    groups = ("data=", "experiment=", "resume=")
    kind = ["data=custom"] if datasets and not any(o.startswith(groups) for o in overrides) else []
    folder = [] if config_dir is None else ["--config-dir", fspath(config_dir)]
    job = compose_job([*kind, *overrides, *folder], conf_dir())
    if not (datasets or collate_fn):
        return job
    if config.get(job.start.tree, "data._target_") != config.CUSTOM:
        raise UserError("train= and collate_fn= are for data=custom; leave out the other data.")
    return replace(job, start=replace(job.start, given=Given(datasets, collate_fn)))
