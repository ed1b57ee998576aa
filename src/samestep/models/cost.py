"""Estimate the work of a training step, for MFU and for the decision to compile."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import nn

from samestep.models.packing import PackedBatch

_LOGITS_PER_HIDDEN_UNIT = 6  # This many logits take the memory traffic of a layer's hidden unit.


class TokenCost(NamedTuple):
    """The size of the layers that each token of one input passes through."""

    weight_count: int  # Of the matrices that multiply it, with any vocabulary projection.
    hidden_unit_count: int  # Layers times hidden size.
    vocab_size: int = 0  # Of the vocabulary projection, if there is one.

    @classmethod
    def from_layers(
        cls, layers: Sequence[nn.Module], hidden_size: int, vocab_size: int = 0
    ) -> TokenCost:
        weights = (p for layer in layers for p in layer.parameters() if p.ndim == 2)
        weight_count = sum(weight.numel() for weight in weights) + hidden_size * vocab_size
        return cls(weight_count, len(layers) * hidden_size, vocab_size)

    def count_flops(self, batch: PackedBatch) -> float:
        """Count forward and backward matrix multiplications. A decoder's attention is causal."""
        batch_size, seq_len = batch.input_ids.shape
        pair_count = batch_size * seq_len**2
        if batch.cu_seqlens is not None:
            pair_count = int((batch.lengths.numpy().astype(int) ** 2).sum())
        attention_flops = (6 if self.vocab_size else 12) * self.hidden_unit_count * pair_count
        return 6 * self.weight_count * batch.count_tokens() + attention_flops

    def count_activations(self, batch: PackedBatch) -> float:
        """Return a measure of the elementwise work, which is what compilation saves."""
        per_token = self.hidden_unit_count + self.vocab_size / _LOGITS_PER_HIDDEN_UNIT
        return per_token * batch.count_tokens()
