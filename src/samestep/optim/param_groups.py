"""Assign each parameter a role from the module that owns it, and build the optimizer's groups."""

import sys
from collections import defaultdict
from collections.abc import Mapping
from enum import StrEnum, auto
from typing import Any

from torch import nn

from samestep.settings import OptimSettings


class Role(StrEnum):
    """Checkpoints store these values, so that a resumed run keeps its assignment."""

    HIDDEN = auto()  # A weight matrix of shape (out_features, in_features).
    HIDDEN_TRANSPOSED = auto()  # One of shape (in_features, out_features), as in GPT-2.
    EMBEDDING = auto()
    SPARSE_EMBEDDING = auto()
    HEAD = auto()  # The output layer, and any embedding that is tied to it.
    OTHER = auto()  # Biases, gains and convolution kernels.


def assign_roles(model: nn.Module) -> dict[str, str]:
    """Return the role of each trainable parameter, by name."""
    head_parameters = {p for head in _find_heads(model) for p in head.parameters()}
    # Without transformers imported, no module can be one of its `Conv1D`s.
    transposed_type = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", ())
    roles: dict[str, str] = {}
    for name, parameter in model.named_parameters():
        module = model.get_submodule(name.rpartition(".")[0])
        if not parameter.requires_grad:
            continue
        if parameter in head_parameters:
            roles[name] = Role.HEAD
        elif isinstance(module, nn.Embedding | nn.EmbeddingBag):
            roles[name] = Role.SPARSE_EMBEDDING if module.sparse else Role.EMBEDDING
        elif parameter.ndim == 2:
            is_transposed = isinstance(module, transposed_type)
            roles[name] = Role.HIDDEN_TRANSPOSED if is_transposed else Role.HIDDEN
        else:
            roles[name] = Role.OTHER
    return roles


def _find_heads(model: nn.Module) -> list[nn.Module]:
    """Return the output layers that modules declare through `get_output_embeddings`.

    Among linear layers outside such modules and outside any `nn.ModuleList`, the head is the last
    one that projects to an embedding's vocabulary, or else the last one.
    """
    heads: list[nn.Module] = []
    candidates: list[nn.Linear] = []

    def visit(module: nn.Module) -> None:
        if callable(get_head := getattr(module, "get_output_embeddings", None)):
            if (head := get_head()) is not None:
                heads.append(head)
        elif isinstance(module, nn.Linear):
            candidates.append(module)
        elif not isinstance(module, nn.ModuleList):
            for child in module.children():
                visit(child)

    visit(model)
    vocab_sizes = {m.num_embeddings for m in model.modules() if isinstance(m, nn.Embedding)}
    projections = [linear for linear in candidates if linear.out_features in vocab_sizes]
    return [*heads, *(projections or candidates)[-1:]]


def build_param_groups(
    model: nn.Module, roles: Mapping[str, str], config: OptimSettings
) -> list[dict[str, Any]]:
    """Return one parameter group of `MuonAdamW` for each role that occurs in `roles`."""
    vocabulary_decay = config.vocabulary_decay_ratio
    options = {  # The algorithm, and the learning rate and decay relative to hidden matrices.
        Role.HIDDEN: (config.kind, 1, 1),
        Role.HIDDEN_TRANSPOSED: (config.kind, 1, 1),
        Role.EMBEDDING: ("adamw", config.embedding_lr_ratio, vocabulary_decay),
        Role.SPARSE_EMBEDDING: ("sparse_adam", config.embedding_lr_ratio, 0),
        Role.HEAD: ("adamw", config.head_lr_ratio, vocabulary_decay),
        Role.OTHER: ("adamw", config.head_lr_ratio, 0),
    }
    named_parameters = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            named_parameters[roles[name]].append((name, parameter))
    return [
        {
            "params": named_parameters[role],
            "role": role.value,
            "algorithm": algorithm,
            "transposed": role is Role.HIDDEN_TRANSPOSED,
            "lr": config.lr * lr_ratio,
            # The optimizer multiplies the decay by the group's learning rate.
            "weight_decay": config.weight_decay * decay_ratio / lr_ratio,
            "betas": config.betas,
            "momentum": config.momentum,
        }
        for role, (algorithm, lr_ratio, decay_ratio) in options.items()
        if role in named_parameters
    ]
