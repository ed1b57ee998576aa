"""The transformer's blocks, shared by the language model, the encoder-decoder and the encoders."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from samestep.models import ops
from samestep.models.attention import AttentionMask, compute_attention, is_varlen_head_dim
from samestep.models.cache import LayerCache
from samestep.models.cost import TokenCost
from samestep.models.dropout import KeyedDropout
from samestep.models.losses import CrossEntropyGradient
from samestep.models.packing import PackedBatch
from samestep.models.protocols import PackedModel

_EMBEDDING_OFFSET = 1e-3  # Added with dropout, since an all-zero embedding cannot be normalized.
_SITES_PER_BLOCK = 3


@dataclass(frozen=True)
class TransformerConfig:
    num_layers: int
    hidden_size: int
    num_heads: int
    intermediate_size: int
    rope_base: float
    dropout: float
    embedding_dropout: float = 0.0

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_heads


class EncoderOutput(NamedTuple):
    """What a decoder's cross-attention attends to."""

    hidden_states: Tensor
    cos_sin: Tensor
    mask: AttentionMask


class Attention(nn.Module):
    """Multi-head attention with rotary positions and normalized queries and keys."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.head_dim, size = config.head_dim, config.hidden_size
        self.q, self.k, self.v, self.out = (nn.Linear(size, size, bias=False) for _ in range(4))

    def reset_parameters(self) -> None:
        for projection in (self.q, self.k, self.v):
            nn.init.normal_(projection.weight, std=projection.in_features**-0.5)
        nn.init.zeros_(self.out.weight)

    def _split_heads(self, x: Tensor, cos_sin: Tensor | None = None) -> Tensor:
        """Split into (..., num_heads, head_dim). With `cos_sin`, also rotate and normalize."""
        x = x.view(*x.shape[:-1], -1, self.head_dim)
        return x if cos_sin is None else ops.rms_norm(ops.apply_rotary_emb(x, cos_sin))


class SelfAttention(Attention):
    use_gpu_forms = False

    def forward(
        self, x: Tensor, cos_sin: Tensor, mask: AttentionMask, cache: LayerCache | None
    ) -> Tensor:
        if self.use_gpu_forms and self.training:  # One projection, for fewer kernel launches.
            qkv = F.linear(x, torch.cat([self.q.weight, self.k.weight, self.v.weight]))
            qk, v = qkv.split([2 * x.shape[-1], x.shape[-1]], dim=-1)
            q, k = self._split_heads(qk, cos_sin).to(v.dtype).chunk(2, dim=2)
        else:
            q, k = self._split_heads(self.q(x), cos_sin), self._split_heads(self.k(x), cos_sin)
            v = self.v(x)
        v = self._split_heads(v)
        if cache is not None:
            k, v = cache.extend(k, v)
        return self.out(compute_attention(q, k, v, mask).flatten(2))


class CrossAttention(Attention):
    def forward(
        self, x: Tensor, cos_sin: Tensor, encoder: EncoderOutput, cache: LayerCache | None
    ) -> Tensor:
        if cache is not None and cache.encoder_key_values:
            k, v = cache.encoder_key_values
        else:
            k = self._split_heads(self.k(encoder.hidden_states), encoder.cos_sin)
            v = self._split_heads(self.v(encoder.hidden_states))
            if cache is not None:
                cache.encoder_key_values = k, v
        q = self._split_heads(self.q(x), cos_sin)
        return self.out(compute_attention(q, k, v, encoder.mask).flatten(2))


class Block(nn.Module):
    """A pre-norm block. Its output projections start at zero, so it starts as the identity."""

    def __init__(self, config: TransformerConfig, index: int, add_cross_attention: bool) -> None:
        super().__init__()
        self.attention = SelfAttention(config)
        self.up = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)
        self.cross = CrossAttention(config) if add_cross_attention else None
        self.attention_dropout, self.mlp_dropout, self.cross_dropout = (
            KeyedDropout(config.dropout * is_used, _SITES_PER_BLOCK * (index + 1) + site)
            for site, is_used in enumerate([True, True, add_cross_attention])
        )
        self.attention.reset_parameters()
        nn.init.normal_(self.up.weight, std=config.hidden_size**-0.5)
        nn.init.zeros_(self.down.weight)
        if self.cross is not None:
            self.cross.reset_parameters()

    def forward(
        self,
        x: Tensor,
        cos_sin: Tensor,
        mask: AttentionMask,
        token_keys: Tensor | None,
        encoder: EncoderOutput | None,
        cache: LayerCache | None,
    ) -> Tensor:
        update = self.attention(ops.rms_norm(x), cos_sin, mask, cache)
        x = x + update if token_keys is None else self.attention_dropout(update, token_keys, x)
        if self.cross is not None:
            update = self.cross(ops.rms_norm(x), cos_sin, encoder, cache)
            x = x + update if token_keys is None else self.cross_dropout(update, token_keys, x)
        update = self.down(ops.relu_squared(self.up(ops.rms_norm(x))))
        return x + update if token_keys is None else self.mlp_dropout(update, token_keys, x)


class Stack(nn.Module):
    """The blocks between the embeddings and the final, normalized hidden states."""

    use_gpu_forms = False

    def __init__(
        self, config: TransformerConfig, add_cross_attention: bool = False, vocab_size: int = 0
    ) -> None:
        """`vocab_size` is that of the head that follows, for the estimate of its cost."""
        super().__init__()
        self.config = config
        self.embedding_dropout = KeyedDropout(config.embedding_dropout, site=0)
        self.blocks = nn.ModuleList(
            Block(config, index, add_cross_attention) for index in range(config.num_layers)
        )
        self.token_cost = TokenCost.from_layers(list(self.blocks), config.hidden_size, vocab_size)

    def compute_rope(self, position_ids: Tensor, max_seqlen: int | None = None) -> Tensor:
        """Return `cos_sin` for these positions. `max_seqlen` lets repeated ones share the work."""
        head_dim = self.config.head_dim
        base = self.config.rope_base
        positions = position_ids.flatten()
        if max_seqlen is None or max_seqlen >= len(positions):
            return ops.compute_rope_cache(positions, head_dim, base)
        table = ops.compute_rope_cache(
            torch.arange(max_seqlen, device=positions.device), head_dim, base
        )
        return table.index_select(0, positions)

    def forward(
        self,
        x: Tensor,
        batch: PackedBatch,
        mask: AttentionMask,
        encoder: EncoderOutput | None = None,
        caches: list[LayerCache] | None = None,
    ) -> Tensor:
        """Map embeddings to hidden states, both of shape (*batch.input_ids.shape, hidden_size)."""
        cos_sin = self.compute_rope(batch.position_ids, batch.max_seqlen)
        if self.embedding_dropout.is_active:
            x = self.embedding_dropout(x, batch.token_keys, x.new_full((), _EMBEDDING_OFFSET))
        x = ops.rms_norm(x)
        if self.use_gpu_forms and self.training and ops.get_compute_dtype(x) == torch.bfloat16:
            x = x.bfloat16()  # Halves the memory traffic of the residual stream.
        for index, block in enumerate(self.blocks):
            x = block(x, cos_sin, mask, batch.token_keys, encoder, caches and caches[index])
        return ops.rms_norm(x)


class TransformerModel(PackedModel):
    """The base class of the models that are built from `Stack`s."""

    supports_packing = True
    supports_cuda_graphs = True

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        self.supports_varlen = is_varlen_head_dim(config.head_dim)

    def get_compile_targets(self) -> list[nn.Module]:
        return [
            module for module in self.modules() if isinstance(module, Block | CrossEntropyGradient)
        ]

    def get_token_costs(self) -> list[TokenCost]:
        return [module.token_cost for module in self.modules() if isinstance(module, Stack)]
