"""What `predict` does with input of any size, and how users' text comes out."""

import csv
import io
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from launching import pairs, write_rows
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html

from samestep.cli import main
from samestep.commands import predict
from samestep.spreadsheets import as_csv

TEXTS = [text for text, _ in pairs(11)]


def predicted(run, source, output, *keys):
    main(["predict", f"run={run.path}", f"input={source}", f"output={output}", *keys])
    return Path(output)


def test_blocks_join_into_the_table_that_one_block_gives(train_labels, monkeypatch):
    run, source = train_labels(), write_rows("in.txt", [[text] for text in TEXTS])
    whole = list(csv.reader(predicted(run, source, "whole.csv").open()))
    monkeypatch.setattr(predict, "BLOCK", 4)
    parts = list(csv.reader(predicted(run, source, "parts.csv").open()))
    assert [row[:3] for row in parts] == [row[:3] for row in whole]
    assert [row[:2] for row in parts[1:]] == [[str(n), text] for n, text in enumerate(TEXTS)]


@pytest.mark.parametrize("suffix", [".npy", ".npz"])
def test_blocks_join_into_one_array(suffix, train_tuples, monkeypatch):
    run, source = train_tuples(), write_rows("in.txt", [[text] for text in TEXTS])
    whole = list(map(json.loads, predicted(run, source, "whole.jsonl").open()))
    monkeypatch.setattr(predict, "BLOCK", 4)
    saved = np.load(predicted(run, source, f"parts{suffix}"))
    np.testing.assert_allclose(saved["vectors"] if suffix == ".npz" else saved, whole, atol=1e-5)


def test_answers_come_before_standard_input_has_ended(train_pairs, monkeypatch, capsysbinary):
    run, seen = train_pairs(), []

    class Slow(io.RawIOBase):
        def readable(self):
            return True

        def readinto(self, buffer):
            seen.append(capsysbinary.readouterr().out.count(b"\n"))
            line = b"eins zwei\n" * (len(seen) <= 7)
            buffer[: len(line)] = line
            return len(line)

    monkeypatch.setattr(predict, "BLOCK", 3)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(Slow())))
    capsysbinary.readouterr()
    main(["predict", f"run={run.path}"])
    assert seen[:8] == [0, 0, 0, 3, 0, 0, 3, 0]
    assert capsysbinary.readouterr().out.count(b"\n") == 1


def test_a_fault_in_the_last_line_is_found_first_and_the_old_output_stays(
    train_labels, run_expecting_error, monkeypatch
):
    run = train_labels()
    monkeypatch.setattr("samestep.commands.blocks.predict_outputs", None)
    monkeypatch.setattr(predict, "BLOCK", 2)
    write_rows("in.csv", [["text"], *([text] for text in TEXTS), ['"open']])
    Path("out.csv").write_text("old")
    arguments = [f"run={run.path}", "input=in.csv", "output=out.csv", "overwrite=true"]
    assert "in.csv, line 13" in run_expecting_error("predict", *arguments)
    assert Path("out.csv").read_text() == "old"


@pytest.mark.parametrize(
    ("name", "content", "encoding"),
    [
        ("in.txt", "café, 1\r\n猫 🙂", "utf-8-sig"),
        ("in.txt", "café, 1\n猫 🙂\n", "utf-16"),
        ("in.txt", 'id,Text\n1,"café, 1"\n2,猫 🙂\n', "utf-8"),
        ("in.CSV", "New tickets\nid;text\n1;café, 1\n2;猫 🙂\n", "utf-16"),
    ],
)
def test_input_is_read_as_training_files_are(name, content, encoding, train_labels):
    Path(name).write_bytes(content.encode(encoding))
    output = predicted(train_labels(), name, "out.jsonl", f"data.encoding={encoding}")
    assert [json.loads(line)["text"] for line in output.open()] == ["café, 1", "猫 🙂"]
    assert "猫 🙂" in output.read_text()


@pytest.mark.parametrize("text", ["=1+1", "+1-2", "-e1", "@SUM(A1)", " =A1", "\t=A1", "-1\n=A1"])
def test_no_text_becomes_a_formula_and_numbers_stay_numbers(text):
    cells = next(csv.reader(io.StringIO(as_csv([[text, "-1.5e-3", -2, "a=b"]]), newline="")))
    assert cells == [f"'{text}", "-1.5e-3", "-2", "a=b"]


def test_no_text_becomes_markup_in_tensorboard(train_pairs, pair_file):
    markup = "<img src=x> **b** [a](b) 猫"
    rows = [(f"{markup} {a}", f"# {b}\r<h1>") for a, b in pairs(60)]
    write_rows(pair_file, [("source", "target"), *rows])
    board = EventAccumulator(
        str(train_pairs("loader.max_tokens=400").path / "tensorboard")
    ).Reload()
    (text,) = board.Tensors("sample/text_summary")[0].tensor_proto.string_val
    page = markdown_to_safe_html(text).removeprefix("<pre><code>").removesuffix("</code></pre>")
    assert "&lt;img src=x&gt; **b** [a](b) 猫" in page
    assert "<" not in page
