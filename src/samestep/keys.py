"""Which keys hold paths or other text, and how `key=value` is read without Hydra."""

import re
from typing import Any

import yaml

from samestep.errors import UserError

PATH_KEYS = ("run_dir", "cache_dir", "code_dir", "init_from", "data.path", "data.tokenizer_text")
SPLIT_KEYS = ("data.train", "data.valid", "data.test")
_COLUMN_KEYS = tuple(
    f"data.{name}" for name in ("text", "text_pair", "negative", "label", "source", "target")
)
_NAME_KEYS = ("model.name", "tokenizer.name", "data.source_tokenizer", "resume", "run")
_OTHER_TEXT = ("input", "output", "data.prefix", "data.where", "prompt")
TEXT_KEYS = (*PATH_KEYS, *SPLIT_KEYS, *_COLUMN_KEYS, *_NAME_KEYS, *_OTHER_TEXT)
OVERRIDE = re.compile(r"(?P<sign>[+~]*)(?P<key>\w[\w./@]*)=(?P<value>.*)", re.DOTALL)


def plain_key(key: str) -> str:
    """What a key of a mixture's source is called in a run on that source alone."""
    return re.sub(r"^data\.sources\.\w+\.", "data.", key)


def as_values(arguments: list[str]) -> dict[str, Any]:
    """For the commands that read a finished run, and need nothing of Hydra."""
    values = {}
    for argument in arguments:
        match = OVERRIDE.fullmatch(argument)
        if not match:
            raise UserError(f"Cannot read {argument!r}; write key=value, and quote any spaces.")
        key, value = match["key"], match["value"]
        try:
            values[key] = value if is_text(key, value) else yaml.safe_load(value)
        except yaml.YAMLError:
            raise UserError(f"Cannot read the value of {argument!r}; check it.") from None
    return values


def is_text(key: str, value: str) -> bool:
    key = plain_key(key)
    position = key in _COLUMN_KEYS and value.isdecimal()
    return key == "prompt" or (key in TEXT_KEYS and value != "null" and not position)
