"""One optimizer step, with the same result for any number of ranks and micro-batches."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from samestep.data.loader import MicroBatch
from samestep.distributed.context import DistributedContext
from samestep.distributed.parallelize import GradientBuffer, broadcast_state
from samestep.errors import UserError
from samestep.models.attention import has_varlen_kernel
from samestep.models.dropout import dropout_scope
from samestep.models.packing import PackedBatch, PackingOptions
from samestep.optim.gradients import LossScaler, scale_and_clip_grads_
from samestep.optim.optimizer import MuonAdamW
from samestep.seeding import RngStream, derive_seed
from samestep.tasks.base import ContrastiveTask, Task
from samestep.tensors import find_leaves, map_leaves, move_to_device
from samestep.training.cuda_graphs import CUDAGraphRunner

type Tensors = dict[str, Tensor]

_CPU_ALIGNMENT = 16  # In tokens. oneDNN builds a kernel for each shape.


class StepResult(NamedTuple):
    # Still on the device: the mean loss, target count, input token count, gradient norm, and a
    # flag that is one from the step on at which training diverged.
    values: Tensor
    flops: float  # Of this rank; 0 if unknown.


def get_packing_options(context: DistributedContext) -> PackingOptions:
    """Return the options for eager execution with dense attention, as in evaluation."""
    return PackingOptions(alignment=_CPU_ALIGNMENT if context.device.type == "cpu" else 1)


class TrainingEngine:
    """Sums the loss over all micro-batches on all ranks, and then divides by their target count."""

    def __init__(
        self,
        task: Task,
        optimizer: MuonAdamW,
        context: DistributedContext,
        seed: int,
        max_grad_norm: float | None,
        loss_scaler_state: list[float] | None = None,
    ) -> None:
        self.task, self.optimizer, self.context = task, optimizer, context
        self._seed, self._max_grad_norm, device = seed, max_grad_norm, context.device
        self._parameters = [p for group in optimizer.param_groups for p in group["params"]]
        is_fp16 = context.dtype == torch.float16
        self.loss_scaler = LossScaler(device, loss_scaler_state) if is_fp16 else None
        self.packing_options = get_packing_options(context)
        self._dropout_seed = derive_seed(seed, RngStream.DROPOUT)
        self._is_capturable = task.is_capturable()
        models = task.get_packed_models()
        self._token_costs = [cost for model in models for cost in model.get_token_costs()]
        self._lr_multiplier = torch.zeros((), device=device)
        self._has_diverged = torch.zeros((), dtype=torch.bool, device=device)
        self._gradient_buffer: GradientBuffer | None = None
        self.graph_runner: CUDAGraphRunner | None = None
        if device.type != "cpu":
            self._use_dense_gradients()
        if device.type == "cuda":  # An earlier job of a sweep may have run in this process.
            torch.cuda.reset_peak_memory_stats(device)
        broadcast_state(task, context, parameters=True)

    def use_static_shapes(self) -> None:
        """Prepare for graphs or compilation: bucket the shapes, and select the GPU kernels."""
        varlen = has_varlen_kernel(self.context.device, self.context.dtype)
        self.packing_options = PackingOptions(static_shapes=True, varlen=varlen)
        for model in self.task.get_packed_models():
            model.enable_gpu_forms()
        self._use_dense_gradients()

    def _use_dense_gradients(self) -> None:
        """Sparse gradients have data-dependent shapes. The optimizer's update stays the same."""
        for module in self.task.modules():
            if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                module.sparse = False

    def count_activations(self, micro_batches: list[MicroBatch]) -> float:
        """Return this rank's elementwise work in a step like this one."""
        if not self._is_capturable:
            return 0
        batch = self._prepare_batch(0, micro_batches[0])
        pairs = zip(self._token_costs, find_leaves(batch, PackedBatch), strict=True)
        return len(micro_batches) * sum(cost.count_activations(packed) for cost, packed in pairs)

    def train_step(
        self, step: int, micro_batches: list[MicroBatch], lr_multiplier: float
    ) -> StepResult:
        """Train on this rank's part of a global batch, without waiting for the device."""
        self._lr_multiplier.fill_(lr_multiplier)
        batches = [self._prepare_batch(step, micro_batch) for micro_batch in micro_batches]
        token_count, flops = self._measure_batches(micro_batches, batches)
        if self.context.world_size == 1 and len(batches) == 1:
            with self._seed_micro_batch(step, micro_batches[0]):
                values = self._run(self._run_whole_step, batches[0], torch.tensor(token_count))
            return StepResult(values, flops)

        if self._gradient_buffer is None:
            self._gradient_buffer = GradientBuffer(self.task, 3, self.context)
        buffer = self._gradient_buffer
        buffer.attach()
        buffer.totals[2].fill_(token_count)
        if isinstance(self.task, ContrastiveTask):
            buffer.totals[:2] = self._accumulate_contrastive(step, micro_batches, batches)
        else:
            for micro_batch, batch in zip(micro_batches, batches, strict=True):
                with self._seed_micro_batch(step, micro_batch):
                    buffer.totals[:2] += self._run(self._run_backward, batch, micro_batch.is_dummy)
        buffer.all_reduce()
        if self.optimizer.uses_collectives:  # Collectives stay outside of graphs.
            return StepResult(self._update_parameters(buffer.totals), flops)
        return StepResult(self._run(self._update_parameters, buffer.totals), flops)

    def _run[T](self, function: Callable[..., T], *inputs: Any) -> T:
        if self.graph_runner:
            return self.graph_runner.run(function, *inputs)
        device = self.context.device
        return function(*(inputs if device.type == "cpu" else move_to_device(inputs, device)))

    def _key_dropout(self, step: int, micro_batch: MicroBatch) -> AbstractContextManager[None]:
        indices = range(micro_batch.info.size)[micro_batch.batch_slice]
        return dropout_scope(self._dropout_seed, step, indices)

    def _seed_micro_batch(self, step: int, micro_batch: MicroBatch) -> AbstractContextManager[None]:
        """Seed the forward pass of a custom task or model. Built-in batches carry their keys."""
        if self._is_capturable:
            return nullcontext()
        self.context.seed(derive_seed(self._seed, RngStream.DROPOUT, step, micro_batch.index))
        return self._key_dropout(step, micro_batch)

    def _prepare_batch(self, step: int, micro_batch: MicroBatch) -> Any:
        with self._key_dropout(step, micro_batch):
            return self.task.prepare_batch(micro_batch.tensors, self.packing_options)

    def _measure_batches(
        self, micro_batches: list[MicroBatch], batches: list[Any]
    ) -> tuple[float, float]:
        """Return this rank's input token count and, on a GPU, its FLOPs."""
        token_count = flops = 0.0
        for micro_batch, batch in zip(micro_batches, batches, strict=True):
            inputs = [] if micro_batch.is_dummy else find_leaves(batch, PackedBatch)
            token_count += sum(packed.count_tokens() for packed in inputs)
            if self.context.device.type == "cuda":
                flops += sum(
                    c.count_flops(x) for c, x in zip(self._token_costs, inputs, strict=False)
                )
        return token_count, flops

    def _run_whole_step(self, batch: Any, token_count: Tensor) -> Tensor:
        """Do all of a step that has one micro-batch and no collectives, so it is one graph."""
        self.optimizer.zero_grad()
        if isinstance(self.task, ContrastiveTask):
            outputs = self._run_forward(batch)
            totals, grad_embeddings = self._differentiate_contrastive_loss(outputs)
            outputs["embeddings"].backward(grad_embeddings)
        else:
            totals = self._run_backward(batch, is_dummy=False)
        return self._update_parameters(torch.cat([totals, token_count[None]]))

    def _run_forward(self, batch: Any) -> Any:
        with self.context.autocast():
            return self.task(batch)

    def _scale_loss(self, loss: Tensor) -> Tensor:
        return loss * self.loss_scaler.scale if self.loss_scaler else loss

    def _run_backward(self, batch: Any, is_dummy: bool) -> Tensor:
        """Accumulate a micro-batch's gradients, and return its summed loss and target count."""
        loss, target_count = _validate_task_output(self._run_forward(batch))
        if is_dummy:
            loss, target_count = loss * 0, target_count * 0
        self._scale_loss(loss).backward()
        return torch.stack([loss.detach().float(), target_count.float()])

    def _update_parameters(self, totals: Tensor) -> Tensor:
        """Apply and clear the gradients, given the global loss, target count and token count."""
        loss, target_count, token_count = totals
        divisor = target_count.clamp(min=1)
        grad_scale = 1 / self._scale_loss(divisor)
        grad_norm = scale_and_clip_grads_(self._parameters, grad_scale, self._max_grad_norm)
        overflowed = is_fatal = ~grad_norm.isfinite()
        if self.loss_scaler:
            is_fatal = self.loss_scaler.update(overflowed)
            grad_norm = grad_norm.masked_fill(overflowed, 0)
        # From the first such step on, no update is applied, so the host can notice it later.
        self._has_diverged |= is_fatal | ~loss.isfinite()
        self.optimizer.found_inf.copy_(overflowed | self._has_diverged)
        for group in self.optimizer.param_groups:  # A tensor, since a graph would keep a number.
            group["lr"] = group["initial_lr"] * self._lr_multiplier
        self.optimizer.step()
        self.optimizer.zero_grad()
        return torch.stack(
            [loss / divisor, target_count, token_count, grad_norm, self._has_diverged]
        )

    def _accumulate_contrastive(
        self, step: int, micro_batches: list[MicroBatch], batches: list[Any]
    ) -> Tensor:
        """Apply gradient caching (Gao et al., 2021), and return this rank's part of the totals.

        Every rank computes the loss of the global batch from all embeddings, and backpropagates
        the gradients of its own. Micro-batches run twice, so that one autograd graph is alive at
        a time. In eager mode the last one keeps its graph instead.
        """
        parts, retained = [], None
        for micro_batch, batch in zip(micro_batches, batches, strict=True):
            with self._seed_micro_batch(step, micro_batch):
                if micro_batch is micro_batches[-1] and not self.graph_runner:
                    parts.append(retained := self._run(self._run_forward, batch))
                else:
                    parts.append(self._run(self._run_detached_forward, batch))
        outputs = self._gather_global_batch(micro_batches, parts)
        totals, grad_embeddings = self._differentiate_contrastive_loss(outputs)
        for micro_batch, batch in reversed(list(zip(micro_batches, batches, strict=True))):
            grad = grad_embeddings[micro_batch.batch_slice] * (not micro_batch.is_dummy)
            if retained is not None and micro_batch is micro_batches[-1]:
                retained["embeddings"].backward(grad)
            else:
                with self._seed_micro_batch(step, micro_batch):
                    self._run(self._backpropagate_embeddings, batch, grad)
        return totals * self.context.is_main_process

    def _run_detached_forward(self, batch: Any) -> Tensors:
        """Autograd stays enabled, so that this runs the same kernels as the second pass."""
        return map_leaves(self._run_forward(batch), Tensor, Tensor.detach)

    def _backpropagate_embeddings(self, batch: Any, grad: Tensor) -> None:
        self._run_forward(batch)["embeddings"].backward(grad)

    def _differentiate_contrastive_loss(self, outputs: Tensors) -> tuple[Tensor, Tensor]:
        """Return the summed loss with its target count, and the gradient of the embeddings."""
        assert isinstance(self.task, ContrastiveTask)
        embeddings = outputs["embeddings"].detach().requires_grad_()
        totals = embeddings.new_zeros(2)
        for loss, target_count in self.task.compute_losses(outputs | {"embeddings": embeddings}):
            self._scale_loss(loss).backward()
            totals += torch.stack([loss.detach(), target_count])
        assert embeddings.grad is not None
        return totals, embeddings.grad

    def _gather_global_batch(
        self, micro_batches: list[MicroBatch], parts: list[Tensors]
    ) -> Tensors:
        """Return the outputs of all ranks in batch order. Each rank adds its own to zeros."""
        outputs = {}
        for name, template in parts[0].items():
            values = template.new_zeros(micro_batches[0].info.size, *template.shape[1:])
            for micro_batch, part in zip(micro_batches, parts, strict=True):
                if not micro_batch.is_dummy:
                    values[micro_batch.batch_slice] = part[name].detach()
            outputs[name] = self.context.all_reduce_sum(values)
        return outputs


def _validate_task_output(output: Any) -> tuple[Tensor, Tensor]:
    if not (isinstance(output, tuple) and len(output) == 2 and output[0].ndim == 0):
        raise UserError(
            "A task's forward must return the loss summed over its targets, and their count; "
            "use reduction='sum', and return both."
        )
    loss, count = output
    if not isinstance(count, Tensor):
        count = loss.new_full((), count, dtype=torch.float32)
    return loss, count
