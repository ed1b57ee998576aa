"""What the built-in tasks require of their models. Every computation enters through `forward`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from samestep.models.cost import TokenCost
from samestep.models.packing import (
    IGNORE_INDEX,
    PackedBatch,
    PackingOptions,
    PaddedSequences,
    build_rectangular_batch,
    pack_sequences,
    select_labeled_positions,
)
from samestep.tensors import move_to_device

type DecodeStep = Callable[[Tensor], Tensor]


class BeamSearchConfig(NamedTuple):
    eos_token_id: int
    num_beams: int  # 1 is greedy decoding.
    length_penalty: float  # A score is the log-probability divided by the length to this power.


class PackedModel(nn.Module):
    """The base class of models that take a `PackedBatch`. It declares their capabilities."""

    supports_varlen = False  # Its attention can read `cu_seqlens`.
    supports_packing = False  # Several sequences can share a row without seeing each other.
    supports_cuda_graphs = False  # Its forward pass depends only on the shapes of its inputs.
    supports_fp16 = True

    def get_packing_options(self, options: PackingOptions) -> PackingOptions:
        """Restrict `options` to what this model supports."""
        return replace(
            options,
            varlen=options.varlen and self.supports_varlen,
            static_shapes=options.static_shapes and self.supports_packing,
            share_rows=self.supports_packing,
            dropout=self.training,
        )

    def enable_gpu_forms(self) -> None:
        """Train with a fused QKV projection, a bfloat16 residual stream and a padded vocabulary."""
        for module in self.modules():
            if hasattr(module, "use_gpu_forms"):
                module.use_gpu_forms = True  # type: ignore[assignment]

    def get_compile_targets(self) -> list[nn.Module]:
        """Return the submodules to compile. Repeated blocks share one compiled graph."""
        return []

    def get_token_costs(self) -> list[TokenCost]:
        """Return one entry for each `PackedBatch` that `forward` takes, or none if unknown."""
        return []


class PackedCausalLM(PackedModel):
    """A causal language model. A subclass implements `forward` of `CausalLanguageModel`."""

    def loss(self, inputs: Tensor, targets: Tensor, real: Tensor | None = None) -> Tensor:
        """Return the summed loss of `targets` where `real` is true, for a custom task.

        All arguments are (batch_size, seq_len), padded on the right.
        """
        labels = targets if real is None else targets.masked_fill(~real.bool(), IGNORE_INDEX)
        batch = build_rectangular_batch(inputs, labels, self.training)
        return self(select_labeled_positions(batch) if inputs.is_cpu else batch)


class PackedEncoder(PackedModel):
    """A model that maps each sequence to a vector. A subclass implements `encode`."""

    def encode(self, batch: PackedBatch) -> Tensor:
        """Return float32 outputs of shape (sequence_capacity, output_size)."""
        raise NotImplementedError

    def forward(
        self, ids: PackedBatch | Tensor, mask: Tensor | None = None, segments: Tensor | None = None
    ) -> Tensor:
        """Encode a packed batch, or a custom task's padded tensors of (batch_size, seq_len)."""
        if isinstance(ids, PackedBatch):
            return self.encode(ids)
        mask = torch.ones_like(ids) if mask is None else mask
        padded = PaddedSequences(
            ids.cpu(), mask.cpu(), None if segments is None else segments.cpu()
        )
        (batch,) = pack_sequences([padded], self.get_packing_options(PackingOptions()))
        return self.encode(move_to_device(batch, ids.device))


class CausalLanguageModel(Protocol):
    def __call__(self, batch: PackedBatch, reduce: bool = True) -> Tensor:
        """Return the summed loss of `batch.labels`, or each position's if `reduce` is false."""

    def create_decode_step(self, capacity: int) -> DecodeStep:
        """Return a function from the next ids of one sequence to the logits that follow them."""


class Seq2SeqModel(Protocol):
    def __call__(
        self,
        source: PackedBatch,
        target: PackedBatch | None = None,
        encoder_states: Tensor | None = None,
        label_smoothing: float = 0,
        reduce: bool = True,
    ) -> Tensor:
        """Return the loss of `target.labels`, or without a target the `encoder_states`."""

    def generate(
        self, encoder_states: Tensor, mask: Tensor, max_lengths: Tensor, config: BeamSearchConfig
    ) -> list[list[int]]:
        """Return the best output for each row of padded `encoder_states`, without its EOS."""


class ClassificationModel(Protocol):
    trained_classes: Sequence[str] | None  # The names of its head's outputs, if that is trained.

    @property
    def head(self) -> nn.Linear: ...

    def __call__(self, batch: PackedBatch) -> Tensor:
        """Return float32 logits of shape (sequence_capacity, output_count)."""


class EmbeddingModel(Protocol):
    def __call__(self, batch: PackedBatch) -> Tensor:
        """Return float32 embeddings of shape (sequence_capacity, hidden_size)."""
