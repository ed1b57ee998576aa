"""Read some columns of a table, in bounded memory: TSV, CSV, JSON Lines or Parquet."""

import glob
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path
from statistics import mode
from typing import Any

lazy import duckdb

from samestep.data.decoding import read_lines, whole_lines
from samestep.data.delimited import Cells, read_cells, separator_of
from samestep.data.files import format_of
from samestep.data.remote import File, on_disk
from samestep.errors import UserError
from samestep.terminal import counted

Column = str | int  # a name, or a position from 0
Columns = Mapping[str, Column]  # by the key that chose each, such as "data.source"
Records = Iterator[tuple[str, list[Any]]]  # where each row is, and its values in those columns

_FORMATS = (".tsv", ".csv", ".jsonl", ".ndjson", ".parquet")
IN_A_FOLDER = (*_FORMATS, ".txt")
_ABOVE_THE_HEADER = 20  # rows of titles, at most
_PARQUET = "read_parquet(?, hive_partitioning = false)"  # or a folder label=x would be a column
_SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can spell these; UTF-8 cannot


class MissingColumn(UserError):
    pass


def has_columns(rows: Iterator[object]) -> bool:
    """Whether a reader finds the columns that it was asked for."""
    try:
        next(rows, None)
    except MissingColumn:
        return False
    return True


def has_records(path: File) -> bool:
    """Whether its columns always have names, and its values types."""
    return format_of(path) in (".jsonl", ".ndjson", ".json", ".parquet")


def is_named_as_table(path: Path) -> bool:
    return format_of(path) in _FORMATS or has_records(path)


def is_table(path: Path, encoding: str, column: Column) -> bool:
    """By its name, by a header that has `column`, or because most of its lines hold a tab."""
    if is_named_as_table(path) or separator_of(path, encoding, [column]) != "\t":
        return True
    tabbed = Counter("\t" in line for line in read_lines(path, encoding) if line.strip())
    return tabbed[True] > tabbed[False]


def has_header(typed: bool | None, columns: Iterable[Column]) -> bool:
    return any(isinstance(column, str) for column in columns) if typed is None else typed


def read_table(
    path: Path,
    columns: Columns,
    encoding: str,
    header: bool,
    keep_blank: bool = False,
    may_quote: bool = True,
) -> Records:
    """Any other format is read as tab-separated."""
    if has_records(path):
        return read_records(path, columns, encoding)
    return _delimited(path, columns, encoding, header, keep_blank, may_quote)


def read_records(path: File, columns: Columns, encoding: str) -> Records:
    """Of a file that `has_records`."""
    if format_of(path) == ".parquet":
        return _parquet(path, columns)
    return _json_lines(path, columns, encoding)


def _delimited(
    path: Path, columns: Columns, encoding: str, header: bool, keep_blank: bool, may_quote: bool
) -> Records:
    separator = separator_of(path, encoding, columns.values())
    rows = read_cells(path, separator, encoding, may_quote)
    top = list(islice(rows, _ABOVE_THE_HEADER))
    if not (filled := [row for row in top if _filled(row[1])]) and len(top) < _ABOVE_THE_HEADER:
        return
    start, positions, width = _layout(path, iter(filled), columns, header)
    widest = max((len(cells) for _, cells in filled), default=0)
    for (key, column), position in zip(columns.items(), positions, strict=True):
        if position >= widest:
            raise MissingColumn(
                f"{path} has no column {column}, only {widest} with {separator!r} between them; "
                f"check {key}, which counts from 0."
            )
    if width is None:  # a separator in a text must not shift the cells unnoticed
        width = mode(len(cells) for _, cells in filled)
        if separator == "\t" and width > max(positions) + 1:
            width = None  # the columns that are not read may come and go
    for number, cells in chain(top, rows):
        place = f"{path}, line {number}"
        if number < start:
            continue
        if not _filled(cells):
            if keep_blank:
                yield place, [""] * len(positions)
        elif len(cells) <= max(positions):
            raise UserError(
                f"{place} has {len(cells)} of the {max(positions) + 1} columns needed; "
                "mend it or, if it is a title above a header, set data.header=true."
            )
        elif width and (_filled(cells[width:]) or (len(cells) < width and not header)):
            raise UserError(
                f"{place} has {counted(len(cells), 'column')}, not {width}; "
                f"take {separator!r} out of any text that holds it, or put that text in quotes."
            )
        else:
            yield place, [cells[position] for position in positions]


def _layout(
    path: Path, top: Cells, columns: Columns, header: bool
) -> tuple[int, list[int], int | None]:
    """The first line of data, the places of `columns`, and the header's number of cells."""
    if not header:
        for key, column in columns.items():
            if isinstance(column, str):
                raise UserError(
                    f"{key}={column} is a name, but data.header is false; use a position."
                )
        return 1, list(map(int, columns.values())), None
    faults: dict[int, MissingColumn] = {}
    for number, names in top:
        try:
            positions = [_position(names, *wanted, str(path)) for wanted in columns.items()]
        except MissingColumn as fault:
            faults.setdefault(sum(map(bool, names)), fault)
            continue
        if all(names[position].strip() for position in positions):
            return number + 1, positions, len(names)
    raise faults[max(faults)] if faults else UserError(f"{path} has no header; check data.header.")


def _filled(cells: list[str]) -> bool:
    return any(map(str.strip, cells))


def _json_lines(path: File, columns: Columns, encoding: str) -> Records:
    for number, line in enumerate(whole_lines(path, encoding, None), 1):
        if line.isspace():
            continue
        place = f"{path}, line {number}"
        try:
            record = json.loads(line)
            record.keys()
        except (ValueError, AttributeError, RecursionError) as error:
            raise UserError(f"{place} is not a JSON object; put one on each line.") from error
        values = [_at(record, _route(record, *wanted, place)) for wanted in columns.items()]
        if any(isinstance(v, str) and not v.isascii() and _SURROGATE.search(v) for v in values):
            raise UserError(f"{place} holds half of a surrogate pair, which is not text; mend it.")
        yield place, values


def _parquet(path: File, columns: Columns) -> Records:
    if not path.name.lower().endswith(".parquet"):
        raise UserError(f"{path} is Parquet inside an archive; unpack it.")
    try:
        with on_disk(path) as local, duckdb.connect() as database:

            def ask(query: str) -> Any:
                return database.execute(query, [glob.escape(str(local))])

            routes = [_parquet_route(ask, *wanted, str(path)) for wanted in columns.items()]
            found = ask(f"select {', '.join(f'#{at + 1}' for at, _ in routes)} from {_PARQUET}")
            rows = chain.from_iterable(iter(lambda: found.fetchmany(1024), []))
            for number, row in enumerate(rows, 1):
                values = [_plain(_at(v, route)) for v, (_, route) in zip(row, routes, strict=True)]
                yield f"{path}, row {number}", values
    except (duckdb.Error, UnicodeError) as error:
        reason = str(error).splitlines()[0]
        raise UserError(f"{path} cannot be read as Parquet ({reason}); replace it.") from error


def _parquet_route(
    ask: Callable[[str], Any], key: str, column: Column, place: str
) -> tuple[int, tuple[str, ...]]:
    """A column's position, and the names that lead on from it."""
    # Elsewhere DuckDB renames columns whose names differ only in case.
    schema = iter(ask("select name, num_children from parquet_schema(?)").fetchall())

    def field() -> tuple[str, list[str]]:
        name, children = next(schema)
        return name, [field()[0] for _ in range(children or 0)]

    names = field()[1]
    if not isinstance(column, str) or _named(names, column):
        return _position(names, key, column, place), ()
    record = dict.fromkeys(names)
    for at, (_, kind, *_) in enumerate(ask(f"describe from {_PARQUET}").fetchall()):
        if kind.startswith(("STRUCT", "MAP")):
            first = ask(f"select #{at + 1} from {_PARQUET} where #{at + 1} is not null limit 1")
            (record[names[at]],) = first.fetchone() or [None]
    outer, *inner = _route(record, key, column, place)
    return names.index(outer), tuple(inner)


def _plain(value: Any) -> Any:
    """Some writers store text as bytes, and a decimal zero would print as 0E-10."""
    if isinstance(value, bytes):
        return value.decode()
    return f"{value:f}" if isinstance(value, Decimal) else value


def _route(record: dict[str, Any], key: str, column: Column, place: str) -> tuple[str, ...]:
    """The names that lead to a column. It may lie one level down: {"translation": {"de": ...}}."""
    if isinstance(column, str) and column in record:
        return (column,)
    routes: list[tuple[str, ...]] = [(name,) for name in record]
    names = list(record)
    if isinstance(column, str) and not _named(names, column):
        for outer, value in record.items():
            for inner in value if isinstance(value, dict) else ():
                routes.append((outer, inner))
                names.append(f"{outer}.{inner}" if "." in column else str(inner))
    return routes[_position(names, key, column, place)]


def _at(value: Any, route: tuple[str, ...]) -> Any:
    for name in route:
        value = value.get(name) if value else None
    return value


def _named(names: list[str], column: str) -> list[int]:
    """The places of that name or else, apart from case and outer spaces, of names like it."""
    alike = [i for i, n in enumerate(names) if n.strip().casefold() == column.strip().casefold()]
    return [i for i in alike if names[i] == column] or alike


def _position(names: list[str], key: str, column: Column, place: str) -> int:
    found = _named(names, column) if isinstance(column, str) else range(len(names))[column:][:1]
    if len(found) != 1:
        fault = f"{len(found)} columns called" if found else "no column"
        shown = [name[:40] for name in names[:20]]
        raise MissingColumn(
            f"{place} has {fault} {column!r}; set {key} to one of {shown}, or to a position from 0."
        )
    return found[0]
