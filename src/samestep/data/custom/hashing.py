"""Know a row again, whatever it is made of."""

import hashlib
import io
import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

_NUMBERING = ("id", "idx", "index", "uid")


class _ByValue(pickle.Pickler):
    """What it writes is only ever hashed."""

    fast = True  # or else equal parts differ by whether they are one object

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):  # its own pickle holds its address
            plain = value.float() if value.is_floating_point() else value
            value = plain.to_dense().numpy(force=True)
        if isinstance(value, np.ndarray | np.generic):
            content = value.tolist() if value.dtype == object else value.tobytes()
            return tuple, ([value.shape, content],)
        return NotImplemented


def value_hash(value: object) -> int:
    """64 bits, the same in every process."""
    _ByValue(file := io.BytesIO(), protocol=4).dump(value)
    return int.from_bytes(hashlib.blake2b(file.getbuffer(), digest_size=8).digest())


def row_hash(row: object) -> int:
    """Of a row without any field that only numbers it."""
    if isinstance(row, Mapping):
        row = {name: row[name] for name in row if name not in _NUMBERING} or dict(row)
    return value_hash(row)
