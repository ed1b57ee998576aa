"""Continuing, extending and building on a run, in one process."""

import json
import pickle
import random
import re
import shutil
import signal
from dataclasses import replace

import numpy as np
import pytest
import torch
from faults import EVALUATION, FLUSH, STEP, send
from launching import (
    FAULTY,
    SMALL,
    TRAIN,
    Run,
    finish,
    labelled,
    launch,
    pairs,
    sentences,
    start,
    write_rows,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from samestep.cli import main
from samestep.runs.checkpoint import Checkpoint


class Killed(BaseException):
    """Nothing is saved on the way out, as under SIGKILL."""


def kill():
    raise Killed


@pytest.fixture
def interrupted(train, inject_before_call, tmp_path):
    """A run in run/ that is killed before step `at`."""

    def interrupted(*overrides, at=5):
        inject_before_call(*STEP, kill, call=at)
        with pytest.raises(Killed):
            train("trainer.checkpoint_every=3", *overrides, "run_dir=run")
        return Run(tmp_path / "run")

    return interrupted


@pytest.fixture
def copied_before(inject_before_call, tmp_path):
    """Copies of the run in reference/, as a kill before each call of a method would leave it."""
    copies = []

    def copy():
        copies.append(Run(shutil.copytree("reference", tmp_path / f"copy{len(copies)}")))

    return lambda *method: inject_before_call(*method, copy) or copies


def resume(run, *overrides):
    main(["train", f"resume={run.path}", *overrides])
    return run


def test_resuming_from_every_step_of_three_epochs_is_bitwise_identical(
    train_either, copied_before, text_file, pair_file, label_file, tmp_path
):
    text_file.write_text(sentences(24))
    write_rows(pair_file, [("source", "target"), *pairs(24)])
    write_rows(label_file, [("text", "label"), *labelled(30)], ",")
    copies = copied_before(*STEP)
    settings = ["trainer.max_steps=null", "trainer.max_epochs=3", "trainer.eval_every=3"]
    settings += ["loader.num_workers=2", "trainer.checkpoint_every=1"]
    train_either(*settings, "run_dir=reference")
    expected, snapshots = Run(tmp_path / "reference"), list(copies)
    assert [run.step for run in snapshots[1:]] == list(range(1, 12))
    assert expected.checkpoint().metadata["progress"]["epoch"] == 3
    for step, run in enumerate(snapshots):  # starting workers takes most of the time
        resume(run, f"loader.num_workers={0 if step % 5 else 2}").assert_equals(expected)


def test_the_same_command_resumes_and_then_says_that_it_is_complete(
    train, interrupted, run_expecting_error, text_file, capsys
):
    run = interrupted(at=6)
    assert (run.step, len(run.losses())) == (3, 5)
    with open(run.path / "metrics.jsonl", "a") as metrics:
        metrics.write('\0\0\n{"step": 6, "spl')
    train("run_dir=run")
    assert "Resuming after step 3" in capsys.readouterr().out
    run.assert_equals(train())
    board = EventAccumulator(str(run.path / "tensorboard")).Reload()
    assert [event.step for event in board.Scalars("train/loss")] == [1, 2, 3, 4, 5, 6]

    files = run.files
    train("run_dir=run")
    assert "already complete" in capsys.readouterr().out
    assert run.files == files
    shutil.rmtree(run.path / "checkpoints")  # as people do, to save space
    resume(run)
    assert "already complete" in capsys.readouterr().out
    text_file.write_text(sentences(200, seed=1))
    assert "text.txt differs" in run_expecting_error("train", "resume=run")


def test_resume_works_from_anywhere_after_the_run_and_its_data_have_moved(
    train, interrupted, text_file, tmp_path, monkeypatch
):
    expected = train("tokenizer=bpe")
    run = Run(interrupted("tokenizer=bpe", "data.path=text.txt").path.rename("lr=1, it's (2)"))
    text_file.rename("données.txt")
    monkeypatch.chdir(expected.path)
    main(["train", f"resume=../{run.path}", "data.path=../données.txt", "cache_dir=cold"])
    Run(tmp_path / run.path).assert_equals(expected)


def test_resume_may_stand_beside_the_first_command(train, interrupted, text_file):
    overrides = ["experiment=shakespeare_fast", "optim=adamw", "schedule=cosine"]
    run = resume(
        interrupted(*overrides), f"data.path={text_file}", *SMALL, *overrides, "loader=gpu"
    )
    assert run.config["loader"]["num_workers"] == 2
    run.assert_equals(train(*overrides))


def test_the_best_score_and_the_patience_count_survive(train, interrupted, tmp_path, capsys):
    (tmp_path / "valid.txt").write_text("QZ" * 100)
    settings = ["data.valid=valid.txt", "trainer.max_steps=99", "trainer.eval_every=2"]
    expected = train(*settings, "trainer.patience=3")
    assert expected.summary["best_step"] + 6 == expected.summary["steps"]
    run = interrupted(*settings, "trainer.patience=3", at=expected.summary["steps"])
    resume(run).assert_equals(expected)
    resume(run, "trainer.max_steps=200")
    assert "already complete" in capsys.readouterr().out


def test_a_time_limit_counts_the_time_of_earlier_launches(interrupted):
    run = interrupted("trainer.max_steps=null", "trainer.max_minutes=60")
    saved = run.checkpoint()
    assert 0 < saved.metadata["progress"]["elapsed_seconds"] < 60
    saved.metadata["progress"]["elapsed_seconds"] = 3600 - 1e-9
    saved.save(run.path / "checkpoints/last.safetensors")
    assert resume(run).summary["steps"] == 4


def test_saves_by_the_clock_leave_no_trace_in_the_metrics(train, interrupted):
    settings = ["trainer.log_every=5", "trainer.checkpoint_every=null"]
    run = interrupted(*settings, "trainer.checkpoint_minutes=1e-9")
    assert run.step == 4
    resume(run).assert_equals(train(*settings))


@pytest.mark.parametrize(
    ("name", "point", "call", "saved"),
    [
        ("SIGTERM", STEP, 3, 3),
        ("SIGINT", STEP, 4, 4),
        ("SIGUSR1", STEP, 6, 6),
        ("SIGTERM", EVALUATION, 1, 4),  # in validation
        ("SIGINT", EVALUATION, 5, 6),  # in the test, after two validations and their samples
    ],
)
def test_a_signal_saves_and_prints_a_command_that_resumes(
    name, point, call, saved, train, inject_before_call, capsys, tmp_path
):
    settings = ["trainer.eval_every=4", "trainer.log_every=2", "loader.eval_batch_size=2"]
    expected, handler = train(*settings), signal.getsignal(signal.Signals[name])
    inject_before_call(*point, send(name), call=call)
    with pytest.raises(SystemExit, match=str(128 + signal.Signals[name])):
        train(*settings, "run_dir=run")
    run = Run(tmp_path / "run")
    assert signal.getsignal(signal.Signals[name]) == handler
    assert run.step == saved
    assert [line["step"] for line in run.lines("valid")] == [4, 6][: (saved > 4) + (call == 5)]
    assert not run.lines("test")
    main(re.search(r"To continue:\n.*samestep (.*)", capsys.readouterr().out)[1].split())
    run.assert_equals(expected)


@pytest.mark.slow
def test_sigkill_in_a_cache_build_a_save_and_a_step_loses_nothing(train, text_file, tmp_path):
    draw = random.Random(1).randint
    settings = ["trainer.max_steps=12", "trainer.eval_every=2", "loader.num_workers=1"]
    for fault in (f"cache {draw(1, 3)}", f"flush {draw(7, 16)}", f"step {draw(1, 5)}"):
        arguments = [f"data.path={text_file}", *SMALL, *settings, "run_dir=run"]
        with start(FAULTY, *arguments, FAULT=f"{fault} SIGKILL") as process:
            assert process.wait(180) == -signal.SIGKILL
    train(*settings, "run_dir=run")
    Run(tmp_path / "run").assert_equals(train(*settings))


@pytest.mark.slow
def test_a_kill_at_any_write_loses_nothing(train, copied_before, tmp_path):
    (tmp_path / "valid.txt").write_text("QZ" * 100)  # so that the best step is an early one
    settings = ["data.valid=valid.txt", "trainer.eval_every=3"]
    copies = copied_before(*FLUSH)
    train(*settings, "run_dir=reference")
    expected = Run(tmp_path / "reference")
    assert (expected.summary["best_step"], len(copies)) == (3, 14)
    for run in list(copies):
        train(*settings, f"run_dir={run.path}")
        run.assert_equals(expected)


def test_a_full_disk_is_one_sentence_and_loses_nothing(train, interrupted):
    run = interrupted()
    script = "import resource, runpy; resource.setrlimit(resource.RLIMIT_FSIZE, (20000, 20000)); "
    script += "runpy.run_module('samestep', run_name='__main__')"
    output = finish(start("-c", script, "train", "resume=run"), succeeds=False)
    assert "could not be written" in output
    assert "Traceback" not in output
    resume(run).assert_equals(train())
    assert not (run.path / "error.txt").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("seed=1", "seed=0 has become 1"),
        ("optim.lr=0.5", "optim.lr=0.015 has become 0.5"),
        ("optim=adamw", "optim.kind=muon has become adamw"),
        ("sampler=sequential", "sampler._target_"),
        ("schedule=cosine", "schedule.shape"),
        ("tokenizer=byte", "tokenizer.kind"),
        ("loader.batch_size=4", "loader.batch_size=8 has become 4"),
        ("model.dropout=0", "model.dropout"),
        ("data.valid_fraction=0.2", "data.valid_fraction=null has become 0.2"),
        ("data.path=other.txt", "text.txt is missing, other.txt is new"),
        ("trainer.max_steps=2", "is at step 3"),
    ],
)
def test_a_change_to_the_steps_is_rejected_by_name(
    change, message, interrupted, run_expecting_error, text_file
):
    text_file.with_name("other.txt").write_text(sentences(200, seed=1))
    run = interrupted()
    files = run.files
    assert message in run_expecting_error("train", "resume=run", change)
    assert message in run_expecting_error(
        "train", f"data.path={text_file}", *SMALL, "run_dir=run", change
    )
    assert run.files == files


def test_an_edit_of_the_data_is_rejected_by_name(interrupted, run_expecting_error, text_file):
    interrupted()
    text_file.write_text(text_file.read_text().replace("cat", "cot", 1))
    assert "text.txt differs" in run_expecting_error("train", "resume=run")


def test_micro_batches_may_change_on_resume(train, interrupted):
    run = resume(interrupted(), "loader.micro_batches=4")
    assert run.losses() == pytest.approx(train().losses(), abs=1e-5)
    train("trainer.max_steps=7", "run_dir=run")
    assert run.config["loader"]["micro_batches"] == 4


def test_a_checkpoint_without_optimizer_state_is_rejected(interrupted, run_expecting_error):
    path = interrupted().path / "checkpoints/last.safetensors"
    replace(Checkpoint.load(path), optimizer={}).save(path)
    assert "optimizer state does not match" in run_expecting_error("train", "resume=run")


def test_newer_fingerprint_version_is_reported(interrupted, run_expecting_error):
    file = interrupted().path / "facts.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | {"fingerprint_version": 2}))
    assert "fingerprint_version=2" in run_expecting_error("train", "resume=run")


def test_a_run_that_failed_before_any_result_gives_way_to_a_corrected_one(train, interrupted):
    run, corrected = interrupted(at=1), ["loader.micro_batches=2", "tokenizer=bpe"]
    resume(run, *corrected).assert_equals(train(*corrected))


def test_a_kept_checkpoint_can_stand_in_for_the_last(train, interrupted, run_expecting_error):
    run = interrupted("trainer.checkpoint_every=2", "trainer.keep_checkpoints=2")
    (run.path / "checkpoints/last.safetensors").unlink()
    assert "copy of a step_N" in run_expecting_error("train", "resume=run")
    shutil.copy("run/checkpoints/step_2.safetensors", "run/checkpoints/last.safetensors")
    resume(run).assert_equals(train())


def test_a_time_limit_added_to_an_unfinished_run_changes_no_step(train, interrupted):
    resume(interrupted(), "trainer.max_minutes=0.5").assert_equals(train())


def test_a_run_and_its_cache_inside_the_data_directory_are_not_data(train, interrupted):
    resume(interrupted("data.path=.")).assert_equals(train("data.path=."))


@pytest.mark.parametrize("name", ["config.yaml", "metrics.jsonl", "checkpoints", "multirun.yaml"])
def test_a_directory_of_other_things_is_rejected(name, run_expecting_error, text_file, tmp_path):
    (tmp_path / name).write_text("mine: 1\n")
    assert str(tmp_path) in run_expecting_error(
        "train", f"data.path={text_file}", *SMALL, "run_dir=."
    )
    assert (tmp_path / name).read_text() == "mine: 1\n"


def test_two_live_runs_cannot_share_a_directory(train, inject_before_call):
    outputs = []
    inject_before_call(
        *STEP, lambda: outputs.append(launch(TRAIN, "resume=run", succeeds=False)), call=2
    )
    train("run_dir=run")
    assert "still active" in outputs[0]


@pytest.mark.parametrize("limit", ["trainer.max_steps=31", "trainer.max_epochs=1"])
def test_an_extended_run_takes_the_learning_rates_and_examples_of_the_longer_run(limit, train):
    run, longer = train(), train("trainer.max_steps=31")
    first = run.lines("train")
    resume(run, limit)
    assert run.lines("train")[:6] == first
    learning_rates = [[line["lr"] for line in each.lines("train")] for each in (run, longer)]
    assert learning_rates[0][6:] == learning_rates[1][6:]
    states = [each.checkpoint().metadata["progress"] for each in (run, longer)]
    assert [(state["epoch"], state["batch_index"]) for state in states] == [(1, 0)] * 2
    assert (run.summary["best_step"], len(run.lines("test"))) == (31, 1)


def test_extending_at_a_constant_rate_equals_the_longer_run(train):
    settings = ["schedule=constant", "schedule.warmup=0", "trainer.eval_every=3"]
    run = train(*settings)
    train(*settings, "trainer.max_steps=12", f"run_dir={run.path}")
    run.assert_equals(train(*settings, "trainer.max_steps=12"))


def test_resume_runs_no_foreign_code_unless_trusted(interrupted, run_expecting_error):
    run = interrupted("sampler._target_=factories.Reversed")
    assert "trust_code=true" in run_expecting_error("train", "resume=run")
    assert resume(run, "trust_code=true").summary["steps"] == 6
    config = run.path / "config.yaml"
    config.write_text(config.read_text().replace("samestep.models.architecture", "factories"))
    assert "trust_code=true" in run_expecting_error("train", "init_from=run")


def test_a_new_run_starts_from_anothers_model_weights_and_tokenizer(
    train, run_expecting_error, inject_before_call, tmp_path
):
    first = train("tokenizer=bpe", "model.rope_base=50", "trainer.max_steps=20")
    (tmp_path / "new.txt").write_text(sentences(100).upper())
    overrides = [
        f"init_from={first.path}",
        "data.path=new.txt",
        "data.seq_len=8",
        "trainer.max_steps=3",
    ]
    assert "model.width=16, not 32" in run_expecting_error("train", *overrides, "model.width=32")
    assert "tokenizer.kind=bpe, not char" in run_expecting_error(
        "train", *overrides, "tokenizer=char"
    )

    inject_before_call(*STEP, kill, call=1)
    with pytest.raises(Killed):
        main(["train", *overrides, "model.dropout=0.3", "run_dir=second"])
    second = resume(Run(tmp_path / "second"), "trainer.max_steps=0", "loader.batch_size=4")
    torch.testing.assert_close(second.checkpoint().weights, first.checkpoint("best").weights)
    assert second.config["model"] == first.config["model"] | {"dropout": 0.3}
    assert len({(run.path / "tokenizer.json").read_text() for run in (first, second)}) == 1
    shutil.rmtree(first.path)
    main(["train", *overrides, "model.dropout=0.3", "loader.batch_size=4", "run_dir=second"])
    assert second.summary["steps"] == 3


def test_weights_for_another_vocabulary_are_rejected(train, run_expecting_error, tmp_path):
    np.save("ids.npy", np.arange(500) % 7)
    ids = train("data.path=ids.npy", "data.vocab_size=7").path / "checkpoints/last.safetensors"
    overrides = ["data.path=ids.npy", "data.seq_len=8", "debug=quick"]
    assert "same vocabulary" in run_expecting_error(
        "train", f"init_from={ids}", *overrides, "data.vocab_size=9"
    )
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps({"itos": dict(enumerate("abcdefg"))}))
    assert "other characters" in run_expecting_error(
        "train", f"init_from={train().path}", *overrides
    )
    assert not (tmp_path / "outputs").exists()
