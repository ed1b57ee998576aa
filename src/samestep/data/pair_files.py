"""Find and read pairs of texts: in two line-aligned files, or in two columns of a table."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from samestep.data import fingerprint, tables
from samestep.data.cache import Cache
from samestep.data.decoding import read_lines
from samestep.data.files import (
    contents,
    ends_in,
    existing,
    expand,
    find_splits,
    format_of,
    without_compression,
)
from samestep.data.tables import IN_A_FOLDER, Column
from samestep.errors import UserError
from samestep.terminal import counted

Text = str | list[int]  # or its ready ids

IDS = re.compile(r"\s*\[?[\s,]*(\d+[\s,]+)*\d*\]?\s*", re.ASCII)


class Pair(NamedTuple):
    place: str
    source: Text
    target: Text | None  # None where the file has only sources

    def size(self) -> int:
        return len(self.source) + len(self.target or "")


@dataclass(frozen=True)
class Layout:
    """How the files are read: these are keys of conf/data/seq2seq.yaml."""

    source: Column
    target: Column
    header: bool | None
    encoding: str
    ids: bool


@dataclass(frozen=True)
class Aligned:
    """Line `i` of one file goes with line `i` of the other."""

    source: Path
    target: Path | None

    @property
    def files(self) -> list[Path]:
        return [self.source, self.target] if self.target else [self.source]

    def read(self, layout: Layout) -> Iterator[Pair]:
        sides = [read_lines(file, layout.encoding) for file in self.files]
        for number, lines in enumerate(zip_longest(*sides), 1):
            if None in lines:
                counts = [sum(1 for _ in read_lines(file, layout.encoding)) for file in self.files]
                raise UserError(
                    f"{self.source} has {counted(counts[0], 'line')} but {self.target} has "
                    f"{counts[1]:,}; each line of one must go with the same line of the other."
                )
            yield _pair(f"{self.source}, line {number}", lines, layout)


@dataclass(frozen=True)
class Table:
    file: Path
    has_targets: bool = True
    keep_blank: bool = False

    @property
    def files(self) -> list[Path]:
        return [self.file]

    def read(self, layout: Layout) -> Iterator[Pair]:
        columns = {"data.source": layout.source, "data.target": layout.target}
        columns = dict(islice(columns.items(), 1 + self.has_targets))
        header = tables.has_header(layout.header, [layout.source, layout.target])
        records = tables.read_table(self.file, columns, layout.encoding, header, self.keep_blank)
        return (_pair(place, values, layout) for place, values in records)


Part = Aligned | Table


def key_of(parts: list[Part], layout: Layout, cache: Cache) -> list[object]:
    """All that decides which pairs are read."""
    reader_keys = [
        fingerprint.build_table_reader_key(part.keep_blank)
        if isinstance(part, Table)
        else fingerprint.ALIGNED_READER_KEY
        for part in parts
    ]
    return fingerprint.build_parallel_corpus_key(
        [contents(part.files, cache) for part in parts],
        reader_keys,
        source_column=layout.source,
        target_column=layout.target,
        has_header=layout.header,
        encoding=layout.encoding,
        has_token_ids=layout.ids,
    )


def find_pairs(
    path: str | None, named: dict[str, str], layout: Layout, cache: Cache
) -> tuple[dict[str, list[Part]], list[str]]:
    """As `find_splits`, where a name may also be what two aligned files begin with."""
    in_folder = path is not None and Path(path).is_dir()
    base = Path(path) if path and in_folder else Path()
    named = {split: _completed(base / name, split, layout) for split, name in named.items()}
    if path and not in_folder:
        path = _completed(Path(path), "path", layout)
    inside = list(base.rglob("*")) if in_folder else []
    aligned = any(_is_source(file, layout) for file in inside)
    if inside and not (aligned or named or any(format_of(file) in IN_A_FOLDER for file in inside)):
        raise UserError(
            f"data.path={path} holds no table and no .{layout.source} file; "
            "give the ends of the files' names, as in data.source=de data.target=en."
        )

    def both_sides(file: Path) -> list[Path]:
        return Aligned(file, _target_beside(file, layout)).files

    formats = (f".{layout.source}",) if aligned else IN_A_FOLDER
    splits, notes = find_splits(path, named, formats, cache, both_sides, strict=in_folder)
    return {split: _parts(files, layout, split == "test") for split, files in splits.items()}, notes


def find_input(path: Path, layout: Layout) -> list[Part]:
    """Pairs to score."""
    name = Path(_completed(path, None, layout))
    return _parts(expand(name, "input", (f".{layout.source}", *IN_A_FOLDER))[0], layout, False)


def find_sources(file: Path, layout: Layout) -> Part:
    """Texts to translate: a table's source column, or else the file's lines."""
    is_table = tables.is_table(file, layout.encoding, layout.source)
    return Table(file, has_targets=False, keep_blank=True) if is_table else Aligned(file, None)


def _is_source(file: Path, layout: Layout) -> bool:
    return ends_in(file, f".{layout.source}")


def _target_name(source: Path, layout: Layout) -> Path:
    start = without_compression(source).name[: -len(str(layout.source))]
    return source.parent / f"{start}{layout.target}"


def _target_beside(file: Path, layout: Layout) -> Path | None:
    return existing(_target_name(file, layout)) if _is_source(file, layout) else None


def _completed(name: Path, key: str | None, layout: Layout) -> str:
    """The file of sources that begins with `name`, if there is one."""
    if name.is_file():
        return str(name.absolute())
    if file := existing(Path(f"{name}.{layout.source}")):
        return str(file.absolute())
    if not name.exists() and not set("*?[") & set(str(name)):
        raise UserError(
            f"{f'data.{key}' if key else 'input'}={name} matches no file or folder, and there is "
            f"no {name.name}.{layout.source} beside it; check the path and data.source."
        )
    return str(name.absolute())


def _parts(files: list[Path], layout: Layout, may_lack_targets: bool) -> list[Part]:
    once = {without_compression(file): file for file in reversed(files)}  # a file, not also its .gz
    parts = [_part(file, layout, may_lack_targets) for file in reversed(once.values())]
    if len({len(p.files) > 1 if isinstance(p, Aligned) else p.has_targets for p in parts}) > 1:
        raise UserError(f"Only some of the files beside {files[0]} have targets; give all or none.")
    return parts


def _part(file: Path, layout: Layout, may_lack_targets: bool) -> Part:
    if _is_source(file, layout):
        target = _target_beside(file, layout)
        if target is None and not may_lack_targets:
            raise UserError(
                f"{file} has no {_target_name(file, layout).name} beside it; check data.target. "
                "Only data.test may have sources alone."
            )
        return Aligned(file, target)
    if may_lack_targets:
        if isinstance(sources := find_sources(file, layout), Aligned):
            return sources
        if not tables.has_columns(Table(file).read(layout)):
            return replace(sources, keep_blank=False)
    return Table(file)


def _pair(place: str, values: Any, layout: Layout) -> Pair:
    source, *target = (_text(value, place, layout.ids) for value in values)
    return Pair(place, source, target[0] if target else None)


def _text(value: object, place: str, ids: bool) -> Text:
    if isinstance(value, list | tuple) and all(type(number) is int for number in value):
        return list(value)
    if isinstance(value, list | tuple | dict | bytes):
        raise UserError(
            f"{place} has a {type(value).__name__} where text or a list of ids should be; "
            "check data.source and data.target."
        )
    text = "" if value is None else str(value)
    if ids and not IDS.fullmatch(text):
        raise UserError(f"{place} has {text[:40]!r} where token ids should be; check data.ids.")
    return list(map(int, re.findall(r"\d+", text))) if ids else text
