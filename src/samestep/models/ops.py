"""The transformer's elementwise operations, each choosing between plain torch and a CPU kernel."""

import torch
import torch.nn.functional as F
from torch import Tensor

from samestep.models import cpu_kernels

NORM_EPS = 1e-12  # Negligible, because the CPU kernel has no epsilon.


def get_compute_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype in which a matrix multiplication of `x` would run."""
    device_type = x.device.type
    is_autocast = torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_autocast else x.dtype


def rms_norm(x: Tensor) -> Tensor:
    """Scale the last dimension of `x` to a root mean square of one."""
    if cpu_kernels.is_eager_cpu(x):
        return cpu_kernels.rms_norm(x)
    with torch.autocast(x.device.type, enabled=False):
        return F.rms_norm(x, (x.shape[-1],), eps=NORM_EPS)


def compute_rope_cache(position_ids: Tensor, head_dim: int, base: float) -> Tensor:
    """Return cosines and negated sines, of shape (*position_ids.shape, 1, head_dim / 2, 2)."""
    inv_freq = base ** (-torch.arange(0, head_dim, 2, device=position_ids.device) / head_dim)
    angles = position_ids[..., None, None] * inv_freq
    return torch.stack([angles.cos(), -angles.sin()], dim=-1)


def apply_rotary_emb(x: Tensor, cos_sin: Tensor) -> Tensor:
    """Apply interleaved rotary position embeddings (RoPE) to `x`, in float32.

    Args:
        x: Queries or keys, of shape (batch_size, seq_len, num_heads, head_dim).
        cos_sin: The output of `compute_rope_cache`.
    """
    pairs = x.float().view(*x.shape[:-1], -1, 2)
    if torch.compiler.is_compiling() or x.is_mps:  # Neither has complex kernels.
        (first, second), (cos, sin) = pairs.unbind(-1), cos_sin.unbind(-1)
        rotated = torch.stack([first * cos - second * sin, first * sin + second * cos], dim=-1)
    else:
        rotated = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(cos_sin))
    return rotated.flatten(-2)


def relu_squared(x: Tensor) -> Tensor:
    """Return `relu(x) ** 2`. It may overwrite `x` and the gradient of its output."""
    if not torch.compiler.is_compiling():
        return cpu_kernels.ReluSquared.apply(x) if x.requires_grad else x.relu_().mul_(x)
    x = x.relu()
    return x * x  # Autocast would run `square` in float32.


def exp_(x: Tensor) -> Tensor:
    return cpu_kernels.exp_(x) if cpu_kernels.is_eager_cpu(x) else x.exp_()


def topk_log_probs(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the top-k log-probabilities and their token ids, each of shape (..., k).

    `logits` has shape (..., vocab_size), and may be modified in place.
    """
    logits, vocab_size = logits.float(), logits.shape[-1]
    if cpu_kernels.is_eager_cpu(logits) and vocab_size >= 2 * k * cpu_kernels.TOPK_GROUP_SIZE:
        return cpu_kernels.topk_log_probs(logits, k)
    return logits.log_softmax(-1).topk(min(k, vocab_size))
