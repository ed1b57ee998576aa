"""`MuonAdamW`: Muon or AdamW for the hidden matrices, and AdamW for the other parameters."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adamw import adamw

from samestep.distributed.context import DistributedContext
from samestep.errors import UserError
from samestep.optim.muon import orthogonalize_sharded, transpose_if_tall
from samestep.optim.sparse_adam import sparse_adam_update

type ParamGroup = dict[str, Any]

_DEFAULTS = {
    "algorithm": "adamw",  # Or "muon" or "sparse_adam".
    "transposed": False,
    "lr": 1e-3,
    "weight_decay": 0.0,
    "betas": (0.9, 0.999),
    "momentum": 0.9,
    "eps": 1e-8,
}


class _MatrixStack(NamedTuple):
    """Equally shaped matrices of one group, which Muon updates in one batched operation."""

    group: ParamGroup
    weights: list[Tensor]
    momentum_buffers: Tensor  # Each weight's `momentum_buffer` is a view of this.


class MuonAdamW(Optimizer):
    """Updates each parameter group by its `algorithm`. Every parameter must have a gradient.

    A step never waits for the device: a learning rate may be a tensor, and while the `found_inf`
    tensor is one, the step changes neither the parameters nor the state. With several ranks, all
    must call `step`, since each orthogonalizes only its share of Muon's matrices.
    """

    def __init__(
        self, params: Iterable[ParamGroup], context: DistributedContext | None = None
    ) -> None:
        self.context = context or DistributedContext()
        self._stacks: list[_MatrixStack] = []
        super().__init__(params, dict(_DEFAULTS))
        self.found_inf = torch.zeros((), device=self.param_groups[0]["params"][0].device)

    @property
    def uses_collectives(self) -> bool:
        return bool(self._stacks) and self.context.world_size > 1

    # The base class wraps the next two methods in a way that imports the compiler, which takes
    # seconds, so they avoid that wrapper.
    def add_param_group(self, param_group: ParamGroup) -> None:
        inspect.unwrap(Optimizer.add_param_group)(self, param_group)
        param_group.setdefault("initial_lr", param_group["lr"])
        for parameter in param_group["params"]:
            self.state[parameter] = _create_state(parameter, param_group["algorithm"])
        self._stack_momentum_buffers()

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in self.state:
            if set_to_none:
                parameter.grad = None
            elif parameter.grad is not None:
                parameter.grad.zero_()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for parameter, state in self.state.items():  # The base class leaves `step` where it was.
            state.update({key: value.to(parameter.device) for key, value in state.items()})
        self._stack_momentum_buffers()

    def get_named_state(self) -> dict[str, Tensor]:
        """Return the state tensors under keys such as `model.head.weight/exp_avg`."""
        return {
            f"{name}/{key}": value
            for group in self.param_groups
            for name, parameter in zip(group["param_names"], group["params"], strict=True)
            for key, value in self.state[parameter].items()
        }

    def load_named_state(self, named_state: Mapping[str, Tensor]) -> None:
        """Restore the result of `get_named_state`. Any difference in keys or shapes is an error."""
        current = self.get_named_state()
        mismatches = [f"{key} is missing" for key in current if key not in named_state]
        for key, value in named_state.items():
            if key not in current:
                mismatches.append(f"{key} is unexpected")
            elif value.shape != current[key].shape:
                mismatches.append(f"{key} has shape {list(value.shape)}")
        if mismatches:
            raise UserError(
                f"The checkpoint's optimizer state does not match the model ({mismatches[0]}); "
                "resume from a complete last.safetensors, or start a new run with init_from."
            )
        for key, value in named_state.items():
            current[key].copy_(value)

    def _stack_momentum_buffers(self) -> None:
        self._stacks = []
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"] if group["algorithm"] == "muon" else ():
                by_shape[transpose_if_tall(weight).shape].append(weight)
            for weights in by_shape.values():
                states = [self.state[weight] for weight in weights]
                buffers = torch.stack([transpose_if_tall(s["momentum_buffer"]) for s in states])
                for weight, state, buffer in zip(weights, states, buffers, strict=True):
                    state["momentum_buffer"] = buffer if buffer.shape == weight.shape else buffer.T
                self._stacks.append(_MatrixStack(group, weights, buffers))

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        loss = closure() if closure else None
        with torch.no_grad():
            if self._stacks:
                self._step_muon()
            for group in self.param_groups:
                if group["algorithm"] == "adamw":
                    exp_avgs = [self.state[weight]["exp_avg"] for weight in group["params"]]
                    self._step_adamw(group, group["params"], exp_avgs, group["betas"][0])
                elif group["algorithm"] == "sparse_adam":
                    for weight in group["params"]:
                        self._step_sparse_adam(group, weight)
        return loss

    def _step_muon(self) -> None:
        skip, keep = self.found_inf > 0, 1 - self.found_inf
        # The epsilons of the Newton-Schulz iteration underflow in float16.
        dtype = torch.bfloat16 if self.context.dtype == torch.bfloat16 else torch.float32
        directions = []
        for group, weights, buffers in self._stacks:
            grads = torch.stack([transpose_if_tall(_get_grad(weight)) for weight in weights])
            buffers.lerp_(grads.masked_fill_(skip, 0), keep * (1 - group["momentum"]))
            directions.append(grads.lerp_(buffers, group["momentum"]).to(dtype))  # Nesterov.
        updates = orthogonalize_sharded(directions, self.context)
        for (group, weights, _), stacked_updates in zip(self._stacks, updates, strict=True):
            lr = keep * group["lr"]
            torch._foreach_mul_(weights, 1 - lr * group["weight_decay"])
            for weight, update in zip(weights, stacked_updates.float().mul_(lr), strict=True):
                fan_out, fan_in = weight.shape[::-1] if group["transposed"] else weight.shape
                transpose_if_tall(weight).sub_(update, alpha=max(1, fan_out / fan_in) ** 0.5)

    def _step_adamw(
        self, group: ParamGroup, weights: list[Tensor], exp_avgs: list[Tensor], beta1: float
    ) -> None:
        adamw(
            params=weights,
            grads=[_get_grad(weight) for weight in weights],
            exp_avgs=exp_avgs,
            exp_avg_sqs=[self.state[weight]["exp_avg_sq"] for weight in weights],
            max_exp_avg_sqs=[],
            state_steps=[self.state[weight]["step"] for weight in weights],
            fused=True,
            found_inf=self.found_inf,
            amsgrad=False,
            beta1=beta1,
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )

    def _step_sparse_adam(self, group: ParamGroup, weight: Tensor) -> None:
        grad, state, beta2 = _get_grad(weight), self.state[weight], group["betas"][1]
        if not grad.is_sparse:  # With beta1 = 0, the first moment is the gradient itself.
            state["exp_avg_sq"].mul_(beta2 ** (state["step"] - state["last_step"]))
            self._step_adamw(group, [weight], [grad], beta1=0.0)
            state["last_step"].copy_(state["step"])
        elif not self.found_inf:  # Sparse gradients are used only on a CPU, where reading is free.
            sparse_adam_update(weight, grad.coalesce(), state, group["lr"], beta2, group["eps"])


def _create_state(parameter: Tensor, algorithm: str) -> dict[str, Tensor]:
    if algorithm == "muon":
        return {"momentum_buffer": torch.zeros_like(parameter)}
    state = {
        "step": torch.zeros((), device=parameter.device),
        "exp_avg_sq": torch.zeros_like(parameter),
    }
    if algorithm == "sparse_adam":
        return state | {"last_step": torch.zeros(len(parameter), 1, device=parameter.device)}
    return state | {"exp_avg": torch.zeros_like(parameter)}


def _get_grad(parameter: Tensor) -> Tensor:
    assert parameter.grad is not None
    return parameter.grad
