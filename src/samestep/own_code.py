"""Find what a `_target_` names, and call it with the keys beside it."""

import inspect
import pkgutil
import sys
from annotationlib import Format
from collections.abc import Callable, Iterable, Mapping
from importlib.machinery import PathFinder
from typing import Any

from samestep import process
from samestep.errors import UserError


def is_ours(name: str) -> bool:
    return name.startswith("samestep.")


def folder_of(names: Iterable[str], folders: Iterable[str]) -> str | None:
    """The first of `folders` that has the module of one of these dotted names."""
    modules = [name.partition(".")[0] for name in names if not is_ours(name)]
    return next((f for f in folders if any(PathFinder.find_spec(m, [f]) for m in modules)), None)


def look_in(folder: str) -> None:
    if folder not in sys.path:
        sys.path.insert(0, folder)


def find(name: str, key: str) -> Any:
    try:
        with process.importing():
            target = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        missing = getattr(error, "name", None) == name.partition(".")[0]
        advice = "name its folder with code_dir=DIR" if missing else "check it"
        raise UserError(f"{key}={name} cannot be imported ({error}); {advice}.") from error
    if not callable(target):
        raise UserError(f"{key}={name} is not a class or a function; write it as module.Name.")
    return target


def parameters(target: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return _signature(target).parameters
    except ValueError:  # it is built in
        return {}


def _signature(target: Callable[..., Any]) -> inspect.Signature:
    """Its annotations stay unevaluated, since they may name what only a type checker imports."""
    return inspect.signature(target, annotation_format=Format.STRING)


def call(target: Callable[..., Any], key: str, /, *first: object, **values: Any) -> Any:
    """In the arguments of the user's own code, a mapping with a `_target_` is called too."""
    try:
        if parameters(target) or isinstance(target, type):
            _signature(target).bind(*first, **values)
    except TypeError as error:
        raise UserError(
            f"{key} cannot be built: {getattr(target, '__name__', target)} {_said(error)}; "
            f"its arguments are the keys of {key}, and +{key}.NAME=VALUE adds one."
        ) from error
    if not is_ours(f"{target.__module__}."):
        values = {name: _built(value, f"{key}.{name}") for name, value in values.items()}
    return target(*first, **values)


def _said(error: TypeError) -> str:
    return str(error).replace("missing", "is missing", 1).replace("too many", "got too many", 1)


def _built(value: Any, key: str) -> Any:
    if isinstance(value, list):
        return [_built(item, f"{key}.{number}") for number, item in enumerate(value)]
    if not (isinstance(value, dict) and "_target_" in value):
        return value
    values = dict(value)
    return call(find(values.pop("_target_"), f"{key}._target_"), key, **values)
