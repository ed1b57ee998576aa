"""Runs that earlier releases wrote still open, evaluate and resume.

The directories in tests/stored_runs are never regenerated: a release that cannot read one needs a
migration. Except for format_1, each run was killed before step 28 and has a checkpoint of step 20.
Its uninterrupted.json has the losses of the same run without the kill. For the runs with dropout,
next_examples.json has the input token ids of the three steps that follow the checkpoint.
"""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
from launching import ROOT, Run, table
from safetensors.torch import load_file

import samestep
from samestep.cli import main
from samestep.training.step import TrainingEngine

STORED_RUNS = ROOT / "tests/stored_runs"
RUN_NAMES = sorted(path.parent.name for path in STORED_RUNS.glob("*/config.yaml"))
NEXT_EXAMPLES = json.loads((STORED_RUNS / "next_examples.json").read_bytes())
DROPOUT_RUN_NAMES = sorted(NEXT_EXAMPLES)


def copy_run(name):
    """Return a copy of a stored run, and the overrides that locate its data and code."""
    run = Run(Path(shutil.copytree(STORED_RUNS / name, "run")).absolute())
    candidates = [run.path / file for file in ("data", "rows.tsv", "ids.npy", "text.txt")]
    data_path = next(filter(Path.exists, candidates), STORED_RUNS / "format_1/text.txt")
    overrides = [f"data.path={data_path}", "trainer.device=cpu", "trainer.precision=fp32"]
    if "custom" in name:
        overrides += ["trust_code=true", f"code_dir={run.path}"]
    return run, overrides


def read_tensors(run, prefix):
    """Read the last checkpoint's tensors under `prefix` without samestep's loader."""
    tensors = load_file(run.path / "checkpoints/last.safetensors")
    return {name: tensor.clone() for name, tensor in tensors.items() if name.startswith(prefix)}


def read_optimizer_values(run):
    """Return the sorted moment estimates, which do not depend on key names or tensor layout."""
    tensors = read_tensors(run, "optimizer/").values()
    moments = [tensor.flatten() for tensor in tensors if tensor.ndim and tensor.is_floating_point()]
    return torch.cat(moments).sort().values


@pytest.mark.parametrize("name", RUN_NAMES)
def test_stored_run_opens(name):
    run, _ = copy_run(name)
    if "custom" in name:
        config_file = run.path / "config.yaml"
        config_file.write_text(
            config_file.read_text().replace("code_dir: null", f"code_dir: {run.path}")
        )
    assert isinstance(samestep.load(run.path, trust_code="custom" in name).task, samestep.Task)


@pytest.mark.parametrize("checkpoint", ["best", "last"])
@pytest.mark.parametrize("name", RUN_NAMES)
def test_stored_run_evaluates_to_its_recorded_metrics(name, checkpoint, capsys):
    run, overrides = copy_run(name)
    main(["evaluate", f"run={run.path}", f"checkpoint={checkpoint}", "split=valid", *overrides])
    actual = json.loads(capsys.readouterr().out)["valid"]
    step = run.checkpoint(checkpoint).metadata["progress"]["step"]
    (expected,) = (line for line in run.lines("valid") if line["step"] == step)
    loss_names = [key for key in expected if key.endswith("loss")]
    assert loss_names
    for key in loss_names:
        assert actual[key] == pytest.approx(expected[key], rel=1e-4)


def test_finished_stored_run_evaluates_to_its_summary(capsys):
    run, overrides = copy_run("format_1")
    main(["evaluate", f"run={run.path}", *overrides])
    actual = json.loads(capsys.readouterr().out)
    for split in ("valid", "test"):
        assert actual[split] == pytest.approx(run.summary[split], rel=1e-4)


@pytest.mark.parametrize("name", sorted(set(RUN_NAMES) - set(DROPOUT_RUN_NAMES)))
def test_resume_from_stored_run_matches_reference_losses(name):
    run, overrides = copy_run(name)
    main(["train", f"resume={run.path}", *overrides])
    for split, losses in json.loads((run.path / "uninterrupted.json").read_bytes()).items():
        assert run.losses(split) == pytest.approx(losses, abs=1e-3)


@pytest.mark.parametrize("name", DROPOUT_RUN_NAMES)
def test_resume_with_dropout_restores_weights_and_optimizer_state(name):
    """A resumed run saves before its first step, so that checkpoint shows what was restored."""
    run, overrides = copy_run(name)
    step = run.step
    expected = read_tensors(run, "weights/"), read_optimizer_values(run)
    stored_inode = (run.path / "checkpoints/last.safetensors").stat().st_ino
    (run.path / "summary.json").unlink(missing_ok=True)
    with (run.path / "checkpoints/last.safetensors").open("rb"):  # so the inode is not reused
        main(["train", f"resume={run.path}", f"trainer.max_steps={step}", *overrides])
    assert (run.path / "checkpoints/last.safetensors").stat().st_ino != stored_inode
    assert run.step == step
    actual = read_tensors(run, "weights/"), read_optimizer_values(run)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", DROPOUT_RUN_NAMES)
def test_resume_with_dropout_continues_with_the_next_examples(name, monkeypatch):
    run, overrides = copy_run(name)
    key = "source" if "pairs" in name else "inputs"
    train_step, batches = TrainingEngine.train_step, []

    def record_batch(engine, step, micro_batches, lr_multiplier):
        batches.extend(micro_batch.tensors[key].tolist() for micro_batch in micro_batches)
        return train_step(engine, step, micro_batches, lr_multiplier)

    monkeypatch.setattr(TrainingEngine, "train_step", record_batch)
    main(["train", f"resume={run.path}", f"trainer.max_steps={run.step + 3}", *overrides])
    assert batches == NEXT_EXAMPLES[name]


@pytest.mark.parametrize("name", ["format_4_gpt2_muon", "format_4_t5"])
def test_migrated_run_keeps_its_parameter_roles_when_resumed_again(name):
    run, overrides = copy_run(name)
    overrides += ["trainer.checkpoint_every=1", "trainer.keep_checkpoints=50"]
    main(["train", f"resume={run.path}", *overrides])
    expected = copy.deepcopy(run.checkpoint())
    assert "hidden_transposed" not in expected.metadata["parameter_roles"].values()
    (run.path / "summary.json").unlink()
    shutil.copy(
        run.path / "checkpoints/step_25.safetensors", run.path / "checkpoints/last.safetensors"
    )
    main(["train", f"resume={run.path}", *overrides])
    torch.testing.assert_close(run.checkpoint().weights, expected.weights, rtol=0, atol=0)


def test_stored_loader_state_continues_with_the_recorded_batches():
    directory = STORED_RUNS / "format_4_loader_state"
    stored = json.loads((directory / "state.json").read_bytes())
    loader = samestep.loaders(f"data.path={directory / 'text.txt'}", *stored["overrides"]).train
    loader.load_state_dict(stored["state_dict"])
    batches = [*loader, next(iter(loader))]  # the rest of the epoch, and one batch of the next
    actual = [{key: tensor.tolist() for key, tensor in batch.items()} for batch in batches]
    assert actual == stored["next_batches"]


def test_report_reads_a_sweep_of_format_1():
    for job in ("0", "1"):
        shutil.copytree(STORED_RUNS / "format_1", f"sweep/{job}")
    config_file = Path("sweep/1/config.yaml")
    config_file.write_text(config_file.read_text().replace("lr: 0.015", "lr: 0.5"))
    main(["report", "run=sweep"])
    assert [row["optim.lr"] for row in table("sweep")] == ["0.015", "0.5"]
