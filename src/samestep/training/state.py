"""The position of a run, and the criteria that end it."""

from dataclasses import dataclass, field
from typing import Any

from samestep.data.loader import Loader
from samestep.settings import TrainerSettings
from samestep.tasks.base import Metrics


@dataclass
class TrainerState:
    """Saved with every checkpoint. Random draws need no state, since the step seeds them."""

    step: int = 0
    epoch: int = 0
    batch_index: int = 0  # The number of batches already consumed in `epoch`.
    sampler_state: Any = None  # What else the data needs to resume without a replay.
    tokens_seen: int | None = 0  # None if the run began before tokens were counted.
    # The summed loss and target count of each source of a mixture, since the last logged step.
    pending_source_losses: dict[str, list[float]] = field(default_factory=dict)
    elapsed_seconds: float = 0.0  # Over all invocations, with validation.
    train_seconds: float = 0.0
    validated_step: int | None = None
    best_step: int = 0
    best_metrics: Metrics | None = None
    evaluations_since_best: int = 0
    loss_scaler: list[float] | None = None  # Only in float16.

    @property
    def is_best(self) -> bool:
        """Whether the current step has been validated, and is the best so far."""
        return self.step == self.validated_step == self.best_step

    def ends_interval(self, *intervals: int) -> bool:
        """Return whether the step is a positive multiple of any nonzero interval."""
        return self.step > 0 and any(size and self.step % size == 0 for size in intervals)


@dataclass(frozen=True)
class StoppingCriteria:
    max_steps: int | None
    max_seconds: float | None
    patience: int | None
    max_epochs: float | None = None  # Only for a stream, whose steps cannot be counted in advance.

    @classmethod
    def from_config(cls, config: TrainerSettings, loader: Loader) -> StoppingCriteria:
        step_limits = [] if config.max_steps is None else [config.max_steps]
        max_epochs = config.max_epochs
        if max_epochs and (step_count := loader.steps_in(max_epochs)):
            step_limits, max_epochs = [*step_limits, step_count], None
        max_seconds = config.max_minutes and config.max_minutes * 60
        return cls(min(step_limits, default=None), max_seconds, config.patience, max_epochs)

    def should_stop(self, state: TrainerState) -> bool:
        values_and_limits = [
            (state.step, self.max_steps),
            (state.elapsed_seconds, self.max_seconds),
            (state.evaluations_since_best, self.patience),
            (state.epoch, self.max_epochs),
        ]
        return any(limit is not None and value >= limit for value, limit in values_and_limits)

    def get_progress_interval(self, state: TrainerState) -> tuple[float, float]:
        """Return the fraction of the run that is done before and after the next step.

        Time decides this only if there is no step limit. Otherwise a time limit may end the run
        early, but does not change its steps.
        """
        if self.max_steps:
            return state.step / self.max_steps, (state.step + 1) / self.max_steps
        assert self.max_seconds
        fraction = max(state.elapsed_seconds / self.max_seconds, 1e-6)
        return fraction, fraction * (state.step + 1) / max(1, state.step)
