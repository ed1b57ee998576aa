"""Fast paths for eager execution on a CPU, where every pass over memory shows in a small step.

All calls of private torch kernels are in this file. `ops.py` and `attention.py` choose between
these and the plain forms.
"""

import math
from typing import Any

import torch
from torch import Tensor

ATTENTION_BLOCK_SIZE = 64  # Queries per block of `BlockCausalAttention`.
TOPK_GROUP_SIZE = 32  # Adjacent logits that `topk_log_probs` excludes together.


def is_eager_cpu(x: Tensor) -> bool:
    return x.is_cpu and not torch.compiler.is_compiling()


def rms_norm(x: Tensor) -> Tensor:
    """Compute RMSNorm by weight normalization, which has the fused kernels that RMSNorm lacks."""
    width = x.shape[-1]
    rows = x.reshape(-1, width)
    normalized = torch._weight_norm(rows, rows.new_full((len(rows), 1), width**0.5), 0)
    if not x.requires_grad:
        return normalized.view(x.shape)
    # A compiled block would recompile for an input that is a view.
    return torch.ops.aten._unsafe_view.default(normalized, x.shape)


def exp_(x: Tensor) -> Tensor:
    """Compute `exp` in place in base two, which is twice as fast, and avoid slow subnormals."""
    return x.mul_(math.log2(math.e)).clamp_(min=-64).exp2_()


def topk_log_probs(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Find the top k within the k groups of logits that have the largest maxima."""
    vocab_size, group_size = logits.shape[-1], TOPK_GROUP_SIZE
    grouped_size = vocab_size - vocab_size % group_size
    groups = logits[..., :grouped_size].unflatten(-1, (-1, group_size)).amax(-1).topk(k).indices
    group_members = (groups[..., None] * group_size + torch.arange(group_size)).flatten(-2)
    remainder = torch.arange(grouped_size, vocab_size).expand(*groups.shape[:-1], -1)
    candidates = torch.cat([group_members, remainder], -1)
    values, indices = logits.gather(-1, candidates).topk(k)
    normalizer = exp_(logits.sub_(values[..., :1])).sum(-1, keepdim=True)
    return values - values[..., :1] - normalizer.log(), candidates.gather(-1, indices)


class ReluSquared(torch.autograd.Function):
    """Squared ReLU that overwrites its input and its output's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x.relu_())
        return x * x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return torch.addcmul(grad.new_zeros(()), grad, ctx.saved_tensors[0], value=2, out=grad)


class BlockCausalAttention(torch.autograd.Function):
    """Causal attention on (batch_size, seq_len, head_dim) that skips fully masked blocks."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        seq_len, size = q.shape[1], ATTENTION_BLOCK_SIZE
        ctx.scale = scale
        ctx.spans = [(start, min(start + size, seq_len)) for start in range(0, seq_len, size)]
        bias = q.new_full((seq_len, seq_len), -torch.inf).triu_(1)
        weights = [
            torch.baddbmm(bias[i:j, :j], q[:, i:j], k[:, :j].mT, alpha=scale).softmax(-1)
            for i, j in ctx.spans
        ]
        ctx.save_for_backward(q, k, v, *weights)
        return torch.cat([block @ v[:, : block.shape[2]] for block in weights], dim=1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        q, k, v, *weights = ctx.saved_tensors
        grad = grad.contiguous()
        dq, dk, dv = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
        for (i, j), block in zip(ctx.spans, weights, strict=True):
            dscores = torch._softmax_backward_data(grad[:, i:j] @ v[:, :j].mT, block, -1, q.dtype)
            dq[:, i:j] = dscores @ k[:, :j]
            dk[:, :j] += dscores.mT @ q[:, i:j]
            dv[:, :j] += block.mT @ grad[:, i:j]
        return dq.mul_(ctx.scale), dk.mul_(ctx.scale), dv, None
