"""Open a run folder, for the commands that take `run=DIR`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from samestep import config, process, sources
from samestep.commands.start import stored_tree
from samestep.config import Tree
from samestep.data.tokenizer import Tokenizers
from samestep.errors import UserError
from samestep.runs.directory import open_directory
from samestep.settings import RunChoice

if TYPE_CHECKING:  # not lazy, since a dataclass reads its annotations
    from samestep.distributed.context import DistributedContext
    from samestep.tasks.base import Task

# What the run stored about the machine that it trained on does not hold for this one.
_THIS_MACHINE = {"trainer.device": "auto", "trainer.precision": "auto"}
_CHANGEABLE = ("data.", "loader.", "cache_dir", "code_dir", *_THIS_MACHINE)
_OF_THE_HEAD = {"data.labels", "data.regression", "data.task"}


@dataclass(frozen=True)
class SavedRun:
    tree: Tree
    tokenizer: Tokenizers | None
    task: Task
    metadata: dict[str, Any]
    context: DistributedContext


def split_arguments(values: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The command's own options, and the changes to the run's configuration."""
    changes = {key: value for key, value in values.items() if key.startswith(_CHANGEABLE)}
    return {key: value for key, value in values.items() if key not in changes}, changes


def open_run(
    choice: RunChoice,
    changes: dict[str, Any],
    reads_input: bool = False,
    by_itself: bool = False,
    unless_set: Mapping[str, Any] = MappingProxyType({}),
) -> SavedRun:
    """`unless_set` replaces those of the run's keys that it has, before the `changes` do."""
    folder = open_directory(Path(choice.run).expanduser())
    tree = stored_tree(folder, choice.trust_code)
    if reads_input:
        tree = sources.as_one_source(tree, choice.source)
    elif choice.source is not None:
        raise UserError("source says how an input is read; add input=FILE, or leave it out.")
    for key in changes.keys() & _OF_THE_HEAD:
        if changes[key] != config.get(tree, key):
            raise UserError(f"The run's {key} says what its outputs mean; leave that key out.")
    usual = {key: value for key, value in unless_set.items() if config.get(tree, key)}
    if config.get(tree, "trainer.precision") == "fp32":  # was asked for, and any machine has it
        usual["trainer.precision"] = "fp32"
    for key, value in (_THIS_MACHINE | usual | changes).items():
        config.put(tree, key, value)
    config.make_paths_absolute(tree)
    sources.check(tree)
    with process.importing():  # only now, so that a mistake above is reported at once
        from samestep.build import CHANGED_MODEL, build_task
        from samestep.distributed.context import create_local_context, init_distributed
        from samestep.runs.checkpoint import Checkpoint

    checkpoint = Checkpoint.load(folder.get_checkpoint_path(choice.checkpoint))
    tokenizer = folder.read_tokenizer()
    task = build_task(tree, tokenizer, checkpoint.metadata["task_args"], has_weights=True)
    checkpoint.load_model_state(task, CHANGED_MODEL)
    create_context = create_local_context if by_itself else init_distributed
    context = create_context(
        config.get(tree, "trainer.device"), config.get(tree, "trainer.precision")
    )
    return SavedRun(tree, tokenizer, task.to(context.device), checkpoint.metadata, context)
