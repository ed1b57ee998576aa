"""Atomic file writes: a kill, a full disk or a power failure leaves the old or the new content."""

import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from samestep.errors import UserError

_TEMPORARY_NAME = re.compile(r"\.samestep-[0-9a-f]{32}\.tmp")


@contextmanager
def atomic_write(path: Path, error_type: type[Exception] = OSError) -> Iterator[Path]:
    """Yield a temporary path to write, and rename it to `path` when the block succeeds.

    The temporary file is in a uniquely named directory beside `path`, which also contains any
    temporary files of the writer itself. `error_type` is what the writer raises for I/O errors.
    """
    temporary_directory = path.parent / f".samestep-{uuid.uuid4().hex}.tmp"
    temporary_path = temporary_directory / path.name
    try:
        temporary_directory.mkdir()
        yield temporary_path
        _fsync_path(temporary_path)
        temporary_path.replace(path)
        _fsync_path(path.parent)
    except (OSError, error_type) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"{path} could not be written ({reason}).") from error
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)


def remove_temporary_files(directory: Path) -> None:
    """Delete what killed atomic writes left in `directory`. The caller must hold its lock."""
    for path in directory.glob(".samestep-*"):
        if _TEMPORARY_NAME.fullmatch(path.name):
            shutil.rmtree(path, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, in UTF-8."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, values: object) -> None:
    """Write `values` to `path` atomically, as indented JSON."""
    write_text(path, json.dumps(values, indent=2) + "\n")


def copy_directory_permissions(file: Path, directory: Path) -> None:
    """Give `file` the read and write permissions of `directory`; safetensors uses mode 0600."""
    file.chmod(directory.stat().st_mode & 0o666)


def _fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
