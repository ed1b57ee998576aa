"""Read texts and their labels: from the columns of a table, or with no labels from plain lines."""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from samestep.data.cache import Cache
from samestep.data.decoding import Pipe, read_lines
from samestep.data.files import contents
from samestep.data.fingerprint import build_labeled_table_key
from samestep.data.tables import (
    Column,
    MissingColumn,
    has_columns,
    is_named_as_table,
    is_table,
    read_table,
)
from samestep.errors import UserError

TEXTS = ("text", "text_pair", "negative")  # of a row, as their keys and default columns are called
_WHOLE_NUMBER = re.compile(r"(-?\d+)\.0+")  # as a table with a gap in that column writes it


class Example(NamedTuple):
    place: str
    texts: list[str]
    label: str  # empty where there is none

    def size(self) -> int:
        return sum(map(len, self.texts))


class Part(Protocol):
    """A reader of the examples in one file."""

    @property
    def file(self) -> Path: ...

    def read(self) -> Iterator[Example]: ...

    def build_cache_key(self, cache: Cache) -> dict[str, object]: ...


@dataclass(frozen=True)
class LabelledTable:
    file: Path
    encoding: str
    texts: tuple[Column, ...]
    label: Column | None
    header: bool
    may_quote: bool = True
    spellings: Mapping[str, str] = field(default_factory=dict)  # of labels, to their names
    keep_blank: bool = False
    if_missing: str | None = None  # what to advise, where no key names the columns
    schema_id: str | None = None  # identifies a fixed set of columns in the fingerprint

    def build_cache_key(self, cache: Cache) -> dict[str, object]:
        return build_labeled_table_key(
            contents([self.file], cache),
            encoding=self.encoding,
            text_columns=self.texts,
            label_column=self.label,
            has_header=self.header,
            allow_quoting=self.may_quote,
            label_aliases=self.spellings,
            keep_blank=self.keep_blank,
            schema_id=self.schema_id,
        )

    def read(self) -> Iterator[Example]:
        try:
            yield from self._read()
        except MissingColumn as fault:
            if self.if_missing:
                raise MissingColumn(f"{self.file} lacks a column; {self.if_missing}.") from fault
            raise

    def _read(self) -> Iterator[Example]:
        how = self.encoding, self.header, self.keep_blank, self.may_quote
        for place, cells in read_texts(self.file, self.texts, {"data.label": self.label}, *how):
            label = "" if self.label is None else label_name(cells.pop())
            yield Example(place, cells, self.spellings.get(label, label))

    def fits(self) -> bool:
        return has_columns(self.read())


def lines_of(file: Path | Pipe, encoding: str, count: int) -> Iterator[Example]:
    """A row of `count` texts on each line. A tab parts the two texts of a pair."""
    for number, line in enumerate(read_lines(file, encoding), 1):
        place = f"{file}, line {number}"
        texts = line.split("\t") if count > 1 and line.strip() else [line] * count
        if len(texts) != count:
            raise UserError(f"{place} is not a pair; put one tab between its two texts.")
        yield Example(place, texts, "")


def read_texts(
    file: Path, texts: Sequence[Column], others: Mapping[str, Column | None], *how: Any
) -> Iterator[tuple[str, list[str]]]:
    """Each row's place, and as text its `texts` and then those `others` that name a column."""
    columns = {f"data.{name}": column for name, column in zip(TEXTS, texts, strict=False)}
    columns |= {key: column for key, column in others.items() if column is not None}
    for place, values in read_table(file, columns, *how):
        yield place, [_text(value, place, key) for key, value in zip(columns, values, strict=True)]


def table_or_lines(table: LabelledTable) -> Iterator[Example]:
    """The input of `predict`, with a row for each line or record."""
    count, path = len(table.texts), table.file
    # Two columns of a plain text file may be a table, or just the pairs.
    if is_table(path, table.encoding, table.texts[0]):
        table = replace(table, keep_blank=True)
        if count == 1 or is_named_as_table(path) or table.fits():
            return table.read()
    return lines_of(path, table.encoding, count)


def plain_records(path: Path, count: int) -> LabelledTable:
    """See `PredictionSource.prepare_texts`."""
    return LabelledTable(path, "utf-8", TEXTS[:count], None, True, keep_blank=True)


def label_name(cell: object) -> str:
    name = unicodedata.normalize("NFC", str(cell)).strip()
    return whole[1] if (whole := _WHOLE_NUMBER.fullmatch(name)) else name


def _text(value: object, place: str, key: str) -> str:
    if isinstance(value, list | tuple | dict | bytes):
        raise UserError(f"{place} has a {type(value).__name__}, not one value; check {key}.")
    return "" if value is None or value != value else str(value)  # NaN is how pandas writes a gap
