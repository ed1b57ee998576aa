"""samestep as pip installs it, with no extra, used far from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from launching import ROOT, Run, table

pytestmark = pytest.mark.slow
_OF_THE_PACKAGE = ["src", "conf", "pyproject.toml", "README.md", ".gitignore"]


def run(*command, succeeds=True):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=1500)
    assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(params=["wheel", "git"])
def installed(request, tmp_path):
    """The folder of a clean environment's programs. What it was installed from is gone."""
    (source := tmp_path / "source").mkdir()
    run("cp", "-r", *(ROOT / name for name in _OF_THE_PACKAGE), source)
    if request.param == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", source, source)
        (package,) = source.glob("*.whl")
    else:
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.org"]
        for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
            run(*git, *arguments)
        package = f"git+{source.as_uri()}"
    run(sys.executable, "-m", "venv", "env")
    run("env/bin/pip", "install", "-c", ROOT / "constraints.txt", package)
    shutil.rmtree(source)
    yield tmp_path / "env/bin"
    shutil.rmtree(tmp_path / "env")  # gigabytes


def test_it_trains_sweeps_and_runs_under_torchrun_without_transformers(installed, train):
    samestep, keys = installed / "samestep", [*train.settings, "loader.micro_batches=2"]
    assert "transformers" not in run(installed / "pip", "list")
    assert "experiment=" in run(samestep, "train", "--help")
    run(samestep, "train", *keys, "run_dir=alone")
    run(samestep, "train", *keys, "-m", "seed=0,1", "run_dir=sweep")
    two = [installed / "torchrun", "--standalone", "--nproc_per_node=2"]
    run(*two, "-m", "samestep", "train", *keys, "run_dir=two")
    expected = train("loader.micro_batches=2").losses()
    for folder in ("alone", "sweep/0", "two"):
        assert Run(Path(folder)).losses() == pytest.approx(expected, abs=1e-4)
    assert table("sweep")[0]["finished"] == "2"

    for command in ("evaluate", "generate", "report", "inspect", "export"):
        run(samestep, command, "run=alone")
    assert Path("alone/export/config.json").exists()
    kinds = "data=seq2seq,classify,glue,pairs,mix,lm_stream"
    run(samestep, "train", "-m", kinds, "debug=quick", "run_dir=kinds")
    code = "import samestep; print(samestep.load('kinds/1').classify(['The dog sees the cat.']))"
    assert run(installed / "python", "-c", code).startswith("['")

    message = run(samestep, "train", "model=pretrained", "model.name=gpt2", succeeds=False)
    assert "pip install transformers" in message
    assert message.count("\n") == 1
