"""samestep never deletes or replaces a file that it did not write."""

import shutil
from pathlib import Path

import pytest
from launching import ROOT, table
from matplotlib.figure import Figure

from samestep.cli import main
from samestep.reports import curves
from samestep.runs.directory import RunDirectory

USER_TEXT = "written by the user\n"


def write_user_files(directory, *names):
    paths = [Path(directory, name) for name in names]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(USER_TEXT)
    return paths


def assert_unchanged(paths):
    assert [path.read_text() for path in paths] == [USER_TEXT] * len(paths)


@pytest.fixture
def sweep_directory():
    shutil.copytree(ROOT / "tests/stored_runs/format_1", "sweep/0")
    return Path("sweep")


def test_training_keeps_files_that_resemble_temporary_files(train):
    paths = write_user_files("run", "config.draft", "summary.draft", ".samestep-notes.tmp/a")
    train("run_dir=run")
    paths += write_user_files("run/checkpoints", "last.draft", ".tmpnotes")
    leftover = write_user_files(f"run/checkpoints/.samestep-{'0' * 32}.tmp", "last.safetensors")[0]
    train("run_dir=run", "trainer.max_steps=7")
    assert_unchanged(paths)
    assert not leftover.parent.exists()


@pytest.mark.parametrize("name", ["error.txt", "profile.json", "swept.json"])
def test_new_run_rejects_directory_with_a_file_it_would_replace(name, train, run_expecting_error):
    paths = write_user_files("run", name)
    assert name in run_expecting_error("train", *train.settings, "run_dir=run")
    assert_unchanged(paths)


def test_sweep_job_keeps_a_user_error_file(train):
    paths = write_user_files("sweep/0", "error.txt")
    for _ in range(2):
        with pytest.raises(SystemExit):
            train("-m", "seed=0", "run_dir=sweep")
    assert_unchanged(paths)


def test_repeated_sweep_job_removes_its_own_error_file(train):
    with pytest.raises(SystemExit):
        train("-m", "model.heads=3", "run_dir=sweep")
    assert Path("sweep/0/error.txt").exists()
    train("-m", "run_dir=sweep")
    assert not Path("sweep/0/error.txt").exists()


def test_sweep_keeps_a_user_csv(train, capsys):
    paths = write_user_files("sweep", "sweep.csv")
    train("-m", "seed=0", "run_dir=sweep")
    assert "overwrite=true" in capsys.readouterr().out
    assert_unchanged(paths)


def test_report_replaces_user_files_only_with_overwrite(sweep_directory, run_expecting_error):
    figure, csv, draft = write_user_files(sweep_directory, "paper.png", "sweep.csv", "paper.draft")
    assert "overwrite=true" in run_expecting_error("report", "run=sweep", f"output={figure}")
    main(["report", "run=sweep"])
    assert_unchanged([figure, csv, draft])
    main(["report", "run=sweep", f"output={figure}", "overwrite=true"])
    assert figure.read_bytes().startswith(b"\x89PNG")
    assert table("sweep")[0]["jobs"] == "0"
    assert_unchanged([draft])


def test_report_keeps_a_user_matplotlib_figure(sweep_directory, run_expecting_error):
    Figure().savefig(sweep_directory / "curves.png")
    assert "overwrite=true" in run_expecting_error("report", "run=sweep")


def test_report_refreshes_its_own_files(sweep_directory):
    figure = sweep_directory / "curves.png"
    curves.draw({"run": [RunDirectory(sweep_directory / "0")]}, "loss").savefig(figure)  # untagged
    for job in ("1", "2"):
        previous = figure.read_bytes()
        shutil.copytree(sweep_directory / "0", sweep_directory / job)
        main(["report", "run=sweep"])
        assert figure.read_bytes() != previous
    assert table("sweep")[0]["jobs"] == "0 1 2"
