"""Which value a key takes: what was typed, an experiment's, a group's, or the data's recipe's."""

from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

import yaml

from samestep.config import BATCH_SIZE, LIMITS, MAX_TOKENS, TOKEN_BUDGET, Tree, flatten, get, put
from samestep.errors import UserError


def prefer_typed(tree: Tree, typed: Mapping[str, str], conf_dir: Path) -> None:
    """Let what was typed win over an experiment, which Hydra applies after the groups."""
    if limits := typed.keys() & LIMITS:
        for key in set(LIMITS) - limits:
            put(tree, key, None)
    if "experiment" not in typed:
        return
    by_rows = BATCH_SIZE in typed or typed.get("sampler") not in (None, "auto", "token_budget")
    by_tokens = MAX_TOKENS in typed or typed.get("sampler") == "token_budget"
    for key, gives_way in ((MAX_TOKENS, by_rows), (BATCH_SIZE, by_tokens)):
        if gives_way and key not in typed:
            put(tree, key, None)
    defaults = yaml.safe_load((conf_dir / "config.yaml").read_bytes())["defaults"]
    for group in typed.keys() & {"loader", "model", "optim", "schedule"}:
        file = conf_dir / group / f"{typed[group]}.yaml"
        if {group: typed[group]} not in defaults and file.is_file():
            for key, value in option_values(file).items():
                if key not in typed:
                    put(tree, key, value)


def prefer_recipe(tree: Tree, recipe: Mapping[str, Any], typed: Container[str], file: Path) -> None:
    """Let the recipe win over a group's `file`: what still stands as it has it becomes null."""
    for key, default in option_values(file).items() if file.exists() else ():
        if key in recipe and key not in typed and get(tree, key) == default:
            put(tree, key, None)


def complete(tree: Tree, recipe: Mapping[str, Any], conf_dir: Path) -> None:
    """Fill the keys that are null from the data's recipe, in which a bare key names a group."""
    values = {}
    sampler = "token_budget" if get(tree, MAX_TOKENS) else recipe.get("sampler", "random")
    for key, value in {**recipe, "sampler": sampler}.items():
        if "." in key:
            values[key] = value
        else:
            values |= option_values(conf_dir / key / f"{value}.yaml")
    by_tokens = (get(tree, "sampler._target_") or values["sampler._target_"]) == TOKEN_BUDGET
    unwanted = {BATCH_SIZE if by_tokens and MAX_TOKENS in values else MAX_TOKENS}
    if get(tree, "sampler._target_") or get(tree, MAX_TOKENS):  # also for a mixture's sources
        unwanted.update(key for key in values if key.endswith(".sampler"))
    for rivals in (LIMITS, (BATCH_SIZE, MAX_TOKENS)):  # setting one cancels the others' defaults
        if any(get(tree, key) is not None for key in rivals):
            unwanted.update(rivals)
    unwanted.update(k for k in values if k.startswith("model.") and k[6:] not in tree["model"])
    for key, value in values.items():
        if get(tree, key) is None and key not in unwanted:
            put(tree, key, value)
    if not (get(tree, BATCH_SIZE) or get(tree, MAX_TOKENS)):
        raise UserError(f"{BATCH_SIZE} is missing; add {BATCH_SIZE}=ROWS.")


def option_values(file: Path) -> dict[str, Any]:
    """What one file of a group in conf/ sets, by dotted key."""
    values = yaml.safe_load(file.read_bytes())
    values.pop("defaults", None)
    return flatten(values, f"{file.parent.name}.")
