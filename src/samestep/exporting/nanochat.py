"""Our language model as transformers' `NanoChatForCausalLM`. Writing it needs no transformers."""

from typing import Any

from torch import Tensor

from samestep.models.causal_lm import CausalLM
from samestep.models.ops import NORM_EPS


def configuration(model: CausalLM, context: int, end_id: int | None) -> dict[str, Any]:
    vocab_size, width = model.embedding.weight.shape
    heads = width // model.config.head_dim
    return {
        "architectures": ["NanoChatForCausalLM"],
        "model_type": "nanochat",
        "dtype": "float32",
        "vocab_size": vocab_size,
        "hidden_size": width,
        "intermediate_size": len(model.get_parameter("stack.blocks.0.up.weight")),
        "num_hidden_layers": len(model.stack.blocks),
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "max_position_embeddings": context,
        "rope_parameters": {"rope_type": "default", "rope_theta": float(model.config.rope_base)},
        "rms_norm_eps": NORM_EPS,
        "final_logit_softcapping": None,
        "tie_word_embeddings": False,
        "bos_token_id": end_id,
        "eos_token_id": end_id,
        "pad_token_id": None,  # or its embedding would no longer learn
    }


_NAMES = {
    "embedding": "model.embed_tokens",
    "head": "lm_head",
    "stack.blocks": "model.layers",
    **{f"attention.{name}.": f"self_attn.{name[0]}_proj." for name in ("q", "k", "v", "out")},
    ".up.": ".mlp.fc1.",
    ".down.": ".mlp.fc2.",
}


def weights(model: CausalLM) -> dict[str, Tensor]:
    renamed = {}
    for name, weight in model.state_dict().items():
        if name.endswith((".q.weight", ".k.weight")):
            # We turn neighbouring channels, and NanoChat turns a head's first half with its second.
            pairs = weight.unflatten(0, (-1, model.config.head_dim // 2, 2))
            weight = pairs.transpose(1, 2).flatten(0, 2)
        for ours, theirs in _NAMES.items():
            name = name.replace(ours, theirs)
        renamed[name] = weight.contiguous()
    return renamed
