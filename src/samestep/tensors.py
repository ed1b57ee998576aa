"""Apply an operation to every tensor of a nested batch."""

from collections import UserDict
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import is_dataclass, replace
from typing import Any

import torch
from torch import Tensor


def map_leaves(batch: Any, leaf_type: type, function: Callable[[Any], Any]) -> Any:
    """Return a copy of `batch` in which `function` has replaced each instance of `leaf_type`."""
    if isinstance(batch, leaf_type):
        return function(batch)
    if batch is None or isinstance(batch, int | str):
        return batch
    if isinstance(batch, list | tuple):
        parts = (map_leaves(part, leaf_type, function) for part in batch)
        return getattr(batch, "_make", type(batch))(parts)
    if isinstance(batch, UserDict):  # Such as transformers' `BatchEncoding`, which has methods.
        (clone := copy(batch)).update(map_leaves(batch.data, leaf_type, function))
        return clone
    if isinstance(batch, Mapping):
        return {name: map_leaves(part, leaf_type, function) for name, part in batch.items()}
    if is_dataclass(batch) and not isinstance(batch, type):
        return replace(batch, **map_leaves(vars(batch), leaf_type, function))
    return batch


def move_to_device[T](batch: T, device: torch.device) -> T:
    """Copy the tensors of `batch` to `device`, without waiting for that device."""

    def move(tensor: Tensor) -> Tensor:
        if device.type == "cuda" and tensor.is_cpu and tensor.layout == torch.strided:
            tensor = tensor.contiguous().pin_memory()  # A copy from pageable memory may block.
        return tensor.to(device, non_blocking=True)

    return map_leaves(batch, Tensor, move)


def find_leaves[T](batch: Any, leaf_type: type[T]) -> list[T]:
    """Return the instances of `leaf_type` in the lists, tuples and dictionaries of `batch`."""
    if isinstance(batch, leaf_type):
        return [batch]
    parts = batch.values() if isinstance(batch, dict) else batch
    if not isinstance(batch, dict | list | tuple):
        return []
    return [leaf for part in parts for leaf in find_leaves(part, leaf_type)]
