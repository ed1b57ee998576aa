"""Keyed dropout: a token's mask depends only on (seed, step, example, position, dropout site).

Each site holds a fixed table of zeros and ones. A token's key is an offset into that table, and
its mask is the window that starts there. A mask is therefore one gather that reads no generator
state, and is the same on any rank, in any micro-batch, on any device and in compiled code.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor, nn

KEY_COUNT = 1 << 16
_TABLE_SIZE = KEY_COUNT + (1 << 15)  # The second term is the widest supported activation.

_example_keys: ContextVar[list[np.ndarray] | None] = ContextVar("example_keys", default=None)


def _hash(values: np.ndarray) -> np.ndarray:
    """Apply the SplitMix64 output function to a uint64 array."""
    values = values * np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


@contextmanager
def dropout_scope(seed: int, step: int, example_indices: range) -> Iterator[None]:
    """Key the dropout inside the block by a micro-batch's indices in the step's global batch."""
    keys = np.arange(example_indices.start, example_indices.stop, dtype=np.uint64)
    keys += np.uint64((seed + (step << 32)) % 2**64)
    token = _example_keys.set([keys])
    try:
        yield
    finally:
        _example_keys.reset(token)


def draw_sequence_keys(sequence_count: int) -> np.ndarray:
    """Return new uint64 keys for the sequences of the current micro-batch.

    Each call gives other keys, so two passes over one input get different masks. An example may
    have several consecutive sequences. Outside `dropout_scope`, or if the sequences do not divide
    among the examples, the keys come from torch's generator.
    """
    scope = _example_keys.get()
    if scope is None or sequence_count % len(scope[0]):
        return torch.randint(1 << 62, (sequence_count,)).numpy().astype(np.uint64)
    scope[0] = example_keys = _hash(scope[0])
    columns = np.arange(1, 1 + sequence_count // len(example_keys), dtype=np.uint64)
    return _hash(example_keys[:, None] + columns).ravel()


def compute_token_keys(sequence_keys: np.ndarray, position_ids: np.ndarray) -> np.ndarray:
    """Return int64 keys below `KEY_COUNT`. The two arguments are broadcast together."""
    hashes = _hash(sequence_keys + position_ids.astype(np.uint64))
    return (hashes % np.uint64(KEY_COUNT)).astype(np.int64)


class KeyedDropout(nn.Module):
    """Dropout with probability `p`. Modules with different `site` values have independent masks."""

    def __init__(self, p: float, site: int) -> None:
        super().__init__()
        self.p = p
        self.scale = 1 / (1 - p)
        if p:
            keep = np.random.default_rng(site).permutation(_TABLE_SIZE) >= p * _TABLE_SIZE
            self.table = nn.Buffer(torch.from_numpy(keep).float(), persistent=False)

    @property
    def is_active(self) -> bool:
        return self.training and self.p > 0

    def get_mask(self, token_keys: Tensor, width: int, dtype: torch.dtype) -> Tensor:
        """Return one for each kept value and zero for the rest, as (*token_keys.shape, width)."""
        if torch.compiler.is_compiling():
            offsets = token_keys[..., None] + torch.arange(width, device=token_keys.device)
            return self.table[offsets].to(dtype)
        windows = self.table.to(dtype).unfold(0, width, 1)
        return windows.index_select(0, token_keys.flatten()).view(*token_keys.shape, width)

    def forward(
        self, x: Tensor, token_keys: Tensor | None, residual: Tensor | None = None
    ) -> Tensor:
        """Return `dropout(x)`, added to `residual` if there is one.

        Args:
            x: Activations of shape (..., width).
            token_keys: Keys of shape (...). None disables dropout.
            residual: A tensor that broadcasts with `x`.
        """
        if token_keys is None or not self.is_active:
            return x if residual is None else residual + x
        mask = self.get_mask(token_keys, x.shape[-1], x.dtype)
        if residual is None:
            return x * mask.mul_(self.scale)
        return torch.addcmul(residual, x, mask, value=self.scale)

    def extra_repr(self) -> str:
        return f"p={self.p}"
