"""Capture functions as CUDA graphs, which launch hundreds of small kernels in one call."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samestep.tensors import map_leaves, move_to_device

_MAX_SIGNATURES = 256
_MAX_MEMORY_FRACTION = 0.4  # Graphs need a memory pool beside what eager steps need.


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    static_inputs: list[Tensor]
    static_outputs: Any


class CUDAGraphRunner:
    """Runs a function eagerly on each new input signature, then captures and replays it.

    If a capture fails, that is logged once, and all later calls run eagerly.
    """

    def __init__(self, device: torch.device, log_message: Callable[[str], None]) -> None:
        self._device, self._log_message = device, log_message
        self._graphs: dict[str, _Graph | None] = {}  # None for a signature that was seen once.
        self._can_capture = True
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()  # Shared, since graphs never overlap in time.

    def run[T](self, function: Callable[..., T], *inputs: Any) -> T:
        """Return `function(*inputs)`, with the tensors of `inputs` moved to the device.

        `function` must launch the same kernels for all inputs with equal shapes and non-tensor
        values, and may have no effect on the host that a later call relies on.
        """
        tensors: list[Tensor] = []

        def describe(tensor: Tensor) -> tuple[Any, ...]:
            tensors.append(tensor)
            return *tensor.shape, tensor.dtype

        signature = f"{function.__name__}{map_leaves(inputs, Tensor, describe)}"
        if self._can_capture and signature in self._graphs and not self._graphs[signature]:
            self._graphs[signature] = self._try_capture(function, inputs)
        if (captured := self._graphs.get(signature)) is None:
            if len(self._graphs) < _MAX_SIGNATURES:
                self._graphs[signature] = None
            return function(*move_to_device(inputs, self._device))
        for static_input, tensor in zip(captured.static_inputs, tensors, strict=True):
            source = tensor.contiguous().pin_memory() if tensor.is_cpu else tensor
            static_input.copy_(source, non_blocking=True)
        captured.graph.replay()
        return map_leaves(captured.static_outputs, Tensor, Tensor.clone)

    def _try_capture(self, function: Callable[..., Any], inputs: tuple[Any, ...]) -> _Graph | None:
        total_memory = torch.cuda.get_device_properties(self._device).total_memory
        try:
            if torch.cuda.max_memory_allocated(self._device) > _MAX_MEMORY_FRACTION * total_memory:
                raise RuntimeError(f"a step uses over {_MAX_MEMORY_FRACTION:.0%} of GPU memory")
            return self._capture(function, inputs)
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            self._log_message(f"CUDA graph capture is off ({reason}); training continues eagerly.")
            self._can_capture = False
            return None

    def _capture(self, function: Callable[..., Any], inputs: tuple[Any, ...]) -> _Graph:
        """Capture without `torch.cuda.graph`, which synchronizes and empties the memory cache."""
        static_inputs: list[Tensor] = []

        def allocate(tensor: Tensor) -> Tensor:
            static_inputs.append(move_to_device(tensor.contiguous(), self._device).clone())
            return static_inputs[-1]

        graph, arguments = torch.cuda.CUDAGraph(), map_leaves(inputs, Tensor, allocate)
        sync_debug_mode = torch.cuda.get_sync_debug_mode()
        with torch.cuda.stream(self._stream), warnings.catch_warnings(action="ignore"):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                # A synchronizing call then raises before it can invalidate the capture.
                torch.cuda.set_sync_debug_mode("error")
                outputs = function(*arguments)
            finally:
                torch.cuda.set_sync_debug_mode(sync_debug_mode)
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)
        return _Graph(graph, static_inputs, outputs)
