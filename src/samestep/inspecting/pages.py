"""The findings as lines for a terminal."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from samestep.inspecting.census import Census
from samestep.inspecting.views import Side, View
from samestep.terminal import counted, format_number, format_table

_BINS, _BAR, _MOST_CLASSES = 10, 30, 20
_NONE = "-"


def _share(part: float | None, whole: float) -> str:
    if part is None or not whole:
        return _NONE
    return "<0.1%" if 0 < part < whole / 2000 else f"{part / whole:.1%}"


def splits(found: Mapping[str, Census], too_long: Mapping[str, float]) -> list[str]:
    table = [["", "rows", "tokens", "longest", "padding", "too long", "unknown"]]
    for name, census in found.items():
        rows, tokens = len(census.lengths), int(census.lengths.sum())
        counts = [rows, tokens, int(census.lengths.max())]
        table.append([
            name,
            *(f"{count:,}" if count else _NONE for count in counts),
            _share(census.places - tokens, census.places),
            _share(too_long.get(name), 1),
            _share(census.unknown, tokens),
        ])  # fmt: skip
    starts = [
        f"The figures of {name} are of its first {census.steps:,} steps."
        for name, census in found.items()
        if not census.is_whole
    ]
    return [*format_table(table), *starts]


def histogram(name: str, lengths: np.ndarray) -> list[str]:
    low, high = int(lengths.min()), int(lengths.max())
    if low == high:
        return [f"Every row of {name} has {counted(high, 'token')}."] if high else []
    size = -(-(high - low + 1) // _BINS)
    counts = np.bincount((lengths - low) // size)
    table = []
    for start, count in zip(range(low, high + 1, size), counts, strict=True):
        span = f"{start:,} to {min(high, start + size - 1):,}" if size > 1 else f"{start:,}"
        table.append([f"  {span}", f"{count:,}"])
    bars = ("#" * -(-_BAR * count // counts.max()) for count in counts)
    lines = (f"{line}  {bar}".rstrip() for line, bar in zip(format_table(table), bars, strict=True))
    return [f"Tokens in a row of {name}:", *lines]


def balance(found: Mapping[str, Census]) -> list[str]:
    labels = {name: census.labels for name, census in found.items() if census.labels is not None}
    scores = {name: each for name, each in labels.items() if each.dtype.kind == "f"}
    lines = []
    if scores:
        table = [["Scores", "lowest", "median", "mean", "highest"]]
        for name, each in scores.items():
            figures = (each.min(), np.median(each), each.mean(), each.max())
            table.append([f"  {name}", *(format_number(float(figure)) for figure in figures)])
        lines += format_table(table)
    if counts := {n: Counter(each.tolist()) for n, each in labels.items() if n not in scores}:
        classes = [label for label, _ in sum(counts.values(), Counter[Any]()).most_common()]
        table = [["Labels", *counts]]
        for label in classes[:_MOST_CLASSES]:
            table.append([f"  {label!r}", *(_share(c[label], c.total()) for c in counts.values())])
        rest = len(classes) - _MOST_CLASSES
        lines += format_table(table) + [f"  and {counted(rest, 'rarer one')}"] * (rest > 0)
    return lines


def overlap(found: Mapping[str, Census]) -> list[str]:
    trained = [census for name, census in found.items() if name.startswith("train")]
    table = [["Held-out rows that are also in train", "rows", "share"]]
    for name, census in found.items():
        if not name.startswith("train"):
            shared = int(np.any([census.found_in(train) for train in trained], axis=0).sum())
            table.append([f"  {name}", f"{shared:,}", _share(shared, len(census.lengths))])
    return format_table(table) if len(table) > 1 else []


def rows(seen: View, numbers: np.ndarray, width: int | None) -> Iterator[str]:
    """Each row's texts and label, cut to `width` characters."""
    fields = seen.inputs | seen.targets | seen.others
    fields |= {} if seen.labels is None else {"label": seen.labels}
    longest = max(map(len, fields), default=0)
    for row, number in enumerate(numbers):
        yield f"row {number:,}"
        for name, values in fields.items():
            text = _shown(values, row)
            text = f"{text[: width - 3]}..." if width and len(text) > width else text
            yield f"  {name:<{longest}}  {text}"


def _shown(values: Any, row: int) -> str:
    if isinstance(values, Side):
        ids = values.ids[row][values.mask[row]].tolist()
        return repr(values.tokenizer.decode(ids, with_marks=True) if values.tokenizer else ids)
    value = values[row] if isinstance(values, list) or np.ndim(values) else values
    if isinstance(value, np.ndarray):
        return f"{value.dtype} {list(value.shape)}"
    value = value.item() if isinstance(value, np.generic) else value
    return f"{value:g}" if isinstance(value, float) else repr(value)
