"""`samestep train`: one run, from its configuration to its closing summary."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from samestep import config, process, sources
from samestep.build import (
    CHANGED_MODEL,
    adapt_precision,
    build_settings,
    build_trainer,
    create_task,
    load_initial_weights,
)
from samestep.commands.start import Start, SweepJob
from samestep.config import Tree
from samestep.data.contracts import Data, PredictionSource
from samestep.distributed import rendezvous
from samestep.distributed.context import init_distributed
from samestep.distributed.signals import TrainingInterrupted
from samestep.models.architecture import Transformer
from samestep.models.pretrained import Pretrained
from samestep.resume import (
    ResumeState,
    broadcast_resume_state,
    check_rank_consistency,
    load_resume_state,
)
from samestep.runs.checkpoint import Checkpoint
from samestep.runs.directory import RunDirectory
from samestep.settings import GenerationConfig
from samestep.terminal import (
    command,
    counted,
    format_results,
    how_to_continue,
    indented,
    plural,
    short,
    train_command,
)
from samestep.training.evaluation import evaluation_mode
from samestep.training.trainer import Trainer

_BATCH_NORM = "BatchNorm normalizes each micro-batch alone, so results depend on their number."


def train(start: Start, data: Data, job: SweepJob | None) -> float | None:
    """Returns the best validation score, for sweepers."""
    tree = start.tree
    context = init_distributed(
        config.get(tree, "trainer.device"), config.get(tree, "trainer.precision")
    )
    with rendezvous.synchronize_errors():
        task = create_task(tree, data, start.has_weights, context)
        settings = build_settings(tree, data, task)
    check_rank_consistency(tree, data)
    context = adapt_precision(context, task, tree)
    if start.weights:
        load_initial_weights(task, start.weights, context)

    run = RunDirectory(Path(settings.run_dir))
    with ExitStack() as resources:

        def claim() -> ResumeState:
            resources.enter_context(run.acquire_lock())
            return load_resume_state(run, tree, data)

        resume_state = broadcast_resume_state(rendezvous.call_on_main(claim), context)
        trainer = resources.enter_context(
            build_trainer(tree, settings, data, task, resume_state, context)
        )
        if trainer:
            summary = _fit(
                trainer, tree, [*data.notes, *task.log_messages, *resume_state.warnings], job
            )
        else:
            summary = resume_state.summary or {}
            if config.names_foreign_code(tree):  # which may have been edited since
                best = run.get_checkpoint_path("best")
                rendezvous.broadcast_from_main(
                    lambda: Checkpoint.load(best).load_model_state(task, CHANGED_MODEL)
                )
            if context.is_main_process:
                print(f"{short(run.path)} is already complete.", *format_results(summary), sep="\n")
    return config.get(summary, f"valid.{task.monitor}")


def _fit(trainer: Trainer, tree: Tree, notes: list[str], job: SweepJob | None) -> dict[str, Any]:
    run, logger, is_main = trainer.run, trainer.logger, trainer.context.is_main_process
    if job and is_main:
        run.write_swept(job.swept)
    logger.log_message("\n".join([*notes, *_describe_run(trainer, tree)]))
    try:
        summary = trainer.fit()
        if is_main:
            run.write_summary(summary)
            logger.update_progress(None)
            logger.log_message("\n".join(["", *format_results(summary), "", *_next(trainer, tree)]))
        if job:
            trainer.stop_monitor.raise_if_signaled()  # or a late signal would be lost
    except TrainingInterrupted as stop:
        again = job.command if job else train_command(f"resume={short(run.path)}", *_trust(tree))
        saved = f"Stopped by {stop.signal.name}. Step {trainer.state.step:,} is saved."
        logger.update_progress(None)
        logger.log_message(f"\n{saved} {how_to_continue(again)}")
        # A barrier: torchrun terminates every rank as soon as one has exited.
        rendezvous.all_gather_object(None)
        raise
    except Exception as error:
        if is_main:
            run.write_error(process.summary_of(rendezvous.resolve_root_cause(error)))
        raise
    return summary


def _trust(tree: Tree) -> list[str]:
    return ["trust_code=true"] if config.names_foreign_code(tree) else []


def _describe_run(trainer: Trainer, tree: Tree) -> list[str]:
    """Return the opening lines: the model, hardware, optimizer, batch size and run length."""
    task, context, step = trainer.task, trainer.context, trainer.state.step
    total_count = sum(p.numel() for p in task.parameters())
    trainable_count = sum(p.numel() for p in task.parameters() if p.requires_grad)
    parameters = counted(trainable_count, "trainable parameter")
    if trainable_count < total_count:
        parameters += f" of {total_count:,}"
    device = context.device.type
    if device == "cuda":
        device += f" ({torch.cuda.get_device_name(context.device)})"
    processes = counted(context.world_size, "process", "processes")
    if context.backend:
        processes += f" with the {context.backend} backend"
    lines = [
        f"Model: {_describe_model(tree)}, {parameters}.",
        f"Training on {device} in {str(context.dtype).removeprefix('torch.')}, {processes}.",
        *(_describe_param_group(group) for group in trainer.engine.optimizer.param_groups),
        _describe_steps(trainer),
        *trainer.loaders.train.notes(trainer.criteria.max_steps),
    ]
    if any("BatchNorm" in type(module).__name__ for module in task.modules()):
        lines.append(_BATCH_NORM)
    if step:
        lines.append(f"Resuming after step {step:,}.")
    elif tree["init_from"]:
        lines.append(f"Starting from the weights of {tree['init_from']}")
    return [*lines, f"Run directory: {short(trainer.run.path)}"]


def _describe_model(tree: Tree) -> str:
    target, values = config.target_of(tree, "model")
    if target is Pretrained:
        return str(values["name"])
    if target is Transformer:
        return f"transformer with {counted(values['layers'], 'layer')} of width {values['width']}"
    return str(tree["model"]["_target_"])


def _describe_param_group(group: dict[str, Any]) -> str:
    first_name, *other_names = group["param_names"]
    names = f"{first_name} and {len(other_names):,} more" if other_names else first_name
    parameters = counted(sum(p.numel() for p in group["params"]), "parameter")
    update = f"{group['algorithm']} at lr {group['initial_lr']:.3g}"
    return f"  {group['role']}: {update}, {parameters} ({names})"


def _describe_steps(trainer: Trainer) -> str:
    criteria, loader = trainer.criteria, trainer.config.loader
    sizes, limits = [], []
    if loader.batch_size:
        sizes.append(counted(loader.batch_size, "example"))
    if loader.max_tokens:
        sizes.append(f"up to {counted(loader.max_tokens, 'token')}")
    if criteria.max_steps is not None:
        limits.append(counted(criteria.max_steps, "step"))
    if criteria.max_epochs:
        limits.append(f"{criteria.max_epochs:g} {plural(criteria.max_epochs, 'epoch')}")
    if minutes := (criteria.max_seconds or 0) / 60:
        limits.append(f"{minutes:g} {plural(minutes, 'minute')}")
    text = f"Batch size: {' and '.join(sizes)}. Length: {' or '.join(limits)}"
    epoch_steps = trainer.loaders.train.steps_in(1)
    return f"{text}; an epoch is {counted(epoch_steps, 'step')}." if epoch_steps else f"{text}."


def _next(trainer: Trainer, tree: Tree) -> list[str]:
    run = [f"run={short(trainer.run.path)}", *_trust(tree)]
    if isinstance(sources.first_source(tree), PredictionSource):
        examples = [indented(text), ""] if (text := trainer.examples) else []
        written = trainer.run.predictions_directory
        where = [f"Predictions: {short(written)}"] if written.exists() else []
        return [
            *examples,
            *where,
            f"Next: {command('predict', *run, *trainer.task.predict_arguments)}",
        ]
    with evaluation_mode(trainer.task, trainer.context):
        text = trainer.task.generate(GenerationConfig())
    if text is None:
        how = ["report", run[0]] if config.has_given_data(tree) else ["evaluate", *run]
        return [f"Next: {command(*how)}"]
    return [indented(text), "", f"Next: {command('generate', *run)} prompt='The'"]
