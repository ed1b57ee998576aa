"""What a run starts from: nothing, its own folder (`resume`), or another's (`init_from`)."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samestep import config, own_code
from samestep.config import Tree
from samestep.data.contracts import Given
from samestep.data.tokenizer import Tokenizers
from samestep.distributed import rendezvous
from samestep.errors import RunDirectoryConflictError, UserError
from samestep.runs.directory import RunDirectory, open_directory
from samestep.settings import Resuming


@dataclass(frozen=True)
class Start:
    tree: Tree
    tokenizer: Tokenizers | None = None  # an earlier run's, where none is to be fitted
    weights: Path | None = None  # another run's checkpoint, on rank 0's machine
    has_weights: bool = False  # those, or its own
    resumes: bool = False  # so the tree is complete
    given: Given | None = None


@dataclass(frozen=True)
class SweepJob:
    swept: dict[str, str]
    command: str  # continues the whole sweep


def refuse_folder_elsewhere(folder: str) -> None:
    """Rank 0 would start the run again, on a machine that does not have it."""
    has = rendezvous.all_gather_object(
        RunDirectory(Path(os.path.expanduser(folder))).config_path.exists()
    )
    if any(has) and not has[0]:
        raise RunDirectoryConflictError(
            f"The machine of rank {has.index(True)} has the run {folder}, but that of rank 0 does "
            "not; give that machine --node_rank=0, or move the folder."
        )


def find_start(tree: Tree, how: Resuming, chosen: dict[str, Any]) -> Start:
    """`chosen` has the keys that the user set, which stand over those of an earlier run."""
    tokenizer, saved = None, False
    if how.resume is not None:
        run = RunDirectory(Path(how.resume).expanduser().absolute())
        tree, tokenizer, saved = rendezvous.broadcast_from_main(
            lambda: _read_own(run, how.trust_code, chosen)
        )
        for key, value in chosen.items():  # on each machine, since its paths may be its own
            config.put(tree, key, value)
        tree["run_dir"] = str(run.path)
    config.make_paths_absolute(tree)
    if tree["init_from"] is None:
        return Start(tree, tokenizer, None, saved, how.resume is not None)
    parts, tokenizer, weights = rendezvous.broadcast_from_main(
        lambda: _inherit(tree, how.trust_code, chosen)
    )
    if "dropout" in parts["model"]:  # it suits the data, not the weights
        parts["model"]["dropout"] = config.get(tree, "model.dropout")
    return Start(tree | parts, tokenizer, weights, True, how.resume is not None)


def stored_tree(run: RunDirectory, trust_code: bool) -> Tree:
    """A run's configuration, fit to be used on this machine."""
    tree = run.read_config()
    if not trust_code:
        config.refuse_foreign_code(tree)
        tree["code_dir"] = None
    if not os.access(tree.get("cache_dir") or "", os.W_OK):
        tree["cache_dir"] = None
    return tree


def _read_own(
    run: RunDirectory, trust_code: bool, chosen: dict[str, Any]
) -> tuple[Tree, Tokenizers | None, bool]:
    """Its configuration and tokenizer, and whether it has saved any weights."""
    if run.is_sweep:
        raise UserError(f"{run.path} holds a sweep; repeat its command with run_dir={run.path}.")
    if Path(str(chosen.get("run_dir", run.path))).expanduser().resolve() != run.path.resolve():
        raise UserError(
            "resume continues a run in its own folder; leave out run_dir, "
            "or start a new run from its weights with init_from."
        )
    tree = stored_tree(run, trust_code)
    added = {key for key in config.LIMITS if chosen.get(key) and config.get(tree, key) is None}
    if not run.summary_path.exists():
        added.discard("trainer.max_minutes")  # it may cut the run short, but changes no step
    if added:
        for key in config.LIMITS:
            config.put(tree, key, None)
    return tree, run.read_tokenizer() if run.has_results() else None, run.has_checkpoints()


def _inherit(
    tree: Tree, trust_code: bool, chosen: dict[str, Any]
) -> tuple[Tree, Tokenizers | None, Path | None]:
    """The groups that belong to the weights, their tokenizer, and their file if still needed."""
    source, weights = _source(tree)
    theirs, tokenizer = source.read_config(), source.read_tokenizer()
    if not trust_code:
        config.refuse_foreign_code(theirs, ["model"])
    groups = ("model", "tokenizer") if tokenizer else ("model",)
    for key, value in chosen.items():
        kept = config.get(theirs, key)
        if key.split(".")[0] in groups and key != "model.dropout" and value not in (None, kept):
            raise UserError(
                f"The weights of {source.path} have {key}={config.typed_form(kept)}, not {value}; "
                "init_from brings its own model and tokenizer, so leave that out."
            )
    parts = {group: theirs[group] for group in groups}
    if trust_code and not own_code.is_ours(parts["model"]["_target_"]):
        parts["code_dir"] = tree["code_dir"] or theirs.get("code_dir")
    return parts, tokenizer, weights


def _source(tree: Tree) -> tuple[RunDirectory, Path | None]:
    """Once a run has saved, it needs nothing more of the one that it started from."""
    own, path = RunDirectory(Path(str(tree["run_dir"]))), Path(str(tree["init_from"]))
    if own.has_checkpoints():
        return own, None
    if path.suffix != ".safetensors":
        return open_directory(path), open_directory(path).get_checkpoint_path("best")
    if (source := RunDirectory(path.parent.parent)).checkpoint_directory != path.parent:
        raise UserError(f"{path} needs its run's model and tokenizer; name it inside that run.")
    return source, path
