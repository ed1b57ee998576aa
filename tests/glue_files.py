"""Four small tasks, laid out as GLUE's official download is, and as the hub's copy."""

from pathlib import Path

import duckdb
from launching import pairs, write_rows

_THREE_WAYS = ["entailment", "neutral", "contradiction"]
_OFFICIAL = {
    "CoLA": ("label", ["0", "1"]),
    "STS-B": ("score", ["0.000", "2.500", "5.000"]),
    "RTE": ("label", ["entailment", "not_entailment"]),
    "MNLI": ("gold_label", _THREE_WAYS),
}


def _splits(task):
    kinds = ["_matched", "_mismatched"] if task == "MNLI" else [""]
    names = ["train", *(start + kind for start in ("dev", "test") for kind in kinds)]
    return {name: pairs(7 if seed else 24, seed) for seed, name in enumerate(names)}


def official_layout(root):
    for task, (column, labels) in _OFFICIAL.items():
        Path(root, task).mkdir(parents=True)
        for split, texts in _splits(task).items():
            rows = [(str(n), *two, labels[n % len(labels)]) for n, two in enumerate(texts)]
            rows = [("index", "sentence1", "sentence2", column), *rows]
            if split.startswith("test"):
                rows = [row[:3] for row in rows]
                rows = (
                    [("index", "sentence"), *(r[:2] for r in rows[1:])] if task == "CoLA" else rows
                )
            elif task == "CoLA":
                rows = [("book", row[3], "", row[1]) for row in rows[1:]]
            write_rows(Path(root, task, f"{split}.tsv"), rows)
    Path(root, "diagnostic").mkdir()
    rows = [(str(n), *two) for n, two in enumerate(pairs(3))]
    write_rows(
        Path(root, "diagnostic/diagnostic.tsv"), [("index", "sentence1", "sentence2"), *rows]
    )
    return Path(root)


def hub_layout(root):
    names = {"CoLA": ["sentence"], "MNLI": ["premise", "hypothesis"]}
    for task, (_, labels) in _OFFICIAL.items():
        values = list(map(float, labels)) if task == "STS-B" else range(len(labels))
        for split, texts in _splits(task).items():
            file = Path(root, task.lower().replace("-", ""), split.replace("dev", "validation"))
            hidden = [-1.0 if task == "STS-B" else -1] if split.startswith("test") else None
            _parquet(file, names.get(task, ["sentence1", "sentence2"]), texts, hidden or values)
    _parquet(Path(root, "ax/test"), names["MNLI"], pairs(3), [-1])
    return Path(root)


def _parquet(start, names, texts, labels):
    start.parent.mkdir(parents=True, exist_ok=True)
    columns = dict(zip(names, map(list, zip(*texts, strict=True)), strict=False))
    columns |= {"label": [labels[n % len(labels)] for n in range(len(texts))]}
    columns |= {"idx": list(range(len(texts)))}
    chosen = ", ".join(f"unnest(${name}) as {name}" for name in columns)
    duckdb.execute(f"copy (select {chosen}) to '{start}-00000-of-00001.parquet'", columns)
