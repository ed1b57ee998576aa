"""The cross-entropy of a linear head, computed in chunks so that its logits are never all held."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from samestep.models import cpu_kernels, ops
from samestep.models.packing import IGNORE_INDEX, PackedBatch

LOGIT_CHUNK_SIZES = {"cpu": 1 << 22, "cuda": 1 << 28, "mps": 1 << 25}
_MAX_TRAINING_CHUNKS = 16  # Each chunk makes a pass over the head's whole gradient.
_MIN_CHUNK_TOKENS = 128  # In evaluation, each chunk reads the whole head.
_CPU_CACHE_LOGITS = 1 << 19
_VOCAB_MULTIPLE = 64  # Tensor cores need aligned matrix dimensions.


def compute_token_losses(logits: Tensor, labels: Tensor, label_smoothing: float = 0) -> Tensor:
    """Return the float32 loss of each row of `logits`, which is (token_count, vocab_size)."""
    losses = [
        F.cross_entropy(block.float(), ids, reduction="none", label_smoothing=label_smoothing)
        for block, ids in _split_for_cpu_cache(logits, labels)
    ]
    return torch.cat(losses)


def compute_loss_from_logits(
    project: Callable[[Tensor], Tensor],
    states: Tensor,
    batch: PackedBatch,
    vocab_size: int,
    label_smoothing: float = 0,
    reduce: bool = True,
) -> Tensor:
    """Return the loss of `batch.labels` under the logits `project(states)`.

    Args:
        project: Maps (token_count, width) to (token_count, vocab_size). It is called only on
            labeled positions, in chunks.
        states: A tensor of shape (*batch.input_ids.shape, width).
        reduce: Return the sum, instead of a tensor of the shape of `batch.labels`.
    """
    states, labels = _gather_labeled(states, batch)
    size = max(_MIN_CHUNK_TOKENS, LOGIT_CHUNK_SIZES[states.device.type] // vocab_size)
    chunks = zip(states.split(size), labels.split(size), strict=True)
    losses = torch.cat([compute_token_losses(project(x), y, label_smoothing) for x, y in chunks])
    if reduce:
        return losses.sum()
    if batch.label_indices is not None:
        losses = losses.new_zeros(batch.input_ids.numel()).index_copy(
            0, batch.label_indices, losses
        )
    return losses.view(batch.input_ids.shape)


def _gather_labeled(states: Tensor, batch: PackedBatch) -> tuple[Tensor, Tensor]:
    assert batch.labels is not None
    states, labels = states.flatten(0, 1), batch.labels.flatten()
    if (indices := batch.label_indices) is None:
        return states, labels
    return states.index_select(0, indices), labels.index_select(0, indices)


def _split_for_cpu_cache(logits: Tensor, labels: Tensor) -> list[tuple[Tensor, Tensor]]:
    if not cpu_kernels.is_eager_cpu(logits):
        return [(logits, labels)]
    size = max(torch.get_num_threads(), _CPU_CACHE_LOGITS // logits.shape[1])
    return list(zip(logits.split(size), labels.split(size), strict=True))


class CrossEntropyGradient(nn.Module):
    """Cross-entropy together with its gradient. It is a module so that it can be compiled."""

    def forward(
        self, logits: Tensor, labels: Tensor, vocab_size: int, label_smoothing: float
    ) -> tuple[Tensor, Tensor]:
        """Return each token's loss and the gradient of `logits`, which may be overwritten.

        Columns of `logits` from `vocab_size` on are padding, and must be zero.
        """
        uniform = label_smoothing / vocab_size
        if torch.compiler.is_compiling():  # A form without mutation fuses into a single kernel.
            token_ids = torch.arange(logits.shape[1], device=logits.device)
            is_token, is_label = token_ids < vocab_size, token_ids == labels[:, None]
            log_probs = logits.float().masked_fill(~is_token, -torch.inf).log_softmax(1)
            targets = is_label * (1 - label_smoothing) + is_token * uniform
            losses = -(targets * log_probs.masked_fill(~is_token, 0)).sum(1)
            return losses, (log_probs.exp() - targets).to(logits.dtype)
        block_losses = []
        for block, ids in _split_for_cpu_cache(logits[:, :vocab_size], labels[:, None]):
            log_probs = block.log_softmax(1, dtype=torch.float32)
            smoothed = label_log_probs = log_probs.gather(1, ids)
            if label_smoothing:
                smoothed = label_log_probs.lerp(log_probs.mean(1, keepdim=True), label_smoothing)
            block_losses.append(-smoothed[:, 0])
            torch.sub(ops.exp_(log_probs), uniform, out=block)
            label_grads = label_log_probs.expm1() + (label_smoothing - uniform)
            block.scatter_(1, ids, label_grads.to(block.dtype))
        return torch.cat(block_losses), logits


class LinearCrossEntropy(nn.Module):
    """The loss of `batch.labels` under the logits `hidden_states @ weight.T`."""

    use_gpu_forms = False

    def __init__(self) -> None:
        super().__init__()
        self.kernel = CrossEntropyGradient()

    def forward(
        self,
        hidden_states: Tensor,
        weight: Tensor,
        batch: PackedBatch,
        label_smoothing: float = 0,
        reduce: bool = True,
    ) -> Tensor:
        """Return the summed loss, or each position's if `reduce` is false."""
        if reduce and torch.is_grad_enabled():
            hidden_states, labels = _gather_labeled(hidden_states, batch)
            padding = -len(weight) % _VOCAB_MULTIPLE if self.use_gpu_forms else 0
            return _FusedLoss.apply(
                hidden_states, weight, labels, label_smoothing, padding, self.kernel
            )
        weight = weight.to(ops.get_compute_dtype(weight))
        return compute_loss_from_logits(
            lambda x: F.linear(x, weight),
            hidden_states,
            batch,
            len(weight),
            label_smoothing,
            reduce,
        )


class _FusedLoss(torch.autograd.Function):
    """Takes the gradients in the forward pass, so that each chunk of logits can be freed."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden_states: Tensor,
        weight: Tensor,
        labels: Tensor,
        label_smoothing: float,
        vocab_padding: int,
        kernel: CrossEntropyGradient,
    ) -> Tensor:
        vocab_size, dtype, device = len(weight), ops.get_compute_dtype(weight), weight.device
        hidden_states, weight = hidden_states.to(dtype), weight.to(dtype)
        if vocab_padding:
            weight = F.pad(weight, (0, 0, 0, vocab_padding))
        has_label = (labels != IGNORE_INDEX)[:, None]
        logit_count = len(labels) * vocab_size
        chunk_count = min(_MAX_TRAINING_CHUNKS, 1 + logit_count // LOGIT_CHUNK_SIZES[device.type])
        inputs = hidden_states * has_label, labels.clamp(min=0)
        losses, grad_hidden_chunks, grad_weight = [], [], None
        with torch.autocast(device.type, enabled=False):
            for x, ids in zip(*(tensor.chunk(chunk_count) for tensor in inputs), strict=True):
                chunk_losses, grad_logits = kernel(x @ weight.T, ids, vocab_size, label_smoothing)
                losses.append(chunk_losses)
                grad_hidden_chunks.append(grad_logits @ weight)
                if ctx.needs_input_grad[1]:
                    grad_weight = _accumulate_product(grad_weight, grad_logits.T, x)
        grad_weight = None if grad_weight is None else grad_weight[:vocab_size]
        ctx.save_for_backward(torch.cat(grad_hidden_chunks) * has_label, grad_weight)
        return (torch.cat(losses) * has_label[:, 0]).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = (None if x is None else x.float() * grad for x in ctx.saved_tensors)
        return *grads, None, None, None, None


def _accumulate_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """Return `total + left @ right`. On CUDA the result is float32, which cannot overflow."""
    if left.is_cuda and left.dtype != torch.float32:
        product = torch.mm(left, right, out_dtype=torch.float32)
        return product if total is None else total.add_(product)
    return left @ right if total is None else total.addmm_(left, right)
