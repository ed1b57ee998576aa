"""Scaled dot-product attention for every model. This is the one module that chooses a kernel."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from samestep.models import cpu_kernels
from samestep.models.packing import PackedBatch, RowLayout

_MAX_MATMUL_LENGTH = 1024  # Beyond this, storing the probabilities takes too much memory.
# cuDNN attention is the fastest, but builds a plan for each shape. That pays only when training
# on long fixed-length sequences.
_ANY_SHAPE_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_MIN_CUDNN_LENGTH = 256


class VarlenLayout(NamedTuple):
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int


class AttentionMask(NamedTuple):
    """Which keys each query attends to. With no other field set, attention must be causal."""

    causal: bool
    dense: Tensor | None = None  # Boolean, (batch_size or row_count, queries or 1, keys).
    rows: tuple[RowLayout, RowLayout] | None = None  # Of packed queries and keys, for `dense`.
    varlen: VarlenLayout | None = None

    @classmethod
    def from_batches(cls, queries: PackedBatch, keys: PackedBatch, causal: bool) -> AttentionMask:
        """Return the mask under which each sequence of `queries` sees the same one of `keys`."""
        if queries.rows and keys.rows:
            return cls(
                causal, queries.rows.build_mask(keys.rows, causal), (queries.rows, keys.rows)
            )
        if queries.cu_seqlens is None or keys.cu_seqlens is None:
            return cls(causal)
        cu_seqlens = queries.cu_seqlens, keys.cu_seqlens
        return cls(causal, varlen=VarlenLayout(*cu_seqlens, queries.max_seqlen, keys.max_seqlen))


def has_varlen_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether FlashAttention runs on this device in this precision."""
    is_half_cuda = device.type == "cuda" and dtype != torch.float32
    return is_half_cuda and torch.cuda.get_device_capability(device) >= (8, 0)


def is_varlen_head_dim(head_dim: int) -> bool:
    return head_dim % 8 == 0 and head_dim <= 256


def compute_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: AttentionMask,
    scale: float | None = None,
    sliding_window: int | None = None,
) -> Tensor:
    """Return the attention output, in the shape of `q`.

    Args:
        q, k, v: Tensors of shape (batch_size, seq_len, num_heads, head_dim). If `k` is longer
            than `q` under a causal mask, the queries are its last positions.
        mask: The keys that each query attends to.
        scale: The factor of the scores; by default `head_dim ** -0.5`.
        sliding_window: If set, a query attends only to keys that are less than this far away.
    """
    if mask.varlen:
        return _varlen_attention(q, k, v, mask.varlen, mask.causal, scale, sliding_window)
    if mask.rows:
        query_rows, key_rows = mask.rows
        q, k, v = query_rows.to_rows(q), key_rows.to_rows(k), key_rows.to_rows(v)
    dense, query_count, key_count = mask.dense, q.shape[1], k.shape[1]
    if dense is None and (1 < query_count < key_count or (sliding_window or key_count) < key_count):
        dense = q.new_ones(1, query_count, key_count, dtype=torch.bool).tril(
            key_count - query_count
        )
    if dense is not None and sliding_window:
        dense = dense.triu(1 - sliding_window).tril(sliding_window - 1)
    heads_first = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    output = _dense_attention(*heads_first, dense, scale).transpose(1, 2)
    return mask.rows[0].from_rows(output) if mask.rows else output


def _varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: VarlenLayout,
    causal: bool,
    scale: float | None,
    sliding_window: int | None,
) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn  # A lazy name would split a compiled graph.

    q, k, v = (x.squeeze(0).to(v.dtype) for x in (q, k, v))
    reach = sliding_window - 1 if sliding_window else -1
    window_size = (reach, 0 if causal else reach)
    with sdpa_kernel(_ANY_SHAPE_BACKENDS):
        output = varlen_attn(q, k, v, *layout, scale=scale, window_size=window_size)
    assert isinstance(output, Tensor)
    return output[None]


def _dense_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None
) -> Tensor:
    """Attend on (batch_size, num_heads, seq_len, head_dim): causally, unless `mask` is given."""
    is_causal = mask is None and q.shape[2] > 1
    if _should_use_matmul_attention(v) and (is_causal or (mask is not None and v.itemsize == 2)):
        scale = scale or q.shape[3] ** -0.5
        queries, keys, values = (
            x.to(v.dtype, memory_format=torch.contiguous_format).flatten(0, 1) for x in (q, k, v)
        )
        if mask is None:
            output = cpu_kernels.BlockCausalAttention.apply(queries, keys, values, scale)
            return output.view(q.shape)
        bias = torch.where(mask, 0.0, -torch.inf).to(v.dtype).expand(len(q), -1, -1)
        scores = torch.baddbmm(bias.repeat_interleave(q.shape[1], 0), queries, keys.mT, alpha=scale)
        return (scores.softmax(-1) @ values).view(q.shape)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        attn_mask = None if mask is None else mask[:, None]
        return F.scaled_dot_product_attention(q, k, v, attn_mask, is_causal=is_causal, scale=scale)

    if q.is_cuda and not (is_causal and q.requires_grad and q.shape[2] >= _MIN_CUDNN_LENGTH):
        with sdpa_kernel(_ANY_SHAPE_BACKENDS):
            return attend(q, k, v)
    if cpu_kernels.is_eager_cpu(q) and v.itemsize == 2 and k.shape[2] <= _MAX_MATMUL_LENGTH:
        # On short sequences, the half-precision CPU kernel takes ten times as long as float32.
        with torch.autocast("cpu", enabled=False):
            return attend(q.float(), k.float(), v.float())
    return attend(q, k, v)


def _should_use_matmul_attention(v: Tensor) -> bool:
    """Return whether plain matrix multiplications beat the fused kernel for these values."""
    min_length = cpu_kernels.ATTENTION_BLOCK_SIZE // (2 if v.itemsize == 2 else 1)
    return cpu_kernels.is_eager_cpu(v) and min_length < v.shape[2] <= _MAX_MATMUL_LENGTH
