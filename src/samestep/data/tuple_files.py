"""Read the rows of a table that an embedding is learnt from, and leave out the others."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from samestep.data.cache import Cache
from samestep.data.files import contents
from samestep.data.fingerprint import build_embedding_table_key
from samestep.data.labelled_files import Example, label_name, read_texts
from samestep.data.labels import number
from samestep.data.tables import Column, has_columns
from samestep.errors import UserError

_CONDITION = re.compile(r"(.+?)(>=|<=|!=|==?)(.+)", re.DOTALL)
FILTERED, EMPTY = "data.where", "an empty text"


class Condition(NamedTuple):
    """As in `label=entailment`, `3=1`, `genre!=news|forum` or `score>=4`."""

    column: Column
    relation: str
    value: str

    @classmethod
    def parse(cls, text: str) -> Condition:
        found = _CONDITION.fullmatch(text)
        if not found or (found[2] in ("<=", ">=") and number(found[3]) is None):
            raise ValueError(
                f"data.where={text} is not a condition; write COLUMN=VALUE, COLUMN!=VALUE, "
                "COLUMN>=NUMBER or COLUMN<=NUMBER"
            )
        column = found[1].strip()
        return cls(int(column) if column.isdecimal() else column, found[2], found[3])

    def holds(self, cell: str, place: str) -> bool:
        if self.relation not in ("<=", ">="):
            return (_plain(cell) in map(_plain, self.value.split("|"))) != (self.relation == "!=")
        if (value := number(cell)) is None:
            raise UserError(f"{place} has {cell[:40]!r} where data.where needs a number; mend it.")
        return value >= float(self.value) if self.relation == ">=" else value <= float(self.value)


@dataclass(frozen=True)
class TupleTable:
    file: Path
    encoding: str
    texts: tuple[Column, ...]
    label: Column | None
    where: Condition | None
    header: bool

    def build_cache_key(self, cache: Cache) -> dict[str, object]:
        where = self.where
        return build_embedding_table_key(
            contents([self.file], cache),
            encoding=self.encoding,
            text_columns=self.texts,
            label_column=self.label,
            condition=(where.column, where.relation, where.value) if where else None,
            has_header=self.header,
        )

    def read(self) -> Iterator[Example]:
        return (example for example, fault, _ in self.judged() if not fault)

    def judged(self) -> Iterator[tuple[Example, str | None, str]]:
        """Every row, why it is left out if it is, and what it has for the condition."""
        others = {"data.label": self.label, "data.where": self.where.column if self.where else None}
        for place, cells in read_texts(self.file, self.texts, others, self.encoding, self.header):
            tested = cells.pop() if self.where else ""
            label = "" if self.label is None else _plain(cells.pop())
            fault = None if all(map(str.strip, cells)) else EMPTY
            if self.where and not self.where.holds(tested, place):
                fault = FILTERED
            yield Example(place, cells, label), fault, tested

    def fits(self) -> bool:
        return has_columns(self.judged())


def _plain(cell: str) -> str:
    return label_name(cell).casefold()
