"""Run unmodified transformers models on packed batches.

An architecture is listed here only if tests show that its packed and padded passes agree.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
lazy from transformers import AttentionInterface

from samestep.models.attention import AttentionMask, compute_attention
from samestep.models.packing import PackedBatch

_ATTENTION_NAME = "samestep_packed"


class Layout(Enum):
    FLAT = auto()  # One row of all tokens. Attention goes through `AttentionInterface`.
    SHARED_ROWS = auto()  # The `RowLayout` under a block-diagonal mask, for relative positions.
    PADDED = auto()  # One sequence per row.


class Architecture(NamedTuple):
    layout: Layout
    # The module of the base model from which a classifier needs only each sequence's first token.
    # `{last}` is the index of the last layer.
    pooling_module: str | None = None
    offsets_positions: bool = False  # Positions start at `pad_token_id + 1`.
    is_capturable: bool = True


_BERT_ATTENTION = "encoder.layer.{last}.attention"
_ROBERTA = Architecture(Layout.FLAT, _BERT_ATTENTION, offsets_positions=True)
ARCHITECTURES = {
    **dict.fromkeys(["bert", "electra"], Architecture(Layout.FLAT, _BERT_ATTENTION)),
    **dict.fromkeys(["roberta", "xlm-roberta", "camembert"], _ROBERTA),
    "distilbert": Architecture(Layout.FLAT, "transformer.layer.{last}.sa_layer_norm"),
    "modernbert": Architecture(Layout.FLAT, "final_norm"),
    # Its relative positions copy a number from the host in every forward pass.
    "deberta-v2": Architecture(
        Layout.SHARED_ROWS, f"{_BERT_ATTENTION}.output", is_capturable=False
    ),
    **dict.fromkeys(["gpt2", "llama", "mistral", "qwen2", "qwen3"], Architecture(Layout.FLAT)),
    **dict.fromkeys(["t5", "mt5", "umt5"], Architecture(Layout.SHARED_ROWS)),
}


def get_architecture(config: Any) -> Architecture:
    """Return how to run a model. Options that mix neighboring tokens keep it padded."""
    architecture = ARCHITECTURES.get(config.model_type, Architecture(Layout.PADDED))
    is_causal_encoder = architecture.pooling_module and getattr(config, "is_decoder", False)
    if is_causal_encoder or getattr(config, "conv_kernel_size", 0):
        return Architecture(Layout.PADDED)
    return architecture


def _packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    packed_mask: AttentionMask,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """An attention function of transformers, on (batch_size, num_heads, seq_len, head_dim)."""
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if (group_size := q.shape[2] // k.shape[2]) > 1:
        k, v = (x[:, :, :, None].expand(-1, -1, -1, group_size, -1).flatten(2, 3) for x in (k, v))
    return compute_attention(q, k, v, packed_mask, scaling, sliding_window), None


def register_packed_attention() -> None:
    AttentionInterface.register(_ATTENTION_NAME, _packed_attention)


@contextmanager
def use_packed_attention(config: Any) -> Iterator[None]:
    """Select `_packed_attention` inside the block only, so that generation works as usual."""
    previous, config._attn_implementation = config._attn_implementation, _ATTENTION_NAME
    try:
        yield
    finally:
        config._attn_implementation = previous


def register_row_mask(base_model: Any, batch: PackedBatch) -> RemovableHandle:
    """Give DeBERTa's encoder the block-diagonal mask, which its embeddings would reject."""
    assert batch.rows is not None
    mask = batch.rows.build_mask(batch.rows, causal=False).to(torch.int32)
    return base_model.encoder.register_forward_pre_hook(lambda _, args: (args[0], mask))


def pool_in_last_layer(base_model: Any, batch: PackedBatch) -> AbstractContextManager[object]:
    """Reduce the hidden states to (sequence_capacity, 1, hidden_size) inside the last layer.

    The rest of that layer then runs on one token per sequence, and the model's own pooler and head
    see what they would in a padded batch.
    """
    config = base_model.config
    layout, name, *_ = get_architecture(config)
    module = base_model.get_submodule(str(name).format(last=config.num_hidden_layers - 1))
    if name == _BERT_ATTENTION:
        return _attend_from_first_tokens(module, batch)
    if getattr(config, "classifier_pooling", None) == "mean":
        return module.register_forward_hook(lambda _, args, x: batch.mean_pool(x)[:, None])
    indices = batch.start_indices
    if layout is Layout.SHARED_ROWS:
        assert batch.rows is not None
        indices = batch.rows.slot_indices[indices]
    return module.register_forward_pre_hook(
        lambda _, args: tuple(x.flatten(0, 1).index_select(0, indices)[:, None] for x in args)
    )


@contextmanager
def _attend_from_first_tokens(attention: Any, batch: PackedBatch) -> Iterator[None]:
    """Make a BERT attention block compute queries only for each sequence's first token.

    This is the one forward pass that is replaced. It makes a step of BERT-Tiny about 7% faster.
    """

    def forward(hidden_states: Tensor, *_: object, **__: object) -> tuple[Tensor, None]:
        projections = attention.self
        first_states = hidden_states.index_select(1, batch.start_indices)
        q, k, v = (
            x.unflatten(-1, (-1, projections.attention_head_size))
            for x in (
                projections.query(first_states),
                projections.key(hidden_states),
                projections.value(hidden_states),
            )
        )
        sequence_ids = torch.arange(q.shape[1], device=q.device)[:, None]
        mask = (sequence_ids == batch.sequence_ids) | (batch.lengths == 0)[:, None]
        output = compute_attention(q, k, v, AttentionMask(False, mask[None]), projections.scaling)
        return attention.output(
            output.flatten(2).transpose(0, 1), first_states.transpose(0, 1)
        ), None

    attention.forward = forward
    try:
        yield
    finally:
        del attention.forward
