"""An encoder with a classification or regression head.

It must learn from a few thousand labels, too few to discover bigrams by attention alone. So each
position also has an embedding of its token together with the previous one.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from samestep.models.attention import AttentionMask
from samestep.models.dropout import KeyedDropout
from samestep.models.packing import PackedBatch
from samestep.models.protocols import PackedEncoder
from samestep.models.transformer import Stack, TransformerConfig, TransformerModel

_BIGRAM_BUCKETS_PER_TOKEN = 4  # Bigrams share embedding rows through a hash.
_BIGRAM_WEIGHT = 0.5  # A bigram is seen less often than a token, so it has less weight.


class Classifier(TransformerModel, PackedEncoder):
    trained_classes: Sequence[str] | None = None

    def __init__(self, vocab_size: int, output_count: int, config: TransformerConfig) -> None:
        super().__init__(config)
        self.vocab_size, size = vocab_size, config.hidden_size
        self.embedding = nn.Embedding(
            (1 + _BIGRAM_BUCKETS_PER_TOKEN) * vocab_size, size, sparse=True
        )
        nn.init.zeros_(self.embedding.weight)  # Rows that training never uses contribute nothing.
        self.segment = nn.Embedding(2, size)
        self.token_dropout = KeyedDropout(config.dropout, site=1)
        self.stack = Stack(config)
        self.head = nn.Linear(size, output_count)

    def get_output_embeddings(self) -> nn.Module:
        return self.head

    def encode(self, batch: PackedBatch) -> Tensor:
        ids, is_first = batch.input_ids, batch.position_ids == 0
        previous_ids = ids.roll(1, 1).masked_fill_(is_first, 0)
        hashes = 1_000_003 * ids + 7919 * previous_ids + ids * previous_ids
        bigram_ids = self.vocab_size + hashes % (_BIGRAM_BUCKETS_PER_TOKEN * self.vocab_size)
        tokens, bigrams = self.embedding(ids), self.embedding(bigram_ids)
        if batch.token_keys is not None and self.token_dropout.is_active:
            # Dropping a token also drops both of its bigrams.
            keep = self.token_dropout.get_mask(batch.token_keys, 1, tokens.dtype)
            keep_previous = keep.roll(1, 1).masked_fill_(is_first[..., None], 1)
            tokens, bigrams = tokens * keep, bigrams * (keep * keep_previous)
        segments = torch.zeros_like(ids) if batch.token_type_ids is None else batch.token_type_ids
        x = torch.add(tokens + self.segment(segments), bigrams, alpha=_BIGRAM_WEIGHT)
        hidden_states = self.stack(x, batch, AttentionMask.from_batches(batch, batch, causal=False))
        with torch.autocast(ids.device.type, enabled=False):  # A regression needs float32's digits.
            return self.head(batch.mean_pool(hidden_states))
