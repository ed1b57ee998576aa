"""Every command and the Python API on every kind of data, beside a bare `import torch`."""

import csv
import gzip
from pathlib import Path
from statistics import median

from benchmarks import runs, untuned
from benchmarks.measure import ROOT, Measured, cold, measure, scratch
from benchmarks.runs import CPU, verdict

STEPS, FEW, MANY = 100, 10, 5000  # rows
MISTAKES = {
    "an unknown key": "trainer.max_step=1",
    "a bad value": "optim.lr=-1",
    "an unknown option": "data=lm_windows",
    "a missing file": "data.path=absent.txt",
}
METHODS = {"seq2seq": "translate", "classify": "classify", "glue": "classify", "pairs": "embed"}


def latency() -> None:
    cases = {"samestep --help": ["-m", "samestep", "--help"]}
    cases["train.py --help"] = [ROOT / "train.py", "--help"]
    cases |= {name: [ROOT / "train.py", key] for name, key in MISTAKES.items()}
    cases["generate, a bad option"] = ["-m", "samestep", "generate", "run=absent", "top_p=2"]
    cases["evaluate, a missing run"] = ["-m", "samestep", "evaluate", "run=absent"]
    for name, arguments in cases.items():
        with scratch() as folder:
            rounds = [measure(folder, *arguments, succeeds="help" in name) for _ in range(3)]
        seconds = median(each.seconds for each in rounds)
        print(f"  {name:<26} {seconds:.2f} s; under 1 s: {verdict(seconds < 1)}")


def main() -> None:
    print(f"  import torch {_cell(cold('-c', 'import torch'))}")
    for kind, keys in untuned.kinds().items():
        with scratch() as folder:
            print(f"  {kind}")
            for name, arguments in _commands(kind, keys, folder).items():
                print(f"    {name:<24} {_cell(measure(folder, *arguments))}")


def _commands(kind: str, keys: list[str], folder: Path) -> dict[str, list[str]]:
    run = ["run=run", *["trust_code=true"] * (kind == "custom")]
    commands = {
        "prepare": ["prepare", *keys],
        "inspect": ["inspect", *keys],
        f"train {STEPS} steps": ["train", f"trainer.max_steps={STEPS}", CPU, "run_dir=run", *keys],
        "evaluate": ["evaluate", *run],
        "report": ["report", "run=run"],
        "export": ["export", *run],
    }
    calls = {}
    if method := METHODS.get(kind):
        for count in (FEW, MANY):
            file, output = _write_input(kind, count, folder), f"output={count}.out"
            commands[f"predict {count:,} rows"] = ["predict", *run, f"input={file}", output]
            calls[f"{method}() {count:,} rows"] = f"{method}({_read_input(file)})"
    elif kind != "custom":
        commands["generate"], calls["generate()"] = ["generate", *run], "generate()"
    script = "import csv, samestep; samestep.load('run')."
    return {name: ["-m", "samestep", *each] for name, each in commands.items()} | {
        name: ["-c", script + call] for name, call in calls.items()
    }


def _write_input(kind: str, count: int, folder: Path) -> str:
    """English captions, or the questions and sentences of QNLI's test file."""
    if kind == "seq2seq":
        lines = gzip.decompress(runs.data_file("multi30k/train.en.gz").read_bytes()).splitlines()
        (folder / f"{count}.txt").write_bytes(b"\n".join(lines[:count]))
        return f"{count}.txt"
    lines = runs.data_file("glue/QNLI/test.tsv").read_text(encoding="utf-8").splitlines()
    rows = [line.split("\t")[1:] for line in lines[1 : count + 1]]
    if kind == "pairs":
        (folder / f"{count}.txt").write_text("\n".join(row[1] for row in rows), encoding="utf-8")
        return f"{count}.txt"
    header = ["#1 String", "#2 String"] if kind == "glue" else ["question", "sentence"]
    with (folder / f"{count}.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return f"{count}.csv"


def _read_input(file: str) -> str:
    opened = f"open({file!r}, encoding='utf-8')"
    return f"list(csv.reader({opened}))[1:]" if file.endswith("csv") else f"{opened}.readlines()"


def _cell(done: Measured) -> str:
    return f"{done.seconds:6.1f} s {done.megabytes:6.0f} MB"
