"""One job that Hydra has composed: a single run, or one of a sweep's."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, cast

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from samestep import overrides, process, sources, terminal
from samestep.commands.job import Job
from samestep.commands.prepare import prepare
from samestep.commands.pretrained import with_its_tokenizer
from samestep.commands.start import SweepJob, refuse_folder_elsewhere
from samestep.distributed import rendezvous
from samestep.errors import CollectiveError, Fatal, RunDirectoryConflictError, UserError
from samestep.hydra_compose import job_of, resolved
from samestep.runs.directory import RunDirectory


@dataclass(frozen=True)
class Launch:
    """How the user started this. A launcher may run the job in a process that does not know."""

    command: str
    arguments: list[str]
    conf_dir: Path
    program: str  # the shell's words before the arguments


def run_job(composed: DictConfig, launch: Launch) -> float | None:
    process.set_up()
    try:
        job = _job(composed, launch.conf_dir)
        if launch.command == "train":
            return job.train(_place_in_sweep(launch) if _in_sweep() else None)
        sources.check(job.start.tree)
        prepare(with_its_tokenizer(job.start, job.typed))
        return None
    except Exception as error:
        _end(rendezvous.resolve_root_cause(error), launch)


def _job(composed: DictConfig, conf_dir: Path) -> Job:
    tree, how = resolved(composed, conf_dir)
    if how.resume is not None and _in_sweep():
        raise UserError("resume continues one run; repeat a sweep's command with its run_dir.")
    state = HydraConfig.get()
    if _in_sweep() and process.rank():  # Hydra was given a scratch folder here
        tree["run_dir"] = str(Path(str(tree["run_dir"]), str(state.sweep.subdir)))
    elif _in_sweep() or state.run.dir != ".":
        tree["run_dir"] = state.runtime.output_dir
    refuse_folder_elsewhere(how.resume or str(tree["run_dir"]))
    return job_of(tree, how, state, conf_dir)


def _place_in_sweep(launch: Launch) -> SweepJob:
    folder = terminal.short(Path(HydraConfig.get().sweep.dir).absolute())
    again = shlex.join(overrides.with_value(launch.arguments, "run_dir", folder))
    return SweepJob(_swept(launch), f"{launch.program} {again}")


def _end(error: Exception, launch: Launch) -> NoReturn:
    """Hydra goes on to a sweep's next job. That is safe only if every rank has left this one."""
    state = HydraConfig.get()
    if _in_sweep() and process.rank() == 0:
        run = RunDirectory(Path(state.runtime.output_dir))
        if not run.config_path.exists():  # a run that has begun speaks for itself
            run.record_job_failure(_swept(launch), process.summary_of(error))
    out_of_step = process.world_size() > 1 and not isinstance(error, CollectiveError)
    one_by_one = cast(DictConfig, state.launcher)._target_.endswith(".BasicLauncher")
    if (
        not _in_sweep()
        or out_of_step
        or (one_by_one and isinstance(error, RunDirectoryConflictError))
    ):
        raise Fatal from error
    if process.rank() == 0:
        process.show(error)
    raise CollectiveError("Not every job of the sweep finished; see above.") from error


def _in_sweep() -> bool:
    return HydraConfig.get().mode == RunMode.MULTIRUN


def _swept(launch: Launch) -> dict[str, str]:
    fixed = overrides.fixed_keys(launch.arguments)
    typed = overrides.typed_values(HydraConfig.get().overrides.task)
    return {key: value for key, value in typed.items() if key not in fixed}
