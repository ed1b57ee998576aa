import itertools
import json
import math
from pathlib import Path

import pytest
import torch
from faults import STEP, send
from launching import SMALL, Run, launch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from samestep.cli import main
from samestep.tasks.lm import LanguageModel


def test_a_run_learns_and_writes_a_complete_directory(train, capsys):
    run = train("trainer.max_steps=60", "trainer.log_every=20", "trainer.eval_every=30")
    names = {str(path.relative_to(run.path)) for path in run.path.rglob("*")}
    assert {name for name in names if not name.startswith("tensorboard/")} == {
        *("config.yaml", "metrics.jsonl", "summary.json", "tokenizer.json", "train.log"),
        *("checkpoints", "checkpoints/best.safetensors", "checkpoints/last.safetensors"),
        *("tensorboard", "facts.json", ".lock"),
    }
    assert [line["step"] for line in run.lines("train")] == [20, 30, 40, 60]
    assert [line["step"] for line in run.lines("valid")] == [30, 60]
    summary = run.summary
    assert summary["steps"] == 60
    assert summary["valid"]["loss"] == min(run.losses("valid")) < 3  # guessing gives 5.5
    assert set(summary["test"]) == {"rows", "tokens", "loss", "perplexity", "bits_per_byte"}

    board = EventAccumulator(str(run.path / "tensorboard")).Reload()
    scalars = {"train/loss", "train/lr", "train/grad_norm", "train/tokens_per_second", "valid/loss"}
    assert scalars <= set(board.Tags()["scalars"])
    sample = board.Tensors("sample/text_summary")[-1].tensor_proto.string_val[0].decode()
    assert all(line.startswith("    ") for line in sample.split("\n"))  # so it is not markup

    output = capsys.readouterr().out
    assert "\r" not in output
    assert f"generate run={run.path.name}" in output
    assert set(output.splitlines()) <= set((run.path / "train.log").read_text().splitlines())


def test_seed_zero_is_a_seed(train):
    first, again, other = train("seed=0"), train("seed=0"), train("seed=1")
    assert first.losses() == again.losses() != other.losses()


def test_validating_changes_no_weight(train):
    always, never = (
        train("trainer.eval_every=1"),
        train("data.valid_fraction=0.05", "trainer.eval_every=0"),
    )
    assert (len(always.lines("valid")), len(never.lines("valid"))) == (6, 1)
    torch.testing.assert_close(
        always.checkpoint().weights, never.checkpoint().weights, rtol=0, atol=0
    )


def test_dropout_is_on_in_training(train):
    assert train("model.dropout=0.5").losses()[2:] != train("model.dropout=0").losses()[2:]


def test_accumulation_equals_one_large_batch(train):
    expected, actual = (train(f"loader.micro_batches={count}") for count in (1, 3))
    assert actual.losses() == pytest.approx(expected.losses(), abs=1e-5)


def test_patience_stops_the_run_and_the_best_checkpoint_is_tested(train, tmp_path):
    for name in ("valid.txt", "test.txt"):
        (tmp_path / name).write_text("QZ" * 100)
    held_out = ["data.valid=valid.txt", "data.test=test.txt"]
    run = train(*held_out, "trainer.max_steps=100", "trainer.eval_every=2", "trainer.patience=3")
    summary = run.summary
    assert summary["steps"] == summary["best_step"] + 6 < 100
    assert summary["test"] == summary["valid"]
    assert summary["valid"]["loss"] == min(run.losses("valid")) < run.losses("valid")[-1]
    assert run.checkpoint("last").metadata["progress"]["step"] == summary["steps"]


def test_without_held_out_text_the_last_weights_are_the_best(train):
    run = train("data.valid_fraction=0", "data.test_fraction=0", "trainer.eval_every=2")
    assert set(run.summary) == {"steps", "best_step", "train_seconds"}
    assert run.checkpoint("best").metadata["progress"]["step"] == 6


def test_no_steps_evaluates_the_untrained_model(train):
    summary = train("trainer.max_steps=0").summary
    assert summary["steps"] == 0
    assert summary["valid"]["loss"] == pytest.approx(math.log(257))


@pytest.mark.parametrize(
    ("limits", "steps"), [(["max_epochs=2"], 0), (["max_epochs=9", "max_steps=4"], 4)]
)
def test_an_explicit_limit_cancels_the_default_ones_and_the_first_reached_wins(
    limits, steps, text_file, tmp_path
):
    small = [override for override in SMALL if "max_steps" not in override]
    overrides = [f"trainer.{limit}" for limit in limits]
    main(["train", f"data.path={text_file}", *small, "debug=quick", *overrides, "run_dir=run"])
    tokens = len(text_file.read_text()) - 2 * math.ceil(len(text_file.read_text()) / 20)
    expected = steps or 2 * math.ceil(tokens // 16 / 8)
    assert json.loads((tmp_path / "run/summary.json").read_text())["steps"] == expected


def test_a_time_limit_alone_drives_the_schedule(train):
    run = train("trainer.max_steps=null", "trainer.max_minutes=0.02", "trainer.eval_every=0")
    learning_rates = [line["lr"] for line in run.lines("train")]
    assert learning_rates[-1] < max(learning_rates) / 2


def test_a_time_limit_that_is_not_reached_changes_no_step(train):
    assert train("trainer.max_minutes=5").losses() == train().losses()


@pytest.mark.parametrize("optim", ["muon", "adamw"])
def test_a_diverged_run_stops_and_saves_no_broken_weights(
    optim, run_expecting_error, text_file, tmp_path
):
    overrides = [f"optim={optim}", "optim.lr=1e30", "trainer.checkpoint_every=1", "run_dir=run"]
    assert "lower optim.lr" in run_expecting_error(
        "train", f"data.path={text_file}", *SMALL, *overrides
    )
    run = Run(tmp_path / "run")
    assert not (run.path / "summary.json").exists()
    assert "NaN" not in (run.path / "metrics.jsonl").read_text()
    saved = run.checkpoint()
    assert all(t.isfinite().all() for t in [*saved.weights.values(), *saved.optimizer.values()])


@pytest.mark.parametrize("non_finite", ["loss", "gradient"])
def test_divergence_is_reported_with_its_own_step(
    non_finite, run_expecting_error, text_file, monkeypatch
):
    forward, steps = LanguageModel.forward, itertools.count(1)

    def corrupt_step_4(task, batch):
        loss, targets = forward(task, batch)
        if next(steps) == 4:
            if non_finite == "loss":
                return loss + math.inf, targets  # its gradient is finite
            loss.register_hook(lambda grad: grad * math.nan)
        return loss, targets

    monkeypatch.setattr(LanguageModel, "forward", corrupt_step_4)
    arguments = [f"data.path={text_file}", *SMALL, "trainer.log_every=5"]
    assert "at step 4 is not finite" in run_expecting_error("train", *arguments)


def test_only_the_newest_step_checkpoints_are_kept(train, capsys):
    run = train("trainer.max_steps=11", "trainer.checkpoint_every=2", "trainer.keep_checkpoints=2")
    names = sorted(path.stem for path in (run.path / "checkpoints").iterdir())
    assert names == ["best", "last", "step_10", "step_8"]
    capsys.readouterr()
    main(["evaluate", f"run={run.path}", "checkpoint=step_8", "trainer.precision=fp32"])
    assert json.loads(capsys.readouterr().out)["valid"]["loss"] > run.summary["valid"]["loss"]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("optim", ["muon", "adamw"])
def test_half_precision_approximates_fp32(train, optim, precision):
    full, half = (train(f"optim={optim}", f"trainer.precision={p}") for p in ("fp32", precision))
    assert half.losses() != full.losses()
    assert half.losses() == pytest.approx(full.losses(), abs=0.05)


def test_fp16_skips_an_overflowing_step_halves_the_scale_and_resumes(
    train, monkeypatch, inject_before_call
):
    monkeypatch.setattr("samestep.optim.gradients._INITIAL_LOSS_SCALE", 2.0**20)
    overrides = ["trainer.precision=fp16", "trainer.max_steps=30"]
    expected = train(*overrides)
    skipped_count = sum(line["grad_norm"] == 0 for line in expected.lines("train"))
    assert 3 < skipped_count < 20
    checkpoint = expected.checkpoint()
    assert checkpoint.metadata["progress"]["loss_scaler"][0] == 2.0 ** (20 - skipped_count)
    assert checkpoint.optimizer["model.head.weight/step"] == 30 - skipped_count
    assert expected.losses()[-1] < expected.losses()[0] - 0.5

    inject_before_call(*STEP, send("SIGTERM"), call=3)
    with pytest.raises(SystemExit, match="143"):
        train(*overrides, "run_dir=run")
    main(["train", "resume=run"])
    Run(Path("run")).assert_equals(expected)


def test_logs_describe_the_run_and_count_its_tokens(train, train_labels, capsys):
    run = train("loader.micro_batches=2")
    output = capsys.readouterr().out
    parameter_count = sum(weight.numel() for weight in run.checkpoint().weights.values())
    for text in (
        f"Model: transformer with 1 layer of width 16, {parameter_count:,} trainable parameters.",
        "Training on cpu in float32, 1 process.",
        "hidden: muon at lr 0.015, 3,072 parameters",
        "Batch size: 8 examples.",
        "CUDA graphs: off (no CUDA device). Compilation: off",
    ):
        assert text in output
    assert [line["tokens_seen"] for line in run.lines("train")] == [128 * n for n in range(1, 7)]
    assert 100 < run.lines("train")[0]["peak_memory_mb"] < 20_000
    line = train_labels().lines("train")[0]
    assert line["tokens_per_second"] / line["rows_per_second"] == pytest.approx(
        line["tokens_seen"] / 8
    )


def test_training_on_a_cpu_does_not_import_the_compiler(text_file):
    script = "import sys; from samestep.cli import main; main(sys.argv[1:]); "
    script += "print('Compiler imported:', 'torch._dynamo' in sys.modules)"
    output = launch("-c", script, "train", f"data.path={text_file}", *SMALL)
    assert "Compiler imported: False" in output
