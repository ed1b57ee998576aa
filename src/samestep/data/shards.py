"""Find the shards of a stream, and sample them, without reading them through."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np

from samestep.data import remote, text
from samestep.data.cache import Facts
from samestep.data.files import (
    data_among,
    describe,
    expand,
    not_among,
    only_held_out,
    split_by_name,
    training_path,
    unread_note,
)
from samestep.data.fingerprint import digest
from samestep.data.remote import File, Remote, is_folder, is_url
from samestep.errors import UserError

_SAMPLE = 10_000_000  # characters, for the tokenizer and the splits that are held out
_SAMPLED_SHARDS = 8  # or more, where they are small
_ASKED_AT_ONCE = 16


def find_shards(path: str | None, named: dict[str, str]) -> tuple[dict[str, list[File]], list[str]]:
    """As `find_splits`, for URLs too. Files are told apart by their places, not their content.

    A file that a key names is set aside first, so its name says nothing of the others' splits.
    """
    splits = {s: _list(_inside(path, name), f"data.{s}")[0] for s, name in named.items()}
    notes = []
    if "train" not in splits:
        files, others = _list(path := training_path(path, named), "data.path")
        free = {_place(file): file for file in not_among(files, splits.values(), _place)}
        if not (by_name := {_name(file): file for file in free.values()}):
            raise only_held_out(remote.shown(path))
        for split, names in split_by_name(list(by_name), False).items():
            splits.setdefault(split, [by_name[name] for name in names])
        notes = unread_note(files + others, splits.values(), _place)
    training = set(map(_place, splits["train"]))
    for split in splits.keys() - {"train"}:
        if both := [file for file in splits[split] if _place(file) in training]:
            raise UserError(f"{both[0]} is in both data.train and data.{split}; choose one.")
    return splits, notes


def _inside(path: str | None, name: str) -> str:
    if path is None or is_url(name) or Path(name).is_absolute() or not is_folder(path):
        return name
    return f"{path.rstrip('/')}/{name}"


def _list(pattern: str, key: str) -> tuple[list[File], list[File]]:
    """Its files, and those of a folder that it passes over."""
    if not is_url(pattern):
        files, others = expand(Path(pattern), key, text.FORMATS)
        return [*files], [*others]
    found = {_name(file): file for file in remote.expand(pattern)}
    if names := data_among(list(found), text.FORMATS) if pattern.endswith("/") else list(found):
        return [found.pop(name) for name in names], [*found.values()]
    raise UserError(
        f"{key}={remote.shown(pattern)} matches no file; "
        "where a server lists none, give a range such as part-{00..15}.jsonl."
    )


def _name(file: File) -> Path:
    """What may tell its split. That of a link is its own, not its target's."""
    if isinstance(file, Path):
        return file
    return Path("/", digest(urlsplit(file.url).query), *file.path.parts[1:])


def _place(file: File) -> Path:
    """What tells it from the others."""
    return file.resolve() if isinstance(file, Path) else _name(file)


def sizes_and_versions(files: Sequence[File]) -> list[tuple[int | None, list[str]]]:
    def ask(file: File) -> tuple[int | None, list[str]]:
        if isinstance(file, Remote):
            return file.size_and_version()
        facts = file.stat()
        return facts.st_size, [str(facts.st_mtime_ns), str(facts.st_ctime_ns)]

    with ThreadPoolExecutor(_ASKED_AT_ONCE) as threads:
        return list(threads.map(ask, files))


def write_heads(
    folder: Path,
    shards: Sequence[File],
    read: Callable[[File], Iterator[str]],
    shares: dict[str, float],
) -> Facts:
    """Sample the starts of some shards, and cut each into the splits of `shares`, and "train".

    Each split becomes a JSON Lines file. The facts have what was held out of each shard.
    """
    held_out, left, characters = [0] * len(shards), _SAMPLE, dict.fromkeys([*shares, "train"], 0)
    most = math.ceil(_SAMPLE / min(len(shards), _SAMPLED_SHARDS))
    with ExitStack() as files:
        splits = {s: files.enter_context((folder / f"{s}.jsonl").open("w")) for s in characters}
        # Multiples of the golden ratio spread evenly, however few are taken.
        for shard in np.argsort(np.arange(len(shards)) * 0.6180339887 % 1, kind="stable").tolist():
            head = list(text.between(read(shards[shard]), 0, min(most, left)))
            size, start = sum(map(len, head)), 0
            for split, file in splits.items():
                stop = start + int(size * shares[split]) if split in shares else size
                for document in filter(str.strip, text.joined(text.between(head, start, stop))):
                    print(json.dumps({"text": document}), file=file)
                    characters[split] += len(document)
                held_out[shard], start = start, stop
            if not (left := left - size):
                break
    if not characters["train"]:
        raise UserError(f"There is no text in {describe(shards)}; name files that have some.")
    return {"held_out": held_out, "characters": characters}
