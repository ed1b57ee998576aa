"""The key-value caches of incremental decoding."""

from dataclasses import dataclass

import torch
from torch import Tensor


def select_batch_indices_(x: Tensor, indices: Tensor) -> Tensor:
    """Return `x[indices]` in the memory of `x`, copying only the rows that move."""
    moved = (indices != torch.arange(len(indices), device=indices.device)).nonzero()[:, 0]
    x[moved] = x[indices[moved]]
    return x[: len(indices)]


@dataclass
class LayerCache:
    """One block's keys and values. The buffer grows if `capacity` positions are not enough."""

    capacity: int
    length: int = 0
    encoder_key_values: tuple[Tensor, Tensor] | None = None  # For cross-attention.

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Append tensors of (batch_size, seq_len, num_heads, head_dim), and return all so far."""
        start, self.length = self.length, self.length + k.shape[1]
        if start == 0 or self.length > self.capacity:
            batch_size, _, num_heads, head_dim = v.shape
            self.capacity = max(self.capacity, 2 * start, self.length)
            buffer = v.new_empty(batch_size, 2, num_heads, self.capacity, head_dim).transpose(2, 3)
            if start:
                buffer[:, :, :start] = self._buffer[:, :, :start]
            self._buffer: Tensor = buffer
        keys, values = self._buffer[:, :, : self.length].unbind(1)
        keys[:, start:], values[:, start:] = k, v
        return keys, values

    def select_batch_indices(self, indices: Tensor) -> None:
        """Keep only these rows of the batch, in this order."""
        select_batch_indices_(self._buffer[:, :, : self.length], indices)
        self._buffer = self._buffer[: len(indices)]
        if self.encoder_key_values:
            k, v = (select_batch_indices_(x, indices) for x in self.encoder_key_values)
            self.encoder_key_values = k, v
