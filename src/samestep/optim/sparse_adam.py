"""Adam without momentum, for an embedding of which each step uses few rows.

Without momentum, a row that has no gradient does not move, and its second moment only decays.
That decay is applied when the row is next used, so a step costs time only for its own rows.
"""

from torch import Tensor


def sparse_adam_update(
    weight: Tensor,
    grad: Tensor,
    state: dict[str, Tensor],
    lr: float | Tensor,
    beta2: float,
    eps: float,
) -> None:
    """Update `weight` and `state` in place, from a coalesced sparse `grad`.

    `state["last_step"]`, of shape (row_count, 1), is the step up to which each row of
    `state["exp_avg_sq"]` has decayed.
    """
    rows, values = grad.indices()[0], grad.values()
    step = state["step"].add_(1)
    decay = beta2 ** (step - state["last_step"].index_select(0, rows))
    exp_avg_sq = state["exp_avg_sq"].index_select(0, rows).mul_(decay)
    exp_avg_sq.addcmul_(values, values, value=1 - beta2)
    state["exp_avg_sq"].index_copy_(0, rows, exp_avg_sq)
    state["last_step"].index_fill_(0, rows, step)
    denominator = exp_avg_sq.div_(1 - beta2**step).sqrt_().add_(eps)
    updated = weight.index_select(0, rows).addcdiv_(values, denominator, value=-float(lr))
    weight.index_copy_(0, rows, updated)
