"""`data=seq2seq` through the commands."""

import io
import json
import sys
from pathlib import Path

import pytest
from launching import SMALL_PAIRS, Run, launch, pairs, write_rows
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from samestep.cli import main

HELD_OUT = [*pairs(9, seed=1), ("eins", " Zürich\u2028one,  two. "), ("", "none"), ("vier", "")]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run that has learnt something, on aligned files, with a vocabulary for each side."""
    folder = tmp_path_factory.mktemp("trained")
    for name, rows in (("train", pairs(400)), ("test", HELD_OUT)):
        for side, suffix in enumerate(("de", "no")):  # YAML would read `no` as false
            write_rows(folder / f"{name}.{suffix}", [[row[side]] for row in rows])
    files = [f"data.path={folder}", "data.source=de", "data.target=no", f"cache_dir={folder}/cache"]
    longer = ["trainer.max_steps=150", "loader.max_tokens=300", "model.width=32", "model.dropout=0"]
    main(
        ["train", *SMALL_PAIRS, *files, *longer, "data.vocabulary=separate", f"run_dir={folder}/r"]
    )
    return Run(folder / "r")


def test_scores_equal_the_sacrebleu_command_on_the_written_file(trained, capsys):
    files = [trained.path.parent / "test.no", "-i", trained.path / "predictions/test.txt"]
    printed = launch("-m", "sacrebleu", *files, "-m", "bleu", "chrf", "-w", "6", "-f", "json")
    summary = trained.summary
    for name, theirs in zip(("bleu", "chrf"), json.loads(printed), strict=True):
        assert 20 < summary["test"][name] == pytest.approx(theirs["score"], abs=1e-5)
        assert summary["signatures"][name] == theirs["signature"]
    matches = [
        written == en for written, (_, en) in zip(trained.predictions, HELD_OUT, strict=True)
    ]
    assert summary["test"]["exact_match"] == sum(matches) / 12

    main(["evaluate", f"run={trained.path}", "trainer.precision=fp32", "trainer.device=cpu"])
    again = json.loads(capsys.readouterr().out)
    assert again == {key: summary[key] for key in ("valid", "test", "signatures")}


def test_tensorboard_shows_translations(trained):
    board = EventAccumulator(str(trained.path / "tensorboard")).Reload()
    text = board.Tensors("sample/text_summary")[-1].tensor_proto.string_val[0].decode()
    assert [line.split()[0] for line in text.split("\n")[:3]] == ["source", "target", "output"]


def test_predict_writes_a_line_for_each_line_of_a_file_a_table_or_a_pipe(
    trained, monkeypatch, capsysbinary
):
    predict = ["predict", f"run={trained.path}", "trainer.precision=fp32", "trainer.device=cpu"]
    expected = (trained.path / "predictions/test.txt").read_bytes()
    write_rows("in.csv", [("id", "DE"), *((str(n), de) for n, (de, _) in enumerate(HELD_OUT))], ";")
    for name in ("in.csv", trained.path.parent / "test.de"):
        main([*predict, f"input={name}", "output=new/out.txt", "overwrite=true"])
        assert Path("new/out.txt").read_bytes() == expected

    odd = "eins\tzwei\r\n\n猫\u2028x\ry\n" + "drei " * 300
    for text, lines in ((odd, 4), ("", 0), ("de\tno\n" + "eins " * 300 + "\tzwei", 2)):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        main(predict)
        out, err = capsysbinary.readouterr()
        assert len(out.decode().splitlines()) == out.count(b"\n") == lines
        assert (b"1 row of the input is longer" in err) == bool(lines)


def test_predict_reads_utf_8_whatever_the_training_files_were(train_pairs, pair_file, capsys):
    pair_file.write_text(pair_file.read_text(), encoding="utf-16")
    run = train_pairs("data.encoding=utf-16")
    capsys.readouterr()
    main(["predict", f"run={run.path}", f"input={write_rows('in.txt', [['fünf'], ['eins']])}"])
    assert capsys.readouterr().out.count("\n") == 2


def test_commands_that_do_not_fit_are_refused_and_lose_nothing(trained, train, run_expecting_error):
    run = f"run={trained.path}"
    file = write_rows("in.txt", [["eins"]])
    assert "would be lost" in run_expecting_error(
        "predict", run, "input=in.txt", "output=./in.txt", "overwrite=true"
    )
    assert "overwrite=true" in run_expecting_error("predict", run, "output=in.txt")
    assert "not a file" in run_expecting_error("predict", run, "input=missing.txt", "output=in.txt")
    assert "beam_size=0" in run_expecting_error(
        "predict", run, "input=in.txt", "data.objective.beam_size=0"
    )
    assert "use generate" in run_expecting_error("predict", f"run={train().path}", "input=in.txt")
    assert "with predict" in run_expecting_error("generate", run)
    assert "add data=seq2seq" in run_expecting_error("train", f"init_from={trained.path}")
    assert file.read_text() == "eins\n"


def test_a_new_run_starts_from_both_vocabularies(trained, pair_file):
    main(
        [
            "train",
            "data=seq2seq",
            f"data.path={pair_file}",
            f"init_from={trained.path}",
            "trainer.max_steps=0",
            "run_dir=new",
        ]
    )
    assert Run(Path("new")).summary["valid"]["bleu"] > 20
    for name in ("tokenizer.json", "source_tokenizer.json"):
        assert Path("new", name).read_bytes() == (trained.path / name).read_bytes()


@pytest.mark.parametrize("rows", [1, 5, 17])
def test_a_few_pairs_train(rows, train_pairs, pair_file):
    write_rows(pair_file, [("source", "target"), *pairs(rows)])
    losses = train_pairs().losses()
    assert losses[-1] < losses[0]


@pytest.mark.parametrize(
    ("typed", "sampler", "by_rows", "by_tokens"),
    [
        (["data=seq2seq"], "TokenBudget", False, True),
        (["data=seq2seq", "loader.batch_size=9"], "TokenBudget", True, False),
        (["data=seq2seq", "sampler=bucketed"], "Bucketed", True, False),
        (["experiment=multi30k_fast", "sampler=random"], "Random", True, False),
        (["experiment=multi30k_fast", "loader.batch_size=9"], "TokenBudget", True, False),
        (["sampler=token_budget"], "TokenBudget", False, True),
        (["experiment=shakespeare_fast", "loader.max_tokens=500"], "TokenBudget", False, True),
    ],
)
def test_what_is_typed_decides_how_batches_are_measured(
    typed, sampler, by_rows, by_tokens, pair_file
):
    quick = [
        "trainer.max_steps=1",
        "model.width=16",
        "data.valid_fraction=0",
        "data.test_fraction=0",
    ]
    if "multi30k" in typed[0]:
        quick += [f"data.{key}=null" for key in ("train", "valid", "test", "source", "target")]
    main(["train", *typed, *quick, f"data.path={pair_file}", "run_dir=run"])
    tree = Run(Path("run")).config
    assert tree["sampler"]["_target_"].endswith(f".{sampler}")
    limits = tree["loader"]["batch_size"], tree["loader"]["max_tokens"]
    assert tuple(map(bool, limits)) == (by_rows, by_tokens)


def test_a_budget_that_cannot_be_kept_is_refused_before_a_run_begins(
    train_pairs, run_expecting_error
):
    arguments = ["train", *train_pairs.settings, "run_dir=run"]
    assert "needs sampler=token_budget" in run_expecting_error(*arguments, "sampler=random")
    assert "cannot hold the longest training row, of 18" in run_expecting_error(
        *arguments, "loader.max_tokens=9"
    )
    assert not Path("run/config.yaml").exists()
