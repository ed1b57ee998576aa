"""From rows to a batch, for a data set that has no `collate_fn`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep.errors import UserError

IGNORED = -100  # a label that transformers and torch's losses leave out
_TYPES = {"i": np.int64, "u": np.int64, "f": np.float32, "b": np.bool_}


def padded(rows: Sequence[Any]) -> Any:
    """Stacks each field. In a dictionary, a sequence NAME is padded and also gives NAME_mask."""
    first = rows[0]
    if isinstance(first, Mapping):
        batch = {}
        for name in first:
            batch[name], mask = _field([row[name] for row in rows], IGNORED * (name == "labels"))
            if mask is not None and f"{name}_mask" not in first and not str(name).endswith("mask"):
                batch[f"{name}_mask"] = mask
        return batch
    if isinstance(first, tuple):
        return [padded(field) for field in zip(*rows, strict=True)]
    values, mask = _field(rows, 0)
    if mask is not None and not mask.all():
        raise UserError(
            "The rows differ in length, and only a dictionary has room for a mask; "
            "return dictionaries, or give the data set a collate_fn."
        )
    return values


def _field(values: Sequence[Any], padding: int) -> tuple[Any, Tensor | None]:
    """A tensor of numbers, with a mask if they are sequences. Anything else stays a list."""
    try:
        arrays = [np.asarray(value) for value in values]
        if not arrays[0].ndim:
            joined, lengths = np.stack(arrays), None
        else:  # an empty list would make them floats
            filled = [array for array in arrays if len(array)] or [arrays[0].astype(np.int64)]
            joined, lengths = np.concatenate(filled), np.array(list(map(len, arrays)))
        dtype = _TYPES[joined.dtype.kind]
    except ValueError, TypeError, KeyError:
        return list(values), None
    if lengths is None:
        return torch.from_numpy(joined.astype(dtype)), None
    mask = np.arange(lengths.max(initial=1)) < lengths[:, None]
    stacked = np.full((*mask.shape, *joined.shape[1:]), padding, dtype)
    stacked[mask] = joined
    return torch.from_numpy(stacked), torch.from_numpy(mask)
