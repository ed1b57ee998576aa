"""The training loop. All of its state is in `TrainerState`, so it can start at any step."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from itertools import chain
from typing import Any

import torch

from samestep.data.contracts import by_split
from samestep.data.loader import Loaders, MicroBatch
from samestep.distributed import rendezvous
from samestep.distributed.parallelize import broadcast_state, compile_for_training
from samestep.distributed.signals import StopMonitor, TrainingInterrupted
from samestep.errors import CollectiveError, diverged
from samestep.optim.lr_scheduler import get_lr_multiplier
from samestep.runs.checkpoint import Checkpoint, load_checkpoint_on_all_ranks
from samestep.runs.directory import RunDirectory
from samestep.settings import GenerationConfig, RunSettings
from samestep.tasks.base import Metrics, Outputs
from samestep.terminal import counted
from samestep.training.cuda_graphs import CUDAGraphRunner
from samestep.training.evaluation import evaluate_split, evaluation_mode
from samestep.training.execution import decide_compilation, decide_cuda_graphs
from samestep.training.loggers import MetricLogger
from samestep.training.metrics import MetricsProcessor
from samestep.training.profiler import profile_steps
from samestep.training.state import StoppingCriteria, TrainerState
from samestep.training.step import TrainingEngine

_VALIDATION_SAMPLE = GenerationConfig(max_new_tokens=100)


@dataclass
class Trainer:
    """Trains, validates and saves a run. Every rank calls each method at the same points."""

    engine: TrainingEngine
    loaders: Loaders
    config: RunSettings
    criteria: StoppingCriteria
    state: TrainerState
    run: RunDirectory
    metadata: dict[str, Any]  # Saved with every checkpoint.
    logger: MetricLogger
    stop_monitor: StopMonitor
    examples: str | None = None  # From the latest evaluation that formatted any.

    def __post_init__(self) -> None:
        self.task, self.context, config = self.engine.task, self.engine.context, self.config.trainer
        self._splits = by_split(self.loaders.held_out)
        self._metrics = MetricsProcessor(self.state, self.logger, self.context, self.task.targets)
        self._save_interval_steps = config.checkpoint_every or config.eval_every
        self._save_interval_seconds = 60 * (config.checkpoint_minutes or math.inf)
        # A resumed run saves at once, which repairs a kill between the writes of one save.
        self._next_save_seconds = 0.0 if self.state.step else self._save_interval_seconds

    def fit(self) -> dict[str, Any]:
        """Train, test the best checkpoint and leave it in the task. Return the run's summary.

        Raises:
            TrainingInterrupted: A stop signal arrived. Every completed step has been saved.
        """
        self._validate_and_save()
        if not self.criteria.should_stop(self.state):
            self._train()
        return self._test_best_checkpoint()

    def _train(self) -> None:
        batches = self._iterate_micro_batches()
        first_batch = next(batches)
        with ExitStack() as stack:
            self._configure_execution(first_batch, stack)
            advance_profiler = None
            if self.config.trainer.profile and self.context.is_main_process:
                profile = profile_steps(self.run.profile_path, self.context.device, self.logger)
                advance_profiler = stack.enter_context(profile)
            for micro_batches in chain([first_batch], batches):
                self._train_step(micro_batches)
                if advance_profiler:
                    advance_profiler()
                if self._should_validate() or self._should_save():
                    self._validate_and_save()
                    if self.criteria.should_stop(self.state):
                        return

    def _configure_execution(self, micro_batches: list[MicroBatch], stack: ExitStack) -> None:
        """Decide on CUDA graphs and compilation from the size of a step, and log the reasons."""
        task, engine, device = self.task, self.engine, self.context.device
        arguments = self.config.trainer, task, device, self.criteria
        graphs = decide_cuda_graphs(*arguments)
        compilation = decide_compilation(*arguments, engine.count_activations(micro_batches))
        self.logger.log_message(f"CUDA graphs: {graphs}. Compilation: {compilation}.")
        if graphs.enabled or compilation.enabled:
            engine.use_static_shapes()
        if graphs.enabled:
            engine.graph_runner = CUDAGraphRunner(device, self.logger.log_message)
        if compilation.enabled:
            targets = [m for model in task.get_packed_models() for m in model.get_compile_targets()]
            stack.enter_context(compile_for_training(targets or [task], not task.has_fixed_length))

    def _iterate_micro_batches(self) -> Iterator[list[MicroBatch]]:
        """Yield this rank's part of each remaining global batch, epoch after epoch."""
        state, loader = self.state, self.loaders.train
        loader.seek(state.epoch, state.batch_index, state.sampler_state)
        while True:
            yield from loader

    def _train_step(self, micro_batches: list[MicroBatch]) -> None:
        state, info = self.state, micro_batches[0].info
        if info.log_message:
            self.logger.log_message(info.log_message)
        interval = self.criteria.get_progress_interval(state)
        lr_multiplier = get_lr_multiplier(self.config.schedule, *interval)
        state.step += 1
        state.epoch, state.batch_index, state.sampler_state = info.next_position
        result = self.engine.train_step(state.step, micro_batches, lr_multiplier)
        self.stop_monitor.synchronize_state()
        state.elapsed_seconds = self.stop_monitor.elapsed_seconds
        self.logger.update_progress(state.step)
        log_intervals = self.config.trainer.log_every, self._save_interval_steps
        should_log = self._should_validate() or state.ends_interval(*log_intervals)
        self._metrics.add_step(
            result, lr_multiplier * self.config.optim.lr, info.source, should_log
        )

    def _should_validate(self) -> bool:
        state = self.state
        is_due = "valid" in self._splits and state.ends_interval(self.config.trainer.eval_every)
        return (is_due or self.criteria.should_stop(state)) and state.validated_step != state.step

    def _should_save(self) -> bool:
        """Return whether steps, time or a signal call for a save. All ranks agree on this."""
        monitor = self.stop_monitor
        is_due = self.state.ends_interval(self._save_interval_steps)
        return (
            is_due
            or monitor.elapsed_seconds >= self._next_save_seconds
            or monitor.signal_number > 0
        )

    def _validate_and_save(self) -> None:
        self._metrics.flush_pending_metrics()
        if self._should_validate():
            with suppress(TrainingInterrupted):  # Validation stays due for the resumed run.
                self._validate()
        if self.state.is_best or self._should_save() or self.criteria.should_stop(self.state):
            self._save()
        self._metrics.restart_clock()
        if self.stop_monitor.signal_number:
            raise TrainingInterrupted(self.stop_monitor.signal_number)

    def _evaluate(self, split: str) -> tuple[dict[str, Outputs], Metrics]:
        """Return each source's outputs and the metrics. A stop signal interrupts this."""
        task, loaders = self.task, self._splits[split]
        broadcast_state(task, self.context, parameters=False)  # Such as BatchNorm's statistics.
        before_batch = self.stop_monitor.raise_if_signaled
        outputs, metrics = evaluate_split(task, loaders, self.context, before_batch)
        source = next(iter(loaders))
        self.examples = task.format_examples(outputs[source], loaders[source].rows) or self.examples
        return outputs, metrics

    def _validate(self) -> None:
        """Update the best step. Without a validation split, that is the last step."""
        state, task = self.state, self.task
        metrics = self._compute_validation_metrics() if "valid" in self._splits else None
        state.validated_step = state.step
        if metrics and state.best_metrics and not task.is_better(metrics, state.best_metrics):
            state.evaluations_since_best += 1
        else:
            state.best_metrics = metrics
            state.best_step = state.step
            state.evaluations_since_best = 0
        if self.context.is_main_process:
            with evaluation_mode(task, self.context):
                if text := self.examples or task.generate(_VALIDATION_SAMPLE):
                    self.logger.log_text(state.step, text)
        if state.evaluations_since_best == self.criteria.patience:
            evaluations = counted(state.evaluations_since_best, "evaluation")
            self.logger.log_message(f"Early stopping after {evaluations} without improvement.")

    def _compute_validation_metrics(self) -> Metrics:
        _, metrics = self._evaluate("valid")
        monitor, step = self.task.monitor, self.state.step
        if monitor not in metrics:
            raise CollectiveError(
                f"The task's monitor is {monitor!r}; set it to one of {', '.join(metrics)}."
            )
        for name in (monitor, "loss"):
            if not math.isfinite(metrics.get(name, 0)):
                raise diverged(f"validation {name}", step)
        self.logger.log_metrics(step, "valid", metrics)
        return metrics

    def _save(self) -> None:
        """Write `last` first. After a kill before `best`, the resumed run writes both again."""
        state, run, engine = self.state, self.run, self.engine
        weights, optimizer_state = self.task.state_dict(), engine.optimizer.get_named_state()
        tensors = chain(self.task.parameters(), optimizer_state.values())
        if not torch.stack([tensor.isfinite().all() for tensor in tensors]).all():
            raise diverged("result of the update", state.step)
        if engine.loss_scaler:
            state.loss_scaler = engine.loss_scaler.get_state()
        self._next_save_seconds = self.stop_monitor.elapsed_seconds + self._save_interval_seconds
        # torchrun would terminate rank 0 in the middle of a write if another rank exited.
        with rendezvous.synchronize_errors():
            if not self.context.is_main_process:
                return
            self.logger.flush()
            metadata = self.metadata | {"progress": asdict(state)}
            checkpoint = Checkpoint(weights, optimizer_state, metadata)
            checkpoint.save(run.get_checkpoint_path("last"))
            if state.is_best:
                Checkpoint(weights, {}, metadata).save(run.get_checkpoint_path("best"))
            keep_count = self.config.trainer.keep_checkpoints
            if keep_count and state.ends_interval(self._save_interval_steps):
                checkpoint.save(run.get_checkpoint_path(f"step_{state.step}"))
                run.prune_checkpoints(keep_count)

    def _test_best_checkpoint(self) -> dict[str, Any]:
        """Load the best weights, evaluate the test splits and write the predictions."""
        task, best_state = self.task, self.state
        if not self.state.is_best:
            best = load_checkpoint_on_all_ranks(self.run.get_checkpoint_path("best"), self.context)
            task.load_state_dict(best.weights)
            best_state = TrainerState(**best.metadata["progress"])
        summary: dict[str, Any] = {
            "steps": self.state.step,
            "best_step": best_state.best_step,
            "train_seconds": self.state.train_seconds,
        }
        if best_state.best_metrics:
            summary["monitor"] = task.monitor
            summary["higher_is_better"] = task.higher_is_better
            summary["valid"] = best_state.best_metrics
        for split in self._splits:
            if split == "valid" and not task.get_prediction_writers(split):
                continue  # Its metrics are known, and it has no predictions to write.
            outputs, metrics = self._evaluate(split)
            if split != "valid":
                summary[split] = metrics
                self.logger.log_metrics(best_state.best_step, split, metrics)
            if self.context.is_main_process:
                self._write_predictions(split, outputs, best_state.best_step)
        if signatures := task.get_metric_signatures():
            summary["signatures"] = signatures
        return summary

    def _write_predictions(self, split: str, outputs: dict[str, Outputs], step: int) -> None:
        for source, loader in self._splits[split].items():
            for name, writer in self.task.get_prediction_files(split, source).items():
                if text := writer(outputs[source], loader.rows):
                    self.run.write_predictions(name, text)
            if figure := self.task.plot_results(outputs[source], loader.rows):
                self.logger.log_figure(step, split, figure)
