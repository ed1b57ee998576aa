"""Wrap a user-defined module that returns logits as a `CausalLanguageModel`."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from samestep.errors import UserError
from samestep.models.losses import compute_loss_from_logits
from samestep.models.packing import PackedBatch
from samestep.models.protocols import DecodeStep, PackedCausalLM


@dataclass(frozen=True)
class ModelFactory:
    """A custom model class whose `vocab_size` argument is known only once the data is read."""

    build: Callable[..., nn.Module]

    def __call__(self, vocab_size: int) -> nn.Module:
        return self.build(vocab_size=vocab_size)

    def causal_lm(self, vocab_size: int) -> CustomCausalLMWrapper:
        return CustomCausalLMWrapper(self(vocab_size))


class CustomCausalLMWrapper(PackedCausalLM):
    """`inner` maps ids of (batch_size, seq_len) to logits of (batch_size, seq_len, vocab_size)."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def get_compile_targets(self) -> list[nn.Module]:
        return [self.inner]

    def _compute_logits(self, input_ids: Tensor) -> Tensor:
        output = self.inner(input_ids)
        # nanoGPT's and transformers' models return the logits first.
        logits = output if isinstance(output, Tensor) else output[0]
        if logits.shape[:-1] != input_ids.shape:
            raise UserError(
                f"The model returned shape {list(logits.shape)} for input ids of shape "
                f"{list(input_ids.shape)}; return logits for every position."
            )
        return logits

    def forward(self, batch: PackedBatch, reduce: bool = True) -> Tensor:
        logits = self._compute_logits(batch.input_ids)
        return compute_loss_from_logits(lambda x: x, logits, batch, logits.shape[-1], 0, reduce)

    def create_decode_step(self, capacity: int) -> DecodeStep:
        history: list[Tensor] = []

        def decode_step(ids: Tensor) -> Tensor:  # There is no cache, so it reruns the sequence.
            history.append(ids)
            return self._compute_logits(torch.cat(history)[None])[0, -1]

        return decode_step
