"""Sweeps, their launchers, their table, and `report`."""

import re
import shlex
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest
import yaml
from faults import STEP, send
from launching import SMALL, TRAIN, Run, finish, launch, start, table, wait_for_steps

from samestep.cli import main
from samestep.reports import curves
from samestep.runs.directory import RunDirectory

GRID = ["seed=0,1", "optim.lr=0.001,0.02"]


@pytest.fixture
def sweep(text_file):
    def sweep(*overrides):
        main(["train", "-m", f"data.path={text_file}", *SMALL, "run_dir=sweep", *overrides])
        return [Run(path) for path in sorted(Path("sweep").glob("[0-9]/"))]

    return sweep


def test_a_sweep_splits_at_commas_and_each_job_equals_its_solo_run(sweep, train, text_file):
    names = ["text.txt", "=b (2)$_$.txt"]
    Path(names[1]).write_text(text_file.read_text().upper())
    for job, name in zip(sweep(f"data.path={','.join(names)}"), names, strict=True):
        job.assert_equals(train(f"data.path={name}"))
    assert [row["data.path"] for row in table("sweep")] == ["text.txt", "'=b (2)$_$.txt"]
    main(["report", "run=sweep"])  # as TeX, that name could not be drawn


def test_the_table_has_the_mean_and_deviation_over_seeds_and_report_repeats_it(sweep, capsys):
    jobs = sweep(*GRID)
    printed, rows = capsys.readouterr().out, table("sweep")
    assert [(row["optim.lr"], row["best"], row["jobs"]) for row in rows] == [
        ("0.001", "", "0 2"),
        ("0.02", "*", "1 3"),
    ]
    for split in ("valid", "test"):
        losses = np.array([job.summary[split]["loss"] for job in jobs]).reshape(2, 2)
        for part, expected in (("mean", losses.mean(0)), ("std", losses.std(0, ddof=1))):
            assert [float(row[f"{split}_loss_{part}"]) for row in rows] == pytest.approx(expected)

    main(["report", "run=sweep"])
    *again, picture = capsys.readouterr().out.splitlines()
    assert "\n".join(again) in printed
    assert matplotlib.image.imread(picture).std() > 0


def test_the_best_is_chosen_on_validation_alone(sweep):
    Path("valid.txt").write_text("QZ" * 100)
    sweep("data.valid=valid.txt", "optim.lr=0.001,0.02")
    slow, fast = table("sweep")
    assert float(fast["test_loss_mean"]) < float(slow["test_loss_mean"])
    assert (slow["best"], fast["best"]) == ("*", "")


def test_tokenizers_are_compared_by_bits_a_byte(sweep):
    sweep("tokenizer=char,word")
    char, word = table("sweep")
    assert float(char["valid_loss_mean"]) < float(word["valid_loss_mean"])
    assert (char["best"], word["best"]) == ("", "*")


def test_a_stopped_sweep_prints_a_command_that_skips_and_resumes(
    inject_before_call, train, text_file, tmp_path, capsys
):
    inject_before_call(*STEP, send("SIGTERM"), call=6 + 2)
    with pytest.raises(SystemExit, match="143"):
        main(["train", f"data.path={text_file}", *SMALL, "-m", "seed=0,1,2"])
    (folder,) = (tmp_path / "outputs").iterdir()
    command = re.search(r"To continue:\n.*samestep (.*)", capsys.readouterr().out)[1]
    assert not (folder / "2").exists()
    main(["report", f"run={folder}"])
    assert "1 finished, 1 unfinished" in capsys.readouterr().out

    files = Run(folder / "0").files
    main(shlex.split(command))
    assert "Resuming after step 2" in capsys.readouterr().out
    assert Run(folder / "0").files == files
    Run(folder / "1").assert_equals(train("seed=1"))
    assert [row["finished"] for row in table(folder)] == ["3"]


def test_another_sweep_overwrites_no_job(sweep, run_expecting_error, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    (job,) = sweep("seed=0", "run_dir=~/sweep")
    files = job.files
    with pytest.raises(SystemExit, match="1"):
        sweep("seed=1,2")
    assert not Path("sweep/1").exists()
    assert "never overwritten" in capsys.readouterr().err
    assert "holds a single run" in run_expecting_error(
        "train", "-m", "run_dir=sweep/0", "debug=quick"
    )
    assert "repeat its command" in run_expecting_error("train", "resume=sweep")
    assert job.files == files


def test_seeds_share_a_row_only_while_their_steps_are_alike(sweep):
    sweep("seed=0", "optim.lr=0.01,0.02")
    sweep("seed=0,1", "optim.lr=0.01,0.02", "trainer.checkpoint_minutes=1")
    assert [row["jobs"] for row in table("sweep")] == ["0 2", "1 3"]
    main(["train", "resume=sweep/0", "trainer.max_steps=7"])
    main(["report", "run=sweep"])
    rows = [(row["trainer.max_steps"], row["jobs"]) for row in table("sweep")]
    assert rows == [("7", "0"), ("6", "1 3"), ("6", "2")]


def test_jobs_are_found_in_folders_of_the_users_own_pattern(sweep):
    sweep("seed=0,1", "hydra.sweep.subdir=seeds/${seed}")
    assert [row["jobs"] for row in table("sweep")] == ["seeds/0 seeds/1"]


def test_failed_jobs_are_shown_and_stop_no_other(sweep, capsys):
    with pytest.raises(SystemExit, match="1"):
        sweep("model.heads=3,2", "optim.lr=1e30,0.01")
    output = capsys.readouterr().out
    assert re.search("Job 0 failed: .*model.heads=3", output)
    assert "Job 2 failed: Training has diverged" in output
    rows = table("sweep")
    assert [(row["failed"], row["best"]) for row in rows] == [("1", "")] * 3 + [("0", "*")]


def test_optuna_gets_the_validation_loss_and_a_repeat_trains_nothing(sweep, inject_before_call):
    search = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=3", "optim.lr=interval(0.001,0.05)"]
    jobs = sweep(*search)
    found = yaml.safe_load(Path("sweep/optimization_results.yaml").read_bytes())
    assert found["best_value"] == min(job.summary["valid"]["loss"] for job in jobs)
    (best,) = (row for row in table("sweep") if row["best"])
    assert float(best["optim.lr"]) == found["best_params"]["optim.lr"]
    inject_before_call(*STEP, pytest.fail)
    assert len(sweep(*search)) == 3


def test_joblib_runs_jobs_side_by_side_and_lets_them_save(sweep, text_file):
    grid = ["seed=0,1", "trainer.eval_every=0", "run_dir=sweep"]
    parallel = ["-m", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "trainer.max_steps=99999"]
    parent = start(TRAIN, f"data.path={text_file}", *SMALL, *grid, *parallel)
    wait_for_steps("sweep/0", "sweep/1")
    parent.terminate()
    assert finish(parent, succeeds=False).count("To continue") == 2
    for job in (Run(Path("sweep/0")), Run(Path("sweep/1"))):
        assert job.step == len(job.losses())


@pytest.mark.slow
def test_submitit_requeues_a_job_that_was_pre_empted(train, text_file, tmp_path):
    settings = ["data.objective._target_=factories.PreEmpted", "seed=1"]
    launcher = ["-m", "hydra/launcher=submitit_local", "run_dir=sweep"]
    assert "1 finished" in launch(TRAIN, f"data.path={text_file}", *SMALL, *settings, *launcher)
    assert "Resuming after step 1" in Path("sweep/0/train.log").read_text()
    Run(tmp_path / "sweep/0").assert_equals(train("seed=1"))


def test_report_shows_a_run_and_draws_its_metrics(train, run_expecting_error, capsys):
    run = train("trainer.eval_every=2")
    panels = curves.draw({"run": [RunDirectory(run.path)]}, "loss").axes
    assert [list(axes.lines[0].get_ydata()) for axes in panels] == [
        run.losses("train"),
        run.losses("valid"),
    ]
    (run.path / "summary.json").unlink()
    with open(run.path / "metrics.jsonl", "a") as metrics:
        metrics.write('{"step": 7, "spl')
    main(["report", f"run={run.path}", "output=my curves.PNG"])
    assert "has not finished" in capsys.readouterr().out
    assert Path("my curves.PNG").read_bytes().startswith(b"\x89PNG")
    assert "holds no run" in run_expecting_error("report", "run=nowhere")
    assert ".png" in run_expecting_error(
        "report", f"run={run.path}", f"output={run.path}/config.yaml"
    )
