"""A bidirectional encoder, and a language model with cross-attention to it."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from samestep.models.attention import AttentionMask
from samestep.models.causal_lm import CausalLM
from samestep.models.generation import beam_search
from samestep.models.packing import PackedBatch
from samestep.models.protocols import BeamSearchConfig
from samestep.models.transformer import EncoderOutput, Stack, TransformerConfig, TransformerModel

_EXTRA_CACHE_LENGTH = 10  # For outputs longer than their sources. Beyond it, the caches grow.


class EncoderDecoder(TransformerModel):
    """Implements `Seq2SeqModel`. With no `source_vocab_size`, both sides share an embedding."""

    def __init__(
        self,
        source_vocab_size: int | None,
        target_vocab_size: int,
        config: TransformerConfig,
        decoder_layers: int,
        tied: bool,
    ) -> None:
        super().__init__(config)
        size = config.hidden_size
        self.embedding = nn.Embedding(source_vocab_size, size) if source_vocab_size else None
        config = replace(config, embedding_dropout=config.dropout)  # Worth two BLEU on Multi30k.
        self.encoder = Stack(config)
        decoder_config = replace(config, num_layers=decoder_layers)
        self.decoder = CausalLM(target_vocab_size, decoder_config, tied, add_cross_attention=True)

    def get_output_embeddings(self) -> nn.Module:
        return self.decoder.head

    def forward(
        self,
        source: PackedBatch,
        target: PackedBatch | None = None,
        encoder_states: Tensor | None = None,
        label_smoothing: float = 0,
        reduce: bool = True,
    ) -> Tensor:
        if encoder_states is None:
            embeddings = (self.embedding or self.decoder.embedding)(source.input_ids)
            mask = AttentionMask.from_batches(source, source, causal=False)
            encoder_states = self.encoder(embeddings, source, mask)
        if target is None:
            return encoder_states
        cos_sin = self.encoder.compute_rope(source.position_ids, source.max_seqlen)
        mask = AttentionMask.from_batches(target, source, causal=False)
        encoder = EncoderOutput(encoder_states, cos_sin, mask)
        return self.decoder(target, reduce, label_smoothing, encoder)

    def generate(
        self, encoder_states: Tensor, mask: Tensor, max_lengths: Tensor, config: BeamSearchConfig
    ) -> list[list[int]]:
        source_length = mask.shape[1]
        cos_sin = self.encoder.compute_rope(torch.arange(source_length, device=mask.device))
        encoder = EncoderOutput(encoder_states, cos_sin, AttentionMask(False, mask[:, None]))
        caches = self.decoder.create_caches(
            config.num_beams * (source_length + _EXTRA_CACHE_LENGTH)
        )
        return beam_search(self.decoder, encoder, caches, max_lengths, config)
