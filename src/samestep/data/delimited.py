"""The cells of a CSV or TSV file, whose separator and quoting are found from its content."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

from samestep.data.decoding import LONGEST_RECORD, read_lines, whole_lines
from samestep.data.files import format_of
from samestep.errors import UserError

Cells = Iterator[tuple[int, list[str]]]  # each row, after the number of its first line

_SEPARATORS = ",;\t|"
_LOOK_AT, _LOOK_INTO = 200, 200_000  # lines and characters of each, to find the separator
# The cells that get quotes: from pandas, from Excel, from R, and from those that quote all.
_QUOTING_STYLES = [r'["\t\r\n]', r'["\t\r\n,]', r"[^\d.\-]|^$", r""]


def separator_of(path: Path, encoding: str, wanted: Collection[str | int]) -> str:
    """The one that gives the most rows an equal number of cells, two or more.

    Commas alone do not make prose a table. The file's name must say so, or the `wanted` columns.
    """
    top = islice(read_lines(path, encoding), _LOOK_AT)
    lines = [line[:_LOOK_INTO].replace("\r", " ") for line in top if line.strip()]
    if format_of(path) != ".csv" and any("\t" in line for line in lines):
        return "\t"
    csv.field_size_limit(LONGEST_RECORD)
    rows = {s: [row for row in csv.reader(lines, delimiter=s) if len(row) > 1] for s in _SEPARATORS}
    agreement = {s: max(Counter(map(len, rows[s])).values(), default=0) for s in rows}
    # Text holds commas more often than the others, so where two fit, the comma is not it.
    found = max(reversed(_SEPARATORS), key=agreement.__getitem__)
    names = {column.strip().casefold() for column in wanted if isinstance(column, str)}
    is_named = any(cell.strip().casefold() in names for row in rows[found][:2] for cell in row)
    is_table = format_of(path) in (".csv", ".tsv") or len(wanted) > 1 or is_named
    own = "," if format_of(path) == ".csv" else "\t"
    return found if is_table and 2 * agreement[found] >= len(lines) > 0 else own


def read_cells(path: Path, separator: str, encoding: str, may_quote: bool) -> Cells:
    if separator == "\t" and not (may_quote and _is_quoted(path, encoding)):
        return enumerate((line.split("\t") for line in read_lines(path, encoding)), 1)
    return ((number, cells) for number, cells, _ in _parsed(path, separator, encoding))


def _parsed(path: Path, separator: str, encoding: str) -> Iterator[tuple[int, list[str], str]]:
    """Each row's line number, its cells, and its text as it stands in the file."""
    csv.field_size_limit(LONGEST_RECORD)
    taken: list[str] = []

    def lines() -> Iterator[str]:
        for line in whole_lines(path, encoding, ""):
            taken.append(line)
            yield line

    number = 1
    try:
        for cells in csv.reader(lines(), delimiter=separator, strict=True):
            yield number, cells, "".join(taken).rstrip("\r\n")
            number += len(taken)
            taken.clear()
    except csv.Error as error:
        raise UserError(
            f"{path}, line {number} has a quote that does not close its cell ({error}); "
            "mend it, or save the file with tabs between its columns."
        ) from error


def _is_quoted(path: Path, encoding: str) -> bool:
    """Most tab-separated files hold quotes as text, and reading those as CSV merges their rows.

    So quotes are taken off only if the whole file is just what a CSV writer would have written.
    """
    if not any('"' in line for line in read_lines(path, encoding)):
        return False
    styles = list(map(re.compile, _QUOTING_STYLES))
    try:
        for _, cells, text in _parsed(path, "\t", encoding):
            if any("\t" in cell and "\n" in cell for cell in cells):
                return False  # rows between two stray quotes
            if sum(map(bool, cells)) > 1 or '"' in text:  # a title may have been added by hand
                styles = [style for style in styles if _written(cells, style) == text]
            if not styles:
                return False
    except UserError:
        return False
    return True


def _written(cells: list[str], needs_quotes: re.Pattern[str]) -> str:
    quoted = ('"' + c.replace('"', '""') + '"' if needs_quotes.search(c) else c for c in cells)
    return "\t".join(quoted)
