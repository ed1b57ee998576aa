"""Check that a launch matches the run in its directory and the other ranks, and load its state."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from samestep import config
from samestep.config import Tree
from samestep.data.contracts import Data
from samestep.data.fingerprint import FINGERPRINT_VERSION
from samestep.distributed import rendezvous
from samestep.distributed.context import DistributedContext
from samestep.errors import CollectiveError, RunDirectoryConflictError
from samestep.keys import plain_key
from samestep.runs import migrations
from samestep.runs.checkpoint import Checkpoint, broadcast_checkpoint
from samestep.runs.directory import RunDirectory

_MICRO_BATCHES_KEY = "loader.micro_batches"
_MAX_LISTED_ITEMS = 4


@dataclass(frozen=True)
class ResumeState:
    """What previous launches of this run have stored. A new run has only `micro_batches`."""

    micro_batches: int | None  # this launch's value, else the stored one; None is one per process
    checkpoint: Checkpoint | None = None
    summary: dict[str, Any] | None = None  # of a run that has already finished once
    warnings: Sequence[str] = ()


def build_data_metadata(data: Data) -> dict[str, Any]:
    """Return the entries of the run metadata that identify the data."""
    return {
        "data_fingerprint": data.fingerprint,
        "fingerprint_version": FINGERPRINT_VERSION,
        "data_files": {file_hash[:16]: path.name for path, file_hash in data.files.items()},
    }


def check_rank_consistency(run_config: Tree, data: Data) -> None:
    """Raise `CollectiveError` unless all ranks have the same configuration and data."""
    main_rank, *other_ranks = rendezvous.all_gather_object((run_config, build_data_metadata(data)))
    for rank, other_rank in enumerate(other_ranks, 1):
        if mismatch := _find_mismatch(main_rank, other_rank, config.OF_THE_MACHINE):
            raise CollectiveError(
                f"Rank {rank} differs from rank 0: {mismatch}. "
                "Give every machine the same command and data, and let no data set depend on the "
                "rank or on the order of a set."
            )


def load_resume_state(run: RunDirectory, run_config: Tree, data: Data) -> ResumeState:
    """Return the state to continue from, without writing anything.

    Raises:
        UserError: The directory contains the results of a different run, or other files that this
            run would replace.
    """
    micro_batches = config.get(run_config, _MICRO_BATCHES_KEY)
    if not run.config_path.exists():
        run.check_unused()
        return ResumeState(micro_batches)
    stored_config, stored_metadata = run.read_config(), run.read_metadata()
    metadata = stored_metadata or _load_fallback_metadata(run) or build_data_metadata(data)
    if mismatch := find_resume_mismatch(stored_config, metadata, run_config, data):
        if stored_metadata and not run.has_results():
            return ResumeState(micro_batches)  # replaces a run that failed before its first step
        raise RunDirectoryConflictError(
            f"{run.path} cannot be continued: {mismatch}. Results are never overwritten; undo the "
            "change, or choose another run_dir, where init_from can load these weights."
        )

    summary = run.read_summary()
    limit_changes = _describe_changed_keys(stored_config, run_config, sorted(config.ENDS))
    if summary and not limit_changes:
        return ResumeState(micro_batches, summary=summary)
    numerics_changes = _describe_changed_keys(stored_config, run_config, config.ROUNDING)
    warnings = [f"The stopping criteria change: {change}." for change in limit_changes]
    warnings += [f"Rounding changes: {change}." for change in numerics_changes]
    micro_batches = micro_batches or config.get(stored_config, _MICRO_BATCHES_KEY)
    return ResumeState(micro_batches, _load_last_checkpoint(run), summary, warnings)


def broadcast_resume_state(state: ResumeState | None, context: DistributedContext) -> ResumeState:
    """Return rank 0's `state` on every rank. The other ranks pass None."""
    shared_state = rendezvous.broadcast_from_main(lambda: state and replace(state, checkpoint=None))
    assert shared_state is not None
    checkpoint = broadcast_checkpoint(state.checkpoint if state else None, context)
    return replace(shared_state, checkpoint=checkpoint)


def find_resume_mismatch(
    stored_config: Tree, stored_metadata: dict[str, Any], run_config: Tree, data: Data
) -> str | None:
    """Return why `run_config` and `data` would not reproduce a stored run's steps, or None."""
    stored, requested = (stored_config, stored_metadata), (run_config, build_data_metadata(data))
    return _find_mismatch(stored, requested, config.OF_THE_LAUNCH)


def _load_fallback_metadata(run: RunDirectory) -> dict[str, Any] | None:
    for name in migrations.METADATA_FALLBACK_CHECKPOINTS:
        if (path := run.get_checkpoint_path(name)).exists():
            return Checkpoint.load(path).metadata
    return None


def _load_last_checkpoint(run: RunDirectory) -> Checkpoint | None:
    """Return the last checkpoint, or None if the run ended before it saved one."""
    path = run.get_checkpoint_path("last")
    if path.exists():
        return Checkpoint.load(path)
    if run.has_checkpoints() or run.summary_path.exists():
        raise RunDirectoryConflictError(
            f"{path} is missing; replace it with a copy of a step_N checkpoint, "
            "or start a new run with init_from."
        )
    return None


def _find_mismatch(
    old: tuple[Tree, Mapping[str, Any]], new: tuple[Tree, Mapping[str, Any]], ignored_keys: set[str]
) -> str | None:
    """Describe the root cause of a difference between two (config, metadata) pairs, if any.

    Data files determine some keys, and keys determine the fingerprint, so that is the order.
    """
    (old_config, old_metadata), (new_config, new_metadata) = old, new
    if (version := old_metadata["fingerprint_version"]) != new_metadata["fingerprint_version"]:
        return f"fingerprint_version={version} belongs to another release of samestep"
    is_same_data = old_metadata["data_fingerprint"] == new_metadata["data_fingerprint"]
    file_changes = _describe_changed_files(old_metadata["data_files"], new_metadata["data_files"])
    if file_changes and not is_same_data:
        return f"the data has changed ({_format_list(file_changes)})"
    all_keys = dict.fromkeys([*config.flatten(old_config), *config.flatten(new_config)])
    compared_keys = [key for key in all_keys if plain_key(key) not in ignored_keys]
    if key_changes := _describe_changed_keys(old_config, new_config, compared_keys):
        return _format_list(key_changes)
    return None if is_same_data else "the data, its splits or its tokenizer have changed"


def _describe_changed_keys(old: Tree, new: Tree, keys: Iterable[str]) -> list[str]:
    values = {key: (config.get(old, key), config.get(new, key)) for key in keys}
    return [
        f"{key}={config.typed_form(old_value)} has become {config.typed_form(new_value)}"
        for key, (old_value, new_value) in values.items()
        if old_value != new_value
    ]


def _describe_changed_files(old: Mapping[str, str] | None, new: Mapping[str, str]) -> list[str]:
    """Compare two mappings from file hash to file name. `old` is None if it was not recorded."""
    if old is None:
        return []
    removed = {old[file_hash] for file_hash in old.keys() - new.keys()}
    added = {new[file_hash] for file_hash in new.keys() - old.keys()}
    changes = {"differs": removed & added, "is missing": removed - added, "is new": added - removed}
    return [f"{name} {change}" for change, names in changes.items() for name in sorted(names)]


def _format_list(items: list[str]) -> str:
    text = ", ".join(items[:_MAX_LISTED_ITEMS])
    omitted_count = len(items) - _MAX_LISTED_ITEMS
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text
