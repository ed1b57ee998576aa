"""Gradient normalization, clipping and loss scaling, all without waiting for the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

# Losses are sums over targets, so this is like 2 ** 16 for a mean over 4,096 of them.
_INITIAL_LOSS_SCALE = 2.0**4
_MIN_LOSS_SCALE = 2.0**-16
_LOSS_SCALE_GROWTH_INTERVAL = 1000  # Steps.


@torch.no_grad()
def scale_and_clip_grads_(
    parameters: Sequence[Tensor], scale: Tensor, max_norm: float | None
) -> Tensor:
    """Multiply the gradients by `scale` and clip them. Return their norm before clipping.

    A parameter that took no part in the loss gets a zero gradient, as it does in an all-reduce.
    """
    grads = []
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        elif parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()
        grads.append(parameter.grad.values() if parameter.grad.is_sparse else parameter.grad)
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads))) * scale
    if max_norm:
        scale = scale * (max_norm / (norm + 1e-6)).clamp(max=1)
    torch._foreach_mul_(grads, scale)
    return norm


class LossScaler:
    """Dynamic loss scaling for float16: halve the scale on overflow, and double it when stable."""

    def __init__(self, device: torch.device, state: Sequence[float] | None = None) -> None:
        """`state` is an earlier result of `get_state`."""
        self._state = torch.tensor(state or [_INITIAL_LOSS_SCALE, 0], device=device)
        self.scale, self._stable_steps = self._state

    def get_state(self) -> list[float]:
        return self._state.tolist()

    def update(self, overflowed: Tensor) -> Tensor:
        """Adjust the scale after a step. Return whether lowering it can no longer help."""
        self._stable_steps.add_(1).masked_fill_(overflowed, 0)
        should_grow = self._stable_steps >= _LOSS_SCALE_GROWTH_INTERVAL
        self._stable_steps.masked_fill_(should_grow, 0)
        self.scale.mul_(1 + should_grow - 0.5 * overflowed)
        return self.scale < _MIN_LOSS_SCALE
