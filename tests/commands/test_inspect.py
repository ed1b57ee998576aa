"""`inspect`, against counting by hand and against what a run trains on."""

import ast
import re
from pathlib import Path

import pytest
from faults import STEP
from launching import SMALL, TINY, sentences, write_rows
from own_code_samples import custom

import samestep
from samestep.cli import main


@pytest.fixture
def inspect(capsys):
    def inspect(*arguments):
        capsys.readouterr()
        main(["inspect", *arguments])
        return capsys.readouterr().out

    return inspect


def cells(page, heading, name):
    """Of the line that starts with `name`, in the table that has `heading`."""
    table = next(part for part in page.split("\n\n") if heading in part.split("\n")[0])
    return re.search(rf"^ *{name} +(.*)", table, re.MULTILINE)[1].split()


def test_every_figure_of_a_small_table(inspect):
    rows = [("aaaa", "x"), ("ab", "x"), ("b", "y"), ("abababababab", "x")]
    write_rows("train.csv", [("text", "label"), *rows], ",")
    write_rows("valid.csv", [("text", "label"), ("ab", "x"), ("a?b", "y")], ",")
    keys = ["data.train=train.csv", "data.valid=valid.csv", "data.test_fraction=0"]
    keys += ["tokenizer=char", "data.max_length=8", "sampler=sequential", "loader.batch_size=2"]
    page = inspect("data=classify", *keys)
    # With their end tokens, the batches have rows of 5 and 3, and of 2 and 8.
    assert cells(page, "padding", "train") == ["4", "18", "8", "30.8%", "25.0%", "0.0%"]
    assert cells(page, "padding", "valid") == ["2", "7", "4", "12.5%", "0.0%", "0.0%"]
    assert [cells(page, "Tokens in a row", n)[0] for n in range(2, 9)] == list("1101001")
    assert cells(page, "Labels", "'x'") == ["75.0%", "50.0%"]
    assert cells(page, "also in train", "valid") == ["1", "50.0%"]
    assert "An epoch is 2 steps" in page
    assert "text   'aaaa<|endoftext|>'\n  label  'x'" in page
    assert not Path("outputs").exists()


def test_unknown_tokens_are_counted(saved, inspect):
    write_rows("t.csv", [("text", "label"), ("one 猫", "x"), ("two two", "y")], ",")
    keys = ["data=classify", "data.train=t.csv", "data.valid_fraction=0", "data.test_fraction=0"]
    page = inspect(*keys, "tokenizer=pretrained", f"tokenizer.name={saved('bert')}")
    assert cells(page, "padding", "train")[-1] == "12.5%"  # with [CLS] and [SEP], one of eight


@pytest.mark.parametrize("kind", ["lm_window", "lm_stream"])
def test_held_out_windows_are_found_at_any_offset_of_the_training_text(kind, inspect):
    text = sentences(100)
    Path("train.txt").write_text(text)
    Path("valid.txt").write_text(text[7:400] + text[:400][::-1])
    keys = [f"data={kind}", "data.train=train.txt", "data.valid=valid.txt", "data.test_fraction=0"]
    valid = samestep.loaders(*keys, *SMALL)
    windows = [valid.tokenizer.decode(r.tolist()) for b in valid.valid for r in b["inputs"]]
    found = cells(inspect(*keys, *SMALL), "also in train", "valid")[0]
    assert 20 < int(found) == sum(window in text for window in windows) < len(windows)


def test_the_labels_of_single_texts_have_their_names(label_file, inspect):
    page = inspect("data=pairs", f"data.path={label_file}", "data.text=text", "data.label=label")
    assert cells(page, "Labels", "'eins'")


@pytest.fixture
def train_own(tmp_path):
    return lambda *keys: samestep.train(*custom("Stateful"), *TINY, "tokenizer=byte", *keys)


@pytest.mark.parametrize(
    "kind", ["train", "train_pairs", "train_labels", "train_tuples", "train_stream", "train_own"]
)
def test_a_step_has_the_rows_that_the_run_trained_on(kind, request, monkeypatch, inspect):
    shares, step = [], getattr(*STEP)
    monkeypatch.setattr(*STEP, lambda *given: shares.append(given[2]) or step(*given))
    keys = ["trainer.max_steps=40", "loader.micro_batches=2", "seed=3"]
    run = request.getfixturevalue(kind)(*keys)
    tokenizer = samestep.load(run.path, trust_code=True).tokenizer
    for number in (1, 40):
        page = inspect(f"run={run.path}", f"step={number}", "trust_code=true")
        shown = re.findall(r"^row (\d+)\n +\S+ +(.*)", page, re.MULTILINE)
        share = shares[number - 1]
        assert [int(row) for row, _ in shown] == [
            row for micro in share for row in micro.example_indices
        ]
        names = ("source", "inputs", "ids", "input_ids")
        ids = [r for m in share for r in m.tensors[next(n for n in names if n in m.tensors)]]
        for (_, text), row in zip(shown, ids, strict=True):
            first = row[0] if row.ndim == 2 else row
            assert tokenizer.decode(first.tolist(), True).startswith(ast.literal_eval(text))
            assert len(text) > 2


def test_rows_of_any_shape_are_shown(inspect):
    page = inspect(*custom("Noisy"))
    assert cells(page, "padding", "train")[:3] == [
        "37",
        str(sum(7 + n % 5 for n in range(37))),
        "11",
    ]
    assert re.search(r"input_ids  \[17, .*\n  labels     \[17, ", page)


def test_changed_data_and_steps_that_are_none_are_refused(train, text_file, run_expecting_error):
    run = train()
    assert "step" in run_expecting_error("inspect", f"run={run.path}", "step=0")
    assert "seed=0 has become 5" in run_expecting_error("inspect", f"run={run.path}", "seed=5")
    text_file.write_text(sentences(200, seed=1))
    assert "not what this run" in run_expecting_error("inspect", f"run={run.path}", "step=2")
