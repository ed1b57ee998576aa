import pytest
from factories import defaults
from transformers import optimization

from samestep.optim.lr_scheduler import get_lr_multiplier
from samestep.settings import ScheduleSettings


def get_multipliers(steps, **changes):
    schedule = ScheduleSettings(**defaults("schedule/linear") | changes)
    return [get_lr_multiplier(schedule, done / steps, (done + 1) / steps) for done in range(steps)]


def test_linear_warms_up_holds_and_decays():
    expected = [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]
    assert get_multipliers(10, warmup=0.2, decay=0.4, final=0) == pytest.approx(expected)


def test_cosine_decays_as_in_transformers():
    reference = optimization._get_cosine_schedule_with_warmup_lr_lambda
    shape = {"num_warmup_steps": 5, "num_training_steps": 50, "num_cycles": 0.5, "min_lr_rate": 0.1}
    actual = get_multipliers(50, shape="cosine", warmup=0.1, decay=1, final=0.1)
    assert actual[5:] == pytest.approx([reference(step, **shape) for step in range(5, 50)])


def test_constant_never_decays():
    assert get_multipliers(4, warmup=0, decay=0) == [1] * 4


@pytest.mark.parametrize("steps", [1, 2, 1000])
def test_no_step_is_wasted_on_a_learning_rate_of_zero(steps):
    assert min(get_multipliers(steps)) > 0
