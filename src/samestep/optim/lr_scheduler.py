"""The learning rate schedule: warmup, a constant phase, and decay."""

import math

from samestep.settings import ScheduleSettings


def get_lr_multiplier(schedule: ScheduleSettings, start: float, end: float) -> float:
    """Return the fraction of the peak learning rate for one step.

    The step takes the run's progress from `start` to `end`, both between 0 and 1. Warmup reads
    `end` and decay reads `start`, so that no step has a learning rate of zero.
    """
    if end < schedule.warmup:
        return end / schedule.warmup
    decay_start = max(schedule.warmup, 1 - schedule.decay)
    if start <= decay_start or schedule.decay == 0:
        return 1.0
    remaining = max(0.0, (1 - start) / (1 - decay_start))
    if schedule.shape == "cosine":
        remaining = (1 - math.cos(math.pi * remaining)) / 2
    return schedule.final + (1 - schedule.final) * remaining
