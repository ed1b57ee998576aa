"""The configuration as a plain tree: check it, and make objects of its parts."""

import difflib
import json
import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from samestep import own_code
from samestep.data.remote import is_folder, is_url
from samestep.errors import UserError
from samestep.keys import PATH_KEYS, SPLIT_KEYS, plain_key
from samestep.settings import RunSettings, Settings

Tree = dict[str, Any]

LIMITS = ("trainer.max_steps", "trainer.max_epochs", "trainer.max_minutes")
BATCH_SIZE, MAX_TOKENS = "loader.batch_size", "loader.max_tokens"
TOKEN_BUDGET = "samestep.data.samplers.TokenBudget"
ROUNDING = ["trainer.device", "trainer.precision", "trainer.compile"]
# These may differ between machines. The fingerprint says whether the paths hold the same data.
OF_THE_MACHINE = {
    *PATH_KEYS,
    *SPLIT_KEYS,
    *(
        f"loader.{k}"
        for k in ("num_workers", "pin_memory", "persistent_workers", "prefetch_factor")
    ),
    *ROUNDING,
}
ENDS = {*LIMITS, "trainer.patience"}
# These may differ between launches. Any other key alters the steps.
OF_THE_LAUNCH = (OF_THE_MACHINE - {"init_from"}) | {
    *ENDS,
    *(f"loader.{k}" for k in ("eval_batch_size", "micro_batches")),
    *(f"trainer.{k}" for k in ("log_every", "eval_every", "keep_checkpoints", "profile")),
    *(f"trainer.checkpoint_{k}" for k in ("every", "minutes")),
    "trainer.cuda_graphs",
}
# Each key with a `_target_`, and the part of this package that may supply it.
_HOMES = {
    "data": "samestep.data.sources",
    "data.objective": "samestep.tasks",
    "sampler": "samestep.data.samplers",
    "model": "samestep.models",
}
CUSTOM = "samestep.data.sources.custom.CustomSource"
_OF_CUSTOM = ("data.dataset._target_", "data.collate_fn")


def may_alter_a_result(key: str) -> bool:
    return plain_key(key) not in OF_THE_LAUNCH - ENDS


def get(tree: Tree, key: str) -> Any:
    """The value at a dotted key, or None."""
    node: Any = tree
    for name in key.split("."):
        node = node.get(name) if isinstance(node, dict) else None
    return node


def put(tree: Tree, key: str, value: object) -> None:
    parent, _, name = key.rpartition(".")
    node = get(tree, parent) if parent else tree
    if not isinstance(node, dict):
        raise UserError(f"Unknown key {key}; check its spelling.")
    node[name] = value


def flatten(tree: Tree, prefix: str = "") -> dict[str, Any]:
    """The values by dotted key."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        flat |= flatten(value, f"{key}.") if isinstance(value, dict) else {key: value}
    return flat


def typed_form(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def make_paths_absolute(tree: Tree, base: str = "") -> None:
    """So that a run can be opened from any folder. `base` stands for the present one."""
    for key in PATH_KEYS + SPLIT_KEYS:
        if isinstance(value := get(tree, key), str) and not is_url(value):
            if not value:
                raise UserError(f"{key} is empty; add {key}=PATH.")
            value = os.path.expanduser(value)
            if key in SPLIT_KEYS and is_folder(str(get(tree, "data.path"))):
                put(tree, key, value)
            elif is_url(base) and not os.path.isabs(value):
                put(tree, key, f"{base.rstrip('/')}/{value}")
            else:
                put(tree, key, str(Path(base, value).absolute()))
    if get(tree, "data.path") is None:  # or else they stay relative to that, which may move
        for source in _sources(tree):
            make_paths_absolute(source)


def _sources(tree: Tree) -> list[Tree]:
    """Those of a mixture, each in the place of `data`."""
    found = get(tree, "data.sources")
    return [{"data": source} for source in found.values()] if isinstance(found, dict) else []


def check(tree: Tree) -> None:
    """Refuse a bad key before any slow work. Nulls pass, since the data may yet fill them."""
    _validate(RunSettings, tree, "", allow_null=True)
    if folder := tree.get("code_dir"):
        own_code.look_in(folder)
    if get(tree, MAX_TOKENS) and _counts_rows(get(tree, "sampler._target_")):
        raise UserError(f"{MAX_TOKENS} needs sampler=token_budget; this one takes {BATCH_SIZE}.")
    for key in ("data", "sampler", "model"):
        if key == "sampler" and get(tree, "sampler._target_") is None:
            continue
        target, values = target_of(tree, key)
        if isinstance(target, type) and issubclass(target, Settings):
            _validate(target, values, f"{key}.", allow_null=True)


def _counts_rows(sampler: object) -> bool:
    return str(sampler).startswith(_HOMES["sampler"]) and sampler != TOKEN_BUDGET


def parse[S: Settings](schema: type[S], values: object, prefix: str = "") -> S:
    settings = _validate(schema, values, prefix, allow_null=False)
    assert settings is not None
    return settings


def instantiate(tree: Tree, key: str) -> Any:
    """Call the `_target_` at `key` with the keys beside it."""
    target, values = target_of(tree, key)
    if isinstance(target, type) and issubclass(target, Settings):
        return parse(target, values, f"{key}.")
    return own_code.call(target, key, **values)


def target_of(tree: Tree, key: str) -> tuple[Any, Tree]:
    """The `_target_` at `key`, imported, and its arguments."""
    target = own_code.find(str(get(tree, f"{key}._target_")), f"{key}._target_")
    values = get(tree, key).items()
    return target, {k: v for k, v in values if k != "_target_" and f"{key}.{k}" not in _HOMES}


def refuse_foreign_code(tree: Tree, keys: Collection[str] = _HOMES) -> None:
    """Let a stored configuration name only this package's own components."""
    for source in _sources(tree) if "data" in keys else ():
        refuse_foreign_code(source, ["data"])
    for key in keys:
        name = str(get(tree, f"{key}._target_"))
        if name == CUSTOM:
            if key == "data" and has_given_data(tree) and not get(tree, "data.collate_fn"):
                continue
            name = str(get(tree, _OF_CUSTOM[0]) or "a data set of its own")
        module = name.rpartition(".")[0]
        # A module also exposes all that it imports, so the name alone proves nothing.
        if name.startswith(f"{_HOMES[key]}.") and get(tree, f"{key}._target_") != CUSTOM:
            target = target_of(tree, key)[0]
            if isinstance(target, type) and target.__module__ == module:
                continue
        raise UserError(
            f"This run's {key} is {name}, and opening it would run that code; "
            "add trust_code=true if you trust it."
        )


def has_given_data(tree: Tree) -> bool:
    """Whether its data sets are objects that a Python program passes."""
    return get(tree, "data.dataset") == {"_target_": None}


def find_code_dir(tree: Tree, folders: Iterable[str]) -> None:
    """The run keeps where the user's modules are, so that it can be opened from anywhere."""
    if tree.get("code_dir") is None:
        keys = (*(f"{key}._target_" for key in _HOMES), *_OF_CUSTOM)
        names = [str(name) for key in keys if (name := get(tree, key))]
        tree["code_dir"] = own_code.folder_of(names, folders)


def names_foreign_code(tree: Tree) -> bool:
    try:
        refuse_foreign_code(tree)
    except UserError:
        return True
    return False


def unknown_key(key: str, known: Iterable[str]) -> UserError:
    close = difflib.get_close_matches(key, list(known), n=1)
    advice = f"did you mean {close[0]}?" if close else "--help says which there are."
    return UserError(f"Unknown key {key}; {advice}")


def _validate[S: Settings](
    schema: type[S], values: object, prefix: str, allow_null: bool
) -> S | None:
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        faults = error.errors()
    for fault in sorted(faults, key=lambda fault: fault["type"] != "extra_forbidden"):
        key = prefix + ".".join(part for part in map(str, fault["loc"]) if part.isidentifier())
        if fault["type"] == "extra_forbidden":
            raise unknown_key(key, (prefix + name for name in _keys(schema)))
        if fault["type"] == "value_error":  # one of our own sentences
            raise UserError(f"{fault['ctx']['error']}.")
        if fault["type"] == "missing":
            raise UserError(f"{key} is missing; add {key}=VALUE.")
        if not (allow_null and fault["input"] is None):
            expected = fault["msg"].replace("Input", "it", 1)
            if fault["type"] == "string_type" and isinstance(fault["input"], int | float):
                expected += "; in YAML, put quotes around a text such as no or 2024"
            raise UserError(f"{key}={fault['input']} is not valid: {expected}.")
    return None


def _keys(schema: type[Settings]) -> list[str]:
    keys = []
    for name, field in schema.model_fields.items():
        inner = field.annotation
        nested = isinstance(inner, type) and issubclass(inner, Settings)
        keys += [f"{name}.{key}" for key in _keys(inner)] if nested else [name]  # type: ignore[arg-type]
    return keys
