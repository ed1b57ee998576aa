"""Data parallelism and compilation, both applied from outside the model."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import nn

from samestep.distributed.context import DistributedContext

_ALIGNMENT = 16  # In elements. Fused optimizer kernels are vectorized only on aligned tensors.
_MAX_COMPILED_VARIANTS = 32


class GradientBuffer:
    """The gradients of a model as views of one tensor per dtype, at fixed addresses.

    CUDA graphs can therefore accumulate into them, and one all-reduce sums them over the ranks,
    together with the `totals` of the step.
    """

    def __init__(self, model: nn.Module, total_count: int, context: DistributedContext) -> None:
        self._context = context
        modules = (m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
        self._sparse = [m.weight for m in modules if m.sparse and m.weight.requires_grad]
        sizes: dict[torch.dtype, int] = defaultdict(int, {torch.float32: _ALIGNMENT})
        offsets = {}
        for parameter in model.parameters():
            if parameter.requires_grad and not any(parameter is weight for weight in self._sparse):
                offsets[parameter] = sizes[parameter.dtype]
                sizes[parameter.dtype] += -(-parameter.numel() // _ALIGNMENT) * _ALIGNMENT
        self._buffers = {
            dtype: torch.zeros(size, dtype=dtype, device=context.device)
            for dtype, size in sizes.items()
        }
        self._views = {
            parameter: self._buffers[parameter.dtype][offset:][: parameter.numel()].view_as(
                parameter
            )
            for parameter, offset in offsets.items()
        }
        self.totals = self._buffers[torch.float32][:total_count]

    def attach(self) -> None:
        """Zero the buffers, and make backward passes accumulate into them."""
        for buffer in self._buffers.values():
            buffer.zero_()
        for parameter, view in self._views.items():
            parameter.grad = view
        for weight in self._sparse:
            weight.grad = None

    def all_reduce(self) -> None:
        """Sum the gradients and `totals` over all ranks. Every rank must call this."""
        if self._context.world_size == 1:
            return
        for buffer in self._buffers.values():
            self._context.all_reduce_sum(buffer)
        for weight in self._sparse:
            grad = torch.zeros_like(weight).to_sparse(1) if weight.grad is None else weight.grad
            weight.grad = self._context.all_reduce_sum(grad)


@torch.no_grad()
def broadcast_state(model: nn.Module, context: DistributedContext, parameters: bool) -> None:
    """Give every rank the persistent buffers of rank 0, and optionally its parameters."""
    if context.world_size > 1:
        persistent_names = model.state_dict().keys()
        buffers = (buffer for name, buffer in model.named_buffers() if name in persistent_names)
        for tensor in chain(model.parameters() if parameters else (), buffers):
            context.broadcast(tensor.detach())


@contextmanager
def compile_for_training(modules: Iterable[nn.Module], dynamic: bool) -> Iterator[None]:
    """Compile each module's `forward` for training mode, inside the block.

    Modules of one class share a graph, so compilation time does not grow with the depth.
    Evaluation and generation stay eager, because their shapes and modes would all recompile.

    Args:
        modules: The repeated blocks and the loss.
        dynamic: Compile one graph for all sizes, instead of a faster one for each.
    """
    from torch.fx.experimental import _config as shape_config

    def wrap(module: nn.Module) -> Any:
        eager = module.forward
        compiled = torch.compile(eager, dynamic=dynamic)
        return lambda *args, **kwargs: (compiled if module.training else eager)(*args, **kwargs)

    modules = list(modules)
    for module in modules:
        module.forward = wrap(module)
    try:
        # Duck shaping would assume that sizes which are equal in the first batch always are.
        with (
            shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
            torch._dynamo.config.patch(recompile_limit=_MAX_COMPILED_VARIANTS),
        ):
            yield
    finally:
        for module in modules:
            del module.forward
