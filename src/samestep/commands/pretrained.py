"""What `model=pretrained` brings to a run: its configuration, its tokenizer and its optimiser."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from samestep import config
from samestep.commands.start import Start
from samestep.config import Tree
from samestep.data.tokenizer import Tokenizer
from samestep.errors import UserError
from samestep.models.pretrained import Pretrained


def _model(tree: Tree) -> Pretrained | None:
    is_pretrained = config.target_of(tree, "model")[0] is Pretrained
    return config.instantiate(tree, "model") if is_pretrained else None


def with_its_tokenizer(start: Start, typed: Mapping[str, str]) -> Start:
    """Also puts the model's configuration into the tree. An earlier run has both already."""
    tree = start.tree
    if (model := _model(tree)) is None or start.tokenizer:
        return start
    tree["model"]["config"] = model.config or model.read_config()
    if config.get(tree, "tokenizer.name") not in (None, model.name):
        return start
    if typed.get("tokenizer", "pretrained") != "pretrained":
        raise UserError("model=pretrained brings its own tokenizer; leave out tokenizer=.")
    tree["tokenizer"] = {"kind": "pretrained", "name": model.name}
    return replace(start, tokenizer=Tokenizer(config.instantiate(tree, "model").read_tokenizer()))


def fine_tuning(tree: Tree, recipe: Mapping[str, Any], keeps_kind: bool) -> Mapping[str, Any]:
    """The data's recipe, or for a pretrained model the one that replaces it."""
    if (model := _model(tree)) is None:
        return recipe
    return model.get_fine_tuning_defaults(
        recipe, config.get(tree, "optim.kind") if keeps_kind else "adamw"
    )
