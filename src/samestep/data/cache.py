"""Build something once, and find it again by what it was made from."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock

from samestep.data.fingerprint import build_entry_id, digest

# Raise it whenever the same inputs would be stored differently. No fingerprint depends on it.
FORMAT = 1
_MANIFEST = "manifest.json"
_ENTRY = re.compile(
    r"(size|tokenizer|tokens|sample|index|pairs|labelled|texts|heads|copy)-[0-9a-f]{32}"
    r"(-v\d+)?(\.draft)?"
)

Facts = dict[str, Any]


def text_hash(text: str) -> int:
    """64 bits that stand for a text, and are never zero."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) or 1


def is_entry(folder: Path) -> bool:
    """By its name, in any cache."""
    return bool(_ENTRY.fullmatch(folder.name))


@dataclass(frozen=True)
class Cache:
    """A folder of entries. Any number of processes may ask for the same entry at once."""

    root: Path
    hashes: dict[Path, str] = field(default_factory=dict)  # of each file that it was asked about

    @classmethod
    def at(cls, folder: str | None) -> Cache:
        default = os.getenv("SAMESTEP_CACHE") or "~/.cache/samestep"
        return cls(Path(folder or default).expanduser().absolute())

    def content_hash(self, path: Path) -> str:
        """The hash of a file's bytes. Sizes and modification times can hide an edit."""
        if path not in self.hashes:
            self.hashes[path] = _file_hash(path)
        return self.hashes[path]

    def entry(self, kind: str, key: object, build: Callable[[Path], Facts]) -> tuple[Path, Facts]:
        """The folder for `key`, and the facts that `build(folder)` returned when it filled it.

        One process builds, under a lock, and publishes by renaming. So a builder that is killed
        leaves nothing that could be taken for an entry.
        """
        format_suffix = f"-v{FORMAT}" if FORMAT > 1 else ""
        folder = self.root / f"{build_entry_id(kind, key)}{format_suffix}"
        if (facts := _read(folder)) is not None:
            return folder, facts
        self.root.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if (facts := _read(folder)) is None:
                facts = _publish(folder, build)
        return folder, facts

    def sample(self, texts: dict[str, str]) -> Path:
        """A folder with these texts, under these names."""

        def write(folder: Path) -> Facts:
            for name, text in texts.items():
                (folder / name).write_text(text, encoding="utf-8")
            return {}

        return self.entry("sample", texts, write)[0]


def _file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _checksum(folder: Path, names: list[str], facts: Facts) -> str:
    return digest([json.dumps(facts), [_file_hash(folder / name) for name in names]])


def _read(folder: Path) -> Facts | None:
    """An entry's facts, or None if it is absent or damaged."""
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        is_whole = manifest["checksum"] == _checksum(folder, manifest["files"], manifest["facts"])
        return manifest["facts"] if is_whole else None
    except FileNotFoundError, ValueError, KeyError, TypeError:
        return None


def _publish(folder: Path, build: Callable[[Path], Facts]) -> Facts:
    draft = folder.with_suffix(".draft")
    for leftover in (draft, folder):
        shutil.rmtree(leftover, ignore_errors=True)
    draft.mkdir()
    try:
        facts = build(draft)
        names = sorted(file.name for file in draft.iterdir())
        manifest = {"facts": facts, "files": names, "checksum": _checksum(draft, names, facts)}
        (draft / _MANIFEST).write_text(json.dumps(manifest))
        os.rename(draft, folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return facts
