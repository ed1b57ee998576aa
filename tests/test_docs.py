"""Every command and snippet of the docs and of `--help` runs, by bash or by Python.

Files and models are small stand-ins with the docs' names, and long runs are shortened. A block that
follows a file's name and a colon is saved as that file.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from launching import ROOT

from samestep import help

PAGES = ["README.md", "CHANGELOG.md", "docs/*.md", "examples/*/README.md"]
PAGES = [str(file.relative_to(ROOT)) for pattern in PAGES for file in sorted(ROOT.glob(pattern))]
BLOCK = re.compile(r"(?:`(\S+\.(?:py|yaml))`:\n\n)?^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
COMMAND = r"(?:python train\.py|torchrun|samestep) "
# These need SLURM, a second machine or a server, or have a reader's value in capitals. Other tests
# simulate the first three.
NOT_HERE = re.compile(r"#SBATCH|submitit_slurm|--nnodes|example\.org|=DIR|=FILE")
SHORTER = {
    r"max_minutes=\d+": "max_minutes=0.02",
    r"(max_steps=|max_steps: )\d{4,}": r"\g<1>250",
    r"n_trials=\d+": "n_trials=2",
    r"data\.task=\w+,\S+": "data.task=cola,rte",
    r"data\.task=sst2": "data.task=rte",
    r"tensorboard ": "tensorboard --inspect ",  # reads the logs, and serves nothing
    r"make train": "python train.py",  # the environment is there
    r"make test": "make -n -C $ROOT test",
    r"source \.venv/bin/activate": "",
}


def steps_of(page):
    """Each one's file name or else its language, and its text."""
    if page == "--help":
        lines = re.findall(rf"^  ({COMMAND}.*)", "\n".join(help.COMMANDS.values()), re.MULTILINE)
        found = [("sh", line) for line in lines]
    else:
        text = (ROOT / page).read_text()
        found = [(file or language, code) for file, language, code in BLOCK.findall(text)]
        inline = re.findall(rf"`({COMMAND}[^`]*)`", BLOCK.sub("", text))
        found += [("sh", command) for command in inline if re.search("=| --(help|cfg)", command)]
    return [(kind, code) for kind, code in found if kind != "text" and not NOT_HERE.search(code)]


def with_the_runs_that_they_need(steps):
    """A page may use a run that the README makes."""
    text, readme = "\n".join(code for _, code in steps), (ROOT / "README.md").read_text()
    makers = re.finditer(r"^python train\.py .* run_dir=(\S+)", readme, re.MULTILINE)
    first_uses = ((re.search(rf"(run_dir=)?{maker[1]}\b", text), maker[0]) for maker in makers)
    return [("sh", command) for use, command in first_uses if use and not use[1]] + steps


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in [*PAGES, "--help"] if steps_of(page)])
def test_a_pages_commands_and_snippets_run(page):
    import stand_ins  # slow to import

    stand_ins.write_all()
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = os.environ | {
        "PATH": path,
        "ROOT": str(ROOT),
        "OMP_NUM_THREADS": "1",
        "PET_STANDALONE": "1",
    }
    for kind, code in with_the_runs_that_they_need(steps_of(page)):
        for long, short in SHORTER.items():
            code = re.sub(long, short, code)
        if "." in kind:
            Path(kind).parent.mkdir(parents=True, exist_ok=True)
            Path(kind).write_text(code)
            continue
        runner = {"sh": ["bash", "-exo", "pipefail"], "python": [sys.executable]}[kind]
        done = subprocess.run([*runner, "-c", code], env=env, capture_output=True, timeout=900)
        assert done.returncode == 0, f"{code}\n{done.stderr.decode()[-3000:]}"


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_links_lead_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


@pytest.mark.parametrize("command", help.COMMANDS)
def test_each_command_is_listed_and_has_a_short_help_with_an_example(command):
    text = help.of(command, ROOT / "conf")
    assert f"\n  {command} " in help.USAGE
    assert f"\n  samestep {command} " in text
    assert len(text.splitlines()) < 30
    assert max(map(len, text.replace(str(ROOT), "").splitlines())) <= 100
