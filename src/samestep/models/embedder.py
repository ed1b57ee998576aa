"""An encoder that gives each text an embedding.

Its blocks start as the identity, so even untrained it finds texts that share tokens. They normalize
every position, so each token also has a learned pooling weight, which can suppress stop words.
"""

from torch import Tensor, nn

from samestep.models.attention import AttentionMask
from samestep.models.packing import PackedBatch
from samestep.models.protocols import PackedEncoder
from samestep.models.transformer import Stack, TransformerConfig, TransformerModel


class Embedder(TransformerModel, PackedEncoder):
    def __init__(self, vocab_size: int, config: TransformerConfig) -> None:
        super().__init__(config)
        self.embedding = nn.Embedding(vocab_size, config.hidden_size, sparse=True)
        self.log_weight = nn.Embedding(vocab_size, 1, sparse=True)
        nn.init.zeros_(self.log_weight.weight)
        self.stack = Stack(config)

    def get_output_embeddings(self) -> None:
        return None

    def encode(self, batch: PackedBatch) -> Tensor:
        mask = AttentionMask.from_batches(batch, batch, causal=False)
        hidden_states = self.stack(self.embedding(batch.input_ids), batch, mask)
        return batch.mean_pool(hidden_states * self.log_weight(batch.input_ids).exp())
