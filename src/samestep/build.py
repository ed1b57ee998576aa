"""From a checked configuration to the objects that do the work."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from samestep import config, own_code, sources
from samestep.config import Tree
from samestep.data.contracts import Data, by_split
from samestep.data.loader import Loaders, build_loaders
from samestep.data.tokenizer import TokenizerPair, Tokenizers
from samestep.distributed import rendezvous, signals
from samestep.distributed.context import DistributedContext
from samestep.distributed.signals import StopMonitor
from samestep.errors import RunDirectoryConflictError, UserError
from samestep.keys import plain_key
from samestep.memory import check_host_memory
from samestep.models.architecture import Transformer
from samestep.models.custom import ModelFactory
from samestep.models.pretrained import Pretrained
from samestep.optim.optimizer import MuonAdamW
from samestep.optim.param_groups import assign_roles, build_param_groups
from samestep.resume import ResumeState, build_data_metadata
from samestep.runs.checkpoint import Checkpoint, load_checkpoint_on_all_ranks
from samestep.runs.directory import RunDirectory
from samestep.runs.migrations import migrate_optimizer_state
from samestep.seeding import RngStream, derive_seed
from samestep.settings import RunSettings
from samestep.tasks.base import Task
from samestep.training.loggers import LoggerGroup, MetricLogger, open_loggers
from samestep.training.state import StoppingCriteria, TrainerState
from samestep.training.step import TrainingEngine
from samestep.training.trainer import Trainer

_LENGTHS = ("data.seq_len", "data.max_length")
CHANGED_MODEL = "restore the run's config.yaml and any code of your own, or start another run"


def build_settings(tree: Tree, data: Data, task: Task) -> RunSettings:
    if config.get(tree, "trainer.eval_every") is None:
        config.put(tree, "trainer.eval_every", _eval_every(tree, data, task))
    settings = config.parse(RunSettings, tree)
    if settings.trainer.patience and "valid" not in by_split(data.splits):
        raise UserError("trainer.patience needs a validation split; set data.valid_fraction.")
    return settings


def _eval_every(tree: Tree, data: Data, task: Task) -> int:
    """A round number of steps that keeps validation to a small share of the time."""
    steps = 0.0
    for valid in by_split(data.splits).get("valid", {}).values():
        keys, loader = valid.keys(0, 0), tree["loader"]
        by_rows = len(keys) / (loader["batch_size"] or math.inf)
        steps += max(by_rows, valid.lengths(keys).sum() / (loader.get("max_tokens") or math.inf))
    return 100 * max(1, math.ceil(task.validation_interval_factor * steps / 100))


def build_task(
    tree: Tree, tokenizer: Tokenizers | None, task_args: dict[str, Any], has_weights: bool
) -> Task:
    """`has_weights` says that a checkpoint is about to fill it."""
    target, options = config.target_of(tree, "data.objective")
    if not (isinstance(target, type) and issubclass(target, Task)):
        raise UserError("data.objective._target_ must name a subclass of samestep.Task.")
    if lacking := getattr(target, "__abstractmethods__", None):
        raise UserError(f"The task {target.__name__} has no method {min(lacking)}; define it.")
    if target.options_schema:
        config.parse(target.options_schema, options, "data.objective.")
    if isinstance(model := _model(tree), Pretrained):
        values = config.flatten(tree)
        lengths = {key: values[key] or 0 for key in values if plain_key(key) in _LENGTHS}
        model = model.bind_to_run(lengths, has_weights)
    task: Task = own_code.call(target, "data.objective", model, tokenizer, **task_args | options)
    return task.train()  # a model of transformers arrives in evaluation mode


def _model(tree: Tree) -> Any:
    target, values = config.target_of(tree, "model")
    if "vocab_size" in own_code.parameters(target).keys() - values.keys():
        return ModelFactory(partial(own_code.call, target, "model", **values))
    return config.instantiate(tree, "model")


def create_task(tree: Tree, data: Data, has_weights: bool, context: DistributedContext) -> Task:
    """Return the task on its device. `has_weights` says that a checkpoint is about to fill it."""
    context.seed(derive_seed(tree["seed"], RngStream.WEIGHTS))
    trains = config.get(tree, "trainer.max_steps") != 0
    if config.target_of(tree, "model")[0] is Transformer:
        model = config.instantiate(tree, "model")
        tokenizer = data.tokenizer and TokenizerPair.of(data.tokenizer).target
        vocab_size = data.task_args.get("vocab_size") or (tokenizer.vocab_size if tokenizer else 0)
        check_host_memory(model.get_min_parameter_count(vocab_size), trains, context)
    task = build_task(tree, data.tokenizer, data.task_args, has_weights)
    check_host_memory(sum(p.numel() for p in task.parameters() if p.requires_grad), trains, context)
    for parameter in task.parameters():  # fused AdamW ignores strides, which a checkpoint loses
        parameter.data = parameter.data.contiguous()
    if not has_weights:
        task.check_model()
    return task.to(context.device)


def load_initial_weights(task: Task, path: Path, context: DistributedContext) -> None:
    """Apply `init_from` on every rank. Only rank 0 reads `path`."""
    checkpoint = load_checkpoint_on_all_ranks(path, context)
    with rendezvous.synchronize_errors():
        task.adapt_state_dict(checkpoint.weights, checkpoint.metadata["task_args"])
        checkpoint.load_model_state(task, "use the same kind of data, with the same vocabulary")


def adapt_precision(context: DistributedContext, task: Task, tree: Tree) -> DistributedContext:
    """Return `context` in float32 if `auto` chose float16 for a model that overflows in it."""
    is_auto_fp16 = (
        context.dtype == torch.float16 and config.get(tree, "trainer.precision") == "auto"
    )
    if is_auto_fp16 and not all(model.supports_fp16 for model in task.get_packed_models()):
        return replace(context, dtype=torch.float32)
    return context


@contextmanager
def build_trainer(
    tree: Tree,
    settings: RunSettings,
    data: Data,
    task: Task,
    resume_state: ResumeState,
    context: DistributedContext,
) -> Iterator[Trainer | None]:
    """Yield a trainer at the step of `resume_state`, or None if the run is complete."""
    checkpoint = resume_state.checkpoint
    state = TrainerState(**checkpoint.metadata["progress"]) if checkpoint else TrainerState()
    loaders = _loaders(tree, settings, data, resume_state.micro_batches, context)
    criteria = StoppingCriteria.from_config(settings.trainer, loaders.train)
    if criteria.max_steps is not None and criteria.max_steps < state.step:
        raise RunDirectoryConflictError(
            f"{settings.run_dir} is at step {state.step:,}, past the {criteria.max_steps:,} steps "
            "of trainer.max_steps or trainer.max_epochs; raise that, or choose another run_dir."
        )
    if resume_state.summary and (checkpoint is None or criteria.should_stop(state)):
        yield None
        return

    with rendezvous.synchronize_errors():
        optimizer, roles = _build_optimizer(task, settings, checkpoint, context)
    engine = TrainingEngine(
        task, optimizer, context, settings.seed, settings.optim.clip, state.loss_scaler
    )
    metadata = build_data_metadata(data) | {"task_args": data.task_args}
    config.put(tree, "loader.micro_batches", resume_state.micro_batches)

    run = RunDirectory(Path(settings.run_dir))
    logger: MetricLogger = LoggerGroup()
    with ExitStack() as resources:
        signal_state = resources.enter_context(signals.catch_stop_signals())
        with rendezvous.synchronize_errors():
            if context.is_main_process:
                parts = (name.partition("/")[::2] for name in loaders.held_out)
                file_names = [name for part in parts for name in task.get_prediction_files(*part)]
                run.prepare_launch(tree, metadata, data.tokenizer, file_names)
                logger = resources.enter_context(open_loggers(run, state, criteria.max_steps))
        stop_monitor = StopMonitor(signal_state, context, state.elapsed_seconds)
        metadata |= {"parameter_roles": roles}
        yield Trainer(
            engine, loaders, settings, criteria, state, run, metadata, logger, stop_monitor
        )


def _build_optimizer(
    task: Task, settings: RunSettings, checkpoint: Checkpoint | None, context: DistributedContext
) -> tuple[MuonAdamW, dict[str, str]]:
    """Return the optimizer and the parameter roles, after restoring and emptying `checkpoint`."""
    if checkpoint is None:
        roles = assign_roles(task)
        return MuonAdamW(build_param_groups(task, roles, settings.optim), context), roles
    checkpoint.load_model_state(task, CHANGED_MODEL)  # This may untie parameters, so it is first.
    roles, named_state = migrate_optimizer_state(task, checkpoint.optimizer, checkpoint.metadata)
    roles = assign_roles(task) | roles  # Loading then reports a parameter that has no state.
    optimizer = MuonAdamW(build_param_groups(task, roles, settings.optim), context)
    if named_state or checkpoint.metadata["progress"]["step"]:
        optimizer.load_named_state(named_state)
    checkpoint.weights.clear()
    checkpoint.optimizer.clear()
    return optimizer, roles


def _loaders(
    tree: Tree,
    settings: RunSettings,
    data: Data,
    micro_batches: int | None,
    context: DistributedContext,
) -> Loaders:
    loading = settings.loader.model_copy(update={"micro_batches": micro_batches})
    with rendezvous.synchronize_errors():
        loaders = build_loaders(data.splits, sources.sampler(tree), loading, settings.seed, context)
        loaders.train.steps_in(1)  # so that a sampler refuses its rows before anything is written
    return loaders
