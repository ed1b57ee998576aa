"""Read running text, in bounded memory, from plain, compressed, JSON Lines and Parquet files."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby

from samestep.data.decoding import checked, open_text
from samestep.data.remote import File
from samestep.data.tables import has_records, read_records
from samestep.errors import UserError

# What a folder gives. A .json file in one is more often about the data than part of it.
FORMATS = (".txt", ".text", ".md", ".rst", ".tokens", ".raw", "", ".jsonl", ".ndjson", ".parquet")
PIECE = 1 << 14  # characters
END = ""  # among pieces of text, marks the boundary between two documents

# Tokenizers split words at a lone space or line break, so a cut there changes no token.
_LAST_SAFE_CUT = re.compile(r".*\S(?=[ \n]\S)", re.DOTALL)


def read_pieces(files: Iterable[File], column: str | int | None, encoding: str) -> Iterator[str]:
    """The text in pieces of about `PIECE` characters, with `END` between documents.

    A document is a text file, or the `column` of one record ("text" unless another is named).
    """
    started = False
    for path in files:
        for document in _documents(path, column, encoding):
            for number, piece in enumerate(_recut(document)):
                if started and number == 0:
                    yield END
                started = True
                yield piece


def between(pieces: Iterable[str], start: int, stop: float) -> Iterator[str]:
    """The pieces that hold characters `start` to `stop`."""
    position = 0
    for piece in pieces:
        if position >= stop:
            return
        if piece == END:
            if position > start:
                yield END
        elif position + len(piece) > start:
            yield piece[max(0, start - position) : int(min(len(piece), stop - position))]
        position += len(piece)


def joined(pieces: Iterable[str]) -> Iterator[str]:
    """The documents."""
    return ("".join(run) for is_text, run in groupby(pieces, key=bool) if is_text)


def _recut(blocks: Iterable[str]) -> Iterator[str]:
    rest = ""
    for block in blocks:
        if len(rest) >= PIECE // 2:
            safe = _LAST_SAFE_CUT.match(rest, len(rest) - PIECE // 4)
            cut = safe.end() if safe else len(rest)
            yield rest[:cut]
            rest = rest[cut:]
        rest += block
    if rest:
        yield rest


def _documents(path: File, column: str | int | None, encoding: str) -> Iterator[Iterable[str]]:
    """Each document of a file, as blocks of at most `PIECE` characters."""
    wanted = "text" if column is None else column
    if has_records(path):
        records = read_records(path, {"data.text": wanted}, encoding)
    elif column is None:
        yield _plain_blocks(path, encoding)
        return
    else:
        raise UserError(
            f"data.text={column} names a column, but {path} is not JSON Lines or Parquet; "
            "convert it, or leave data.text out to read all of it as text."
        )
    for place, (text,) in records:
        if not isinstance(text, str):
            found = "nothing" if text is None else f"a {type(text).__name__}"
            raise UserError(
                f"{place} has {found} in data.text={wanted}; mend it, or name a column of text."
            )
        yield [text[start : start + PIECE] for start in range(0, len(text), PIECE)]


def _plain_blocks(path: File, encoding: str) -> Iterator[str]:
    with open_text(path, encoding) as file:
        while block := file.read(PIECE):
            yield checked(block, path)
