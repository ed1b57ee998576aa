"""Labelled tables, made from the data that the other benchmarks use. Each is {split: rows}."""

import csv
import random
import re
from collections import Counter
from pathlib import Path

from benchmarks.runs import data_file

Rows = list[tuple[str, str]]  # a text and its label


def _lines(name: str) -> list[str]:
    return data_file(name).read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")


def _split(rows: Rows) -> dict[str, Rows]:
    """A sixth each for validation and test, of the classes that have twenty rows."""
    rows = list(dict(rows).items())
    sizes = Counter(label for _, label in rows)
    rows = [row for row in rows if sizes[row[1]] >= 20]
    random.Random(0).shuffle(rows)
    sixth = len(rows) // 6
    return {"train": rows[2 * sixth :], "valid": rows[:sixth], "test": rows[sixth : 2 * sixth]}


def reviews() -> dict[str, Rows]:
    """SST-2. Its test labels are hidden, so its validation rows are halved."""
    train, dev = (
        [tuple(line.split("\t")) for line in _lines(f"glue/SST-2/{name}.tsv")[1:]]
        for name in ("train", "dev")
    )
    return {"train": train, "valid": dev[::2], "test": dev[1::2]}


def publications() -> dict[str, Rows]:
    """Which publication a sentence of CoLA is from."""
    cells = (line.split("\t") for line in _lines("glue/CoLA/train.tsv"))
    return _split([(row[3], row[0]) for row in cells])


def articles() -> dict[str, Rows]:
    """Which article of WikiText-2 a sentence is from."""
    rows, title = [], ""
    for line in _lines("wikitext-2/valid.txt") + _lines("wikitext-2/test.txt"):
        if heading := re.fullmatch(r" = ([^=].*) = ", line):
            title = heading[1]
        elif not line.startswith(" ="):
            rows += [(part.strip(), title) for part in line.split(" . ") if part.count(" ") > 5]
    return _split(rows)


def speakers() -> dict[str, Rows]:
    """Who says a speech of Tiny Shakespeare."""
    speeches = "\n".join(_lines("tinyshakespeare/input.txt")).split("\n\n")
    parts = (speech.partition(":\n") for speech in speeches)
    return _split([(" ".join(text.split()), who.strip().upper()) for who, _, text in parts if text])


def doctors() -> dict[str, Rows]:
    """Which doctor wrote a medical question."""
    rows = csv.reader(_lines("pairs/medical-question-pairs/mqp.csv"))
    return _split([(row[2], row[0]) for row in rows])


def save(splits: dict[str, Rows], folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for name, rows in splits.items():
        with (folder / f"{name}.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *rows])
