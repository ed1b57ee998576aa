"""Take `key=value` arguments as a person types them in a shell.

Hydra's grammar rejects `données.txt`, `a (copy).txt` and `~/data`, and reads `2024_01` as a number.
So the values of keys that hold text are quoted here, before it sees them.
"""

import os
import re
from collections.abc import Iterable
from itertools import takewhile
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString

from samestep.errors import UserError
from samestep.keys import OVERRIDE, TEXT_KEYS, is_text, plain_key

_SWEEP_FLAGS = ("-m", "--multirun")
_QUOTED = re.compile(r"(['\"]).*\1", re.DOTALL)


def for_hydra(arguments: list[str], extra: list[str]) -> list[str]:
    """The overrides, quoted, then `extra` ones, then the flags: Hydra takes no flag among them."""
    sweep = any(flag in arguments for flag in _SWEEP_FLAGS)
    overrides: list[str] = []
    flags: list[str] = []
    for argument in arguments:
        if match := OVERRIDE.fullmatch(argument):
            key, value = match["key"], match["value"]
            if plain_key(key) in TEXT_KEYS and not _QUOTED.fullmatch(value):
                values = map(os.path.expanduser, value.split(",") if sweep else [value])
                value = ",".join(quote(text) if is_text(key, text) else text for text in values)
            # These keys are checked later: some are in no file, and `resume` composes none.
            sign = match["sign"] or "++" * key.startswith(("data.sources.", "data.dataset."))
            overrides.append(f"{sign}{key}={value}")
        elif flags and flags[-1].startswith("-") and flags[-1] not in _SWEEP_FLAGS:
            flags.append(argument)  # the value of a flag
        else:
            (flags if argument.startswith("-") else overrides).append(argument)
    return overrides + extra + flags


def split_config_dir(arguments: Iterable[str]) -> tuple[list[str], Path | None]:
    """The other arguments, and the folder that `--config-dir` names."""
    others, folder, rest = [], None, iter(arguments)
    for argument in rest:
        flag, _, value = argument.partition("=")
        if flag in ("--config-dir", "-cd"):
            folder = Path(value or next(rest, "")).expanduser().absolute()
            if not folder.is_dir():
                raise UserError(f"--config-dir {folder} is not a folder; check the path.")
        else:
            others.append(argument)
    return others, folder


def with_value(arguments: list[str], key: str, text: str) -> list[str]:
    """The arguments, changed to set `key` to this one text."""
    value = quote(text) if "," in text else text
    return [f"{key}={value}", *(a for a in arguments if not a.lstrip("+").startswith(f"{key}="))]


def typed_values(overrides: Iterable[str]) -> dict[str, str]:
    """A job's overrides by key, without the quotes."""
    pairs = (text.lstrip("+").partition("=")[::2] for text in overrides)
    return {key: _unquote(value) if _QUOTED.fullmatch(value) else value for key, value in pairs}


def fixed_keys(arguments: list[str]) -> set[str]:
    """The keys that a sweep's command gives one value."""
    texts = list(takewhile(OVERRIDE.fullmatch, for_hydra(arguments, [])))
    parsed = OverridesParser.create().parse_overrides(texts)
    last = {override.key_or_group: override for override in parsed}
    return {key for key, override in last.items() if not override.is_sweep_override()}


def _unquote(value: str) -> str:
    return str(OverridesParser.create().parse_override(f"key={value}").value())


def quote(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()
