"""Open a text file, compressed or not, and say what is wrong with one that is not text."""

import bz2
import gzip
import io
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from compression import zstd
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath
from typing import Any, BinaryIO, TextIO

from samestep.data.remote import File
from samestep.errors import UserError

_OPENERS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": zstd.open,
}
COMPRESSED = tuple(_OPENERS)
_NOT_TEXT = {
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".numbers"), "save it as CSV"),
    **dict.fromkeys((".docx", ".doc", ".odt", ".pdf", ".epub"), "save it as plain text"),
    **dict.fromkeys((".zip", ".tar", ".tgz", ".7z", ".rar"), "unpack it"),
}
LONGEST_RECORD = 50_000_000  # characters, of a line or a cell. Running text has no such limit


@dataclass(frozen=True)
class Pipe:
    """Text that can be read only once."""

    path: Path | None  # None is standard input
    name = ""

    def open(self, mode: str) -> BinaryIO:
        return self.path.open("rb") if self.path else sys.stdin.buffer

    def __str__(self) -> str:
        return str(self.path or "standard input")


@contextmanager
def open_text(path: File | Pipe, encoding: str, newline: str | None = None) -> Iterator[TextIO]:
    if (suffix := PurePath(path.name).suffix.lower()) in _NOT_TEXT:
        raise UserError(f"{path} is not a text file; {_NOT_TEXT[suffix]}.")
    unpack = _OPENERS.get(suffix, lambda file: file)
    try:
        with path.open("rb") as raw, io.TextIOWrapper(unpack(raw), encoding, None, newline) as file:
            yield file
    except UnicodeError as error:
        raise UserError(
            f"{path} is not {encoding.removesuffix('-sig')} text; set data.encoding to what it was "
            "saved in, such as cp1252 or utf-16."
        ) from error
    except (OSError, EOFError, lzma.LZMAError, zlib.error, zstd.ZstdError) as error:
        raise UserError(
            f"{path} cannot be read ({error}); replace it with a whole copy."
        ) from error


def checked(text: str, path: File | Pipe) -> str:
    if "\0" in text:
        raise UserError(
            f"{path} holds NUL bytes, so it is not text; if it is UTF-16, set data.encoding=utf-16."
        )
    return text


def whole_lines(path: File | Pipe, encoding: str, newline: str | None) -> Iterator[str]:
    """With their ends. `newline` is that of `open`."""
    with open_text(path, encoding, newline) as file:
        for number, line in enumerate(iter(partial(file.readline, LONGEST_RECORD + 1), ""), 1):
            if len(checked(line, path)) > LONGEST_RECORD:
                raise UserError(
                    f"{path}, line {number} has over {LONGEST_RECORD:,} characters, the most for "
                    "one record; check that each record is on a line of its own."
                )
            yield line


def read_lines(path: Path | Pipe, encoding: str) -> Iterator[str]:
    """The lines without their ends. U+2028 ends none, and CR only in a file that has no LF."""
    for number, line in enumerate(whole_lines(path, encoding, "\n")):
        text = line.removesuffix("\n").removesuffix("\r")
        yield from (text,) if number or line.endswith("\n") else text.split("\r")
