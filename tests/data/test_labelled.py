"""`data=classify`: reading tables, telling what their labels are, and holding rows out."""

import csv
import json
import pickle
import random
import re
from collections import Counter
from pathlib import Path

import duckdb
import numpy as np
import pytest
from factories import BYTES, WORDS, labelled_of, table_source
from launching import labelled, write_rows

from samestep.errors import UserError

ROWS = [("NA", "007"), ('say "hi", then; go', "é"), ("two\nlines", "007"), ("=1+1", "é")]
NONE_HELD = {"valid_fraction": 0, "test_fraction": 0}


def table(name, rows, header=("text", "label")):
    path = Path(name)
    if path.suffix in (".csv", ".tsv"):
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file, delimiter=";" if path.suffix == ".csv" else "\t").writerows(
                [header, *rows]
            )
        return path
    lines = path.with_suffix(".jsonl")
    lines.write_text(
        "".join(json.dumps(dict(zip(header, row, strict=True))) + "\n" for row in rows)
    )
    if path != lines:
        duckdb.sql(f"copy (from '{lines}') to '{path}'")
    return path


def with_labels(labels, cache, /, **keys):
    rows = [(f"text {number}", label) for number, label in enumerate(labels)]
    return table_source(table("t.csv", rows), **NONE_HELD | keys).prepare(BYTES, cache)


@pytest.mark.parametrize("name", ["v.csv", "v.tsv", "v.jsonl", "v.parquet"])
def test_every_format_gives_the_same_rows(name, cache):
    untidy = [(label, "x", text) for text, label in ROWS] + [(" e\u0301 ", "x", "")]
    valid = table(name, untidy, (" Label", "other", "TEXT"))
    source = table_source(table("t.csv", ROWS), valid=str(valid), test_fraction=0)
    assert labelled_of(source.prepare(BYTES, cache), "valid") == [*ROWS, ("", "é")]


def test_positions_keep_the_first_row(cache):
    path = write_rows("t.txt", [("a", "x", "first"), ("b", "y", "second")])
    data = table_source(path, text=2, label=0, **NONE_HELD).prepare(BYTES, cache)
    assert (len(data.splits["train"]), data.task_args["classes"]) == (2, ["a", "b"])
    assert "The first row: 'first' -> 'a'" in data.notes


@pytest.mark.parametrize(
    ("labels", "keys", "classes"),
    [
        (["10", "9", "-1", "9.0"], {}, ["-1", "9", "10"]),
        (["no", "NA", "null"], {}, ["NA", "no", "null"]),
        (range(77), {}, list(map(str, range(77)))),
        (["1", "2.5"], {}, None),
        (["1", "2"], {"regression": True}, None),
        (["1.1", "1.2"], {"regression": False}, ["1.1", "1.2"]),
        (["a", "A"], {"labels": ["b", "a", "A"]}, ["b", "a", "A"]),
    ],
)
def test_labels_are_told_apart_as_classes_or_scores(labels, keys, classes, cache):
    data = with_labels(labels, cache, **keys)
    assert data.task_args["classes"] == data.recipe["data.labels"] == classes
    if classes is None:
        assert data.splits["train"].labels.tolist() == list(map(float, labels))


@pytest.mark.parametrize(
    ("labels", "keys", "message"),
    [
        (["a", "", "b"], {}, "line 3 has no label"),
        (["a", "a"], {}, "only the label 'a'"),
        (["spam", "ham", "Spam"], {}, "line 4 has the label 'Spam', and .*line 2"),
        (["3,5", "4", "1,25"], {}, "line 2 .* decimal point"),
        (["0", "1", "NA"], {}, "line 4 .* a gap among numbers"),
        ("ababab", {"text": 0, "label": 1}, "data.header=true"),
        (["3,5", "1.200,5"], {}, "line 2 .* decimal point"),
        (["$3.50", "$4"], {}, "line 2 .* decimal point"),
        (["spam", "ｓｐａｍ"], {}, "spell them alike"),
        (["0.5", "1.5", "2", "nan"], {}, "line 5 has the label 'nan'"),
        (range(0, 90, 3), {}, "may be scores or classes"),
        (["1", "high"], {"regression": True}, "line 3 .* not a number"),
        (["a", "b", "c"], {"labels": ["a", "b"]}, "line 4 .* not one of the classes"),
    ],
)
def test_doubtful_labels_are_refused_with_their_line(labels, keys, message, cache):
    with pytest.raises(UserError, match=message):
        with_labels(labels, cache, **keys)


def test_a_held_out_class_that_is_never_trained_on_is_refused(cache):
    with pytest.raises(UserError, match=r"v\.csv, line 3 has the label 'c'"):
        with_labels("ab", cache, valid=str(table("v.csv", [("x", "a"), ("y", "c")])))


@pytest.mark.parametrize("rows", [[("x",), ("y",)], [("x", ""), ("y", "")], [("x", -1), ("y", -1)]])
def test_a_test_split_may_hide_its_labels(rows, cache):
    test = table("test.csv", rows, ("text", "label")[: len(rows[0])])
    assert labelled_of(with_labels("ab", cache, test=str(test)), "test") == [("x",), ("y",)]


def test_held_out_rows_are_stratified_apart_from_training_and_independent_of_order(cache):
    sizes = {"common": 600, "middling": 300, "rare": 99, "single": 1}
    rows = [(f"{label} {n // 2}", label) for label, size in sizes.items() for n in range(size)]
    found = []
    for seed in range(2):
        random.Random(seed).shuffle(rows)
        source = table_source(table("t.csv", rows), valid_fraction=0.1, test_fraction=0.2)
        data = source.prepare(BYTES, cache)
        found.append([sorted(labelled_of(data, split)) for split in ("valid", "test")])
    assert found[0] == found[1]
    train = data.splits["train"]
    trained = [data.tokenizer.decode(train.ids[row].tolist()) for row in range(len(train))]
    assert "single 0" in trained
    assert sorted([*trained, *(text for rows in found[0] for text, _ in rows)]) == sorted(
        text for text, _ in rows
    )
    for share, held in zip((0.1, 0.2), found[0], strict=True):
        assert set(trained).isdisjoint(text for text, _ in held)
        counts = Counter(label for _, label in held)
        assert all(abs(counts[label] - share * size) <= 3 for label, size in sizes.items())


def test_a_table_that_grows_keeps_nearly_all_of_its_splits(cache):
    found = []
    for rows in (labelled(800), labelled(820)):
        data = table_source(table("t.csv", rows)).prepare(BYTES, cache)
        found.append({*labelled_of(data, "valid"), *labelled_of(data, "test")})
    assert len(found[0] & found[1]) >= 0.9 * len(found[0]) > 70


def test_truth_values_match_across_formats(cache):
    valid = table("v.jsonl", [("x", True), ("y", False)])
    data = with_labels(["FALSE", "TRUE"], cache, valid=str(valid))
    assert labelled_of(data, "valid") == [("x", "TRUE"), ("y", "FALSE")]


def test_editing_held_out_text_changes_no_training_row(label_file, cache):
    found = []
    for word in ("one", "zebra " * 50):
        valid = table("v.csv", [(word, "eins")])
        data = table_source(label_file, valid=str(valid)).prepare(WORDS, cache)
        found.append(data.splits["train"].ids.values.ids.tolist())
    assert found[0] == found[1]


@pytest.mark.parametrize(("padding", "length"), [("longest", 7), ("max_length", 10)])
def test_pairs_have_segments_and_masks_and_cuts_are_counted(padding, length, cache):
    rows = [("ab", "cde", "x"), ("", "f", "y"), ("g" * 20, "hi", "x")]
    path = table("t.csv", rows, ("text", "more", "label"))
    source = table_source(path, text_pair="more", max_length=10, padding=padding, **NONE_HELD)
    data = source.prepare(BYTES, cache)
    train = pickle.loads(pickle.dumps(data.splits["train"]))
    batch = train.gather(np.array([0, 1]))
    assert batch["ids"].shape == (2, length)
    assert batch["ids"][batch["mask"]].tolist() == [*b"ab", 256, *b"cde", 256, 256, *b"f", 256]
    assert batch["segments"][batch["mask"]].tolist() == [0, 0, 0, 1, 1, 1, 1, 0, 1, 1]
    assert train.ids[2].tolist() == [*b"g" * 6, 256, *b"hi", 256]
    assert any(re.match("1 row of train is longer", note) for note in data.notes)


def test_rows_pickle_small(cache):
    rows = table_source(table("t.csv", labelled(2000))).prepare(WORDS, cache).splits["train"]
    rows.gather(rows.keys(0, 0))
    assert len(pickle.dumps(rows)) < 1000
