"""The causal language model. It is the architecture that transformers calls NanoChat."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from samestep.models.attention import AttentionMask
from samestep.models.cache import LayerCache
from samestep.models.losses import LinearCrossEntropy
from samestep.models.packing import PackedBatch, build_rectangular_batch
from samestep.models.protocols import DecodeStep, PackedCausalLM
from samestep.models.transformer import EncoderOutput, Stack, TransformerConfig, TransformerModel

_MAX_FP32_DECODING_PARAMETERS = 4_000_000  # Below this, bfloat16 weights save a CPU no time.


class LMHead(nn.Module):
    """The vocabulary projection. It has no weight of its own if it is tied to the embedding."""

    def __init__(self, vocab_size: int, hidden_size: int, tied: bool) -> None:
        super().__init__()
        self.weight = None if tied else nn.Parameter(torch.zeros(vocab_size, hidden_size))
        self.cross_entropy = LinearCrossEntropy()

    def forward(
        self,
        hidden_states: Tensor,
        embedding_weight: Tensor,
        batch: PackedBatch | None = None,
        label_smoothing: float = 0,
        reduce: bool = True,
    ) -> Tensor:
        """Return the loss of `batch.labels`, or the logits if there are no labels."""
        weight: Tensor | None = self.weight
        if weight is None:  # Both factors have unit-scale entries, and so then have the logits.
            hidden_states = hidden_states * hidden_states.shape[-1] ** -0.5
            weight = embedding_weight
        if batch is None or batch.labels is None:
            return F.linear(hidden_states, weight)
        return self.cross_entropy(hidden_states, weight, batch, label_smoothing, reduce)


class CausalLM(TransformerModel, PackedCausalLM):
    def __init__(
        self,
        vocab_size: int,
        config: TransformerConfig,
        tied: bool = False,
        add_cross_attention: bool = False,
    ) -> None:
        super().__init__(config)
        self.embedding = nn.Embedding(vocab_size, config.hidden_size)
        self.stack = Stack(config, add_cross_attention, vocab_size)
        self.head = LMHead(vocab_size, config.hidden_size, tied)

    def get_output_embeddings(self) -> nn.Module:
        return self.head

    def forward(
        self,
        batch: PackedBatch | Tensor,
        reduce: bool = True,
        label_smoothing: float = 0,
        encoder: EncoderOutput | None = None,
        caches: list[LayerCache] | None = None,
        tree_mask: Tensor | None = None,
    ) -> Tensor:
        """Return the loss of `batch.labels`, or without labels the logits of the next tokens.

        Args:
            batch: A packed batch, or ids of shape (batch_size, seq_len).
            reduce: Sum the loss, instead of returning each position's.
            label_smoothing: The probability mass that is spread over the vocabulary.
            encoder: What cross-attention attends to.
            caches: The keys and values of earlier tokens, to which these are appended. Only the
                last position's logits are then returned, unless there is a `tree_mask`.
            tree_mask: Which cached and new tokens each token sees: (batch_size, seq_len, keys).
        """
        if isinstance(batch, Tensor):
            batch = build_rectangular_batch(batch, dropout=self.training)
        mask = AttentionMask.from_batches(batch, batch, causal=True)
        if tree_mask is not None:
            mask = AttentionMask(causal=False, dense=tree_mask)
        hidden_states = self.stack(self.embedding(batch.input_ids), batch, mask, encoder, caches)
        if caches and tree_mask is None and hidden_states.shape[1] > 1:
            hidden_states = hidden_states[:, -1:]
        return self.head(hidden_states, self.embedding.weight, batch, label_smoothing, reduce)

    def hidden(self, ids: Tensor) -> Tensor:
        """Return the final hidden states of `ids`, as (batch_size, seq_len, hidden_size)."""
        batch = build_rectangular_batch(ids, dropout=self.training)
        return self.stack(self.embedding(ids), batch, AttentionMask(causal=True))

    def logits(self, hidden: Tensor) -> Tensor:
        """Map hidden states of shape (..., hidden_size) to logits of shape (..., vocab_size)."""
        return self.head(hidden, self.embedding.weight)

    def create_caches(self, capacity: int) -> list[LayerCache]:
        return [LayerCache(capacity) for _ in self.stack.blocks]

    def create_decode_step(self, capacity: int) -> DecodeStep:
        caches = self.create_caches(capacity)

        def decode_step(ids: Tensor) -> Tensor:
            start = caches[0].length
            stop = start + len(ids)
            position_ids = torch.arange(start, stop, device=ids.device)[None]
            return self(PackedBatch(ids[None], position_ids, stop), caches=caches)[0, 0]

        parameters = list(self.parameters())
        is_small = sum(map(torch.numel, parameters)) <= _MAX_FP32_DECODING_PARAMETERS
        if parameters[0].is_cpu and is_small:  # Dispatch dominates, and this way has less of it.
            return torch.inference_mode()(torch.autocast("cpu", enabled=False)(decode_step))
        return decode_step
