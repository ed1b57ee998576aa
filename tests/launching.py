"""Start samestep as a user would, and read what it leaves."""

import csv
import json
import os
import random
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import yaml

from samestep.runs.checkpoint import Checkpoint
from samestep.runs.directory import RunDirectory

ROOT = Path(__file__).parents[1]
TRAIN = ROOT / "train.py"
FAULTY = ROOT / "tests/faults.py"
TORCHRUN = ["-m", "torch.distributed.run"]
TINY = [
    "model.layers=1",
    "model.width=16",
    "model.heads=2",
    "model.dropout=0.1",
    "trainer.max_steps=6",
    "trainer.log_every=1",
    "trainer.device=cpu",
    "trainer.precision=fp32",
]
SMALL = ["tokenizer=char", "data.seq_len=16", "loader.batch_size=8", *TINY]
SMALL_PAIRS = ["data=seq2seq", "tokenizer=word", "tokenizer.vocab_size=300", *TINY]
SMALL_PAIRS += ["loader.max_tokens=90", "data.objective.beam_size=2"]
SMALL_LABELS = ["data=classify", "loader.batch_size=8", "sampler=bucketed", *TINY]
SMALL_TUPLES = ["data=pairs", "data.negative=negative", "loader.batch_size=8", *TINY]


def sentences(count, seed=0):
    choose = random.Random(seed).choice
    who, does = ["The cat", "A dog", "My hen", "Our fox"], ["sees", "likes", "fears", "follows"]
    return "".join(f"{choose(who)} {choose(does)} {choose(who).lower()}.\n" for _ in range(count))


def pairs(count, seed=0):
    """Different lists of digits' names, in German and backwards in English."""
    draw, found = random.Random(seed), {}
    names = list(
        zip(["eins", "zwei", "drei", "vier"], ["one", "two", "three", "four"], strict=True)
    )
    while len(found) < count:
        german, english = zip(*draw.choices(names, k=draw.randint(2, 8)), strict=True)
        found[" ".join(german)] = " ".join(reversed(english))
    return list(found.items())


def labelled(count, seed=0):
    """Different lists of digits' names, each labelled by the last one."""
    return [(english, german.split()[0]) for german, english in pairs(count, seed)]


def triplets(count):
    """Pairs, each with the English of another as its negative, and a score."""
    found = pairs(count)
    return [(*pair, found[row - 1][1], str(len(pair[1]) % 5)) for row, pair in enumerate(found)]


def write_triplets(path, count):
    return write_rows(path, [("text", "text_pair", "negative", "score"), *triplets(count)])


def mixture(kind, **sources):
    """The overrides for a mixture of sources of one `kind`, or each of the one in its keys."""
    overrides = ["data=mix"]
    for name, keys in sources.items():
        overrides.append(f"+data@data.sources.{name}={keys.pop('kind', kind)}")
        overrides += [f"++data.sources.{name}.{key}={value}" for key, value in keys.items()]
    return [*overrides, *TINY]


def write_rows(path, rows, separator="\t"):
    Path(path).write_bytes("".join(separator.join(row) + "\n" for row in rows).encode())
    return Path(path)


def start(*arguments, ranks=1, cwd=None, **env):
    torchrun = [*TORCHRUN, "--standalone", f"--nproc_per_node={ranks}"]
    command = [sys.executable, *(torchrun if ranks > 1 else []), *map(str, arguments)]
    env = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": _python_path()} | env
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, env=env, cwd=cwd, encoding="utf-8", **pipes)


def finish(process, succeeds=True):
    """The output of a started process, which must not hang."""
    try:
        output = process.communicate(timeout=180)[0]
    finally:
        process.terminate()
    assert (process.returncode == 0) == succeeds, output
    return output


def launch(*arguments, succeeds=True, **options):
    return finish(start(*arguments, **options), succeeds)


def _python_path():
    return os.pathsep.join(filter(None, [str(ROOT / "tests"), os.getenv("PYTHONPATH")]))


def wait_for_steps(*folders):
    deadline = time.monotonic() + 120
    while not all(RunDirectory(Path(folder)).has_metrics() for folder in folders):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def table(sweep):
    with open(Path(sweep) / "sweep.csv", newline="") as file:
        return list(csv.DictReader(file))


@dataclass
class Run:
    path: Path

    @property
    def summary(self):
        return json.loads((self.path / "summary.json").read_text())

    @property
    def config(self):
        return yaml.safe_load((self.path / "config.yaml").read_bytes())

    @property
    def predictions(self):
        file = self.path / "predictions/test.txt"
        return file.read_bytes().decode().split("\n")[:-1] if file.exists() else None

    def records(self, split):
        file = self.path / f"predictions/{split}.jsonl"
        return [json.loads(line) for line in file.read_bytes().splitlines()]

    def lines(self, split):
        lines = map(json.loads, (self.path / "metrics.jsonl").read_text().splitlines())
        return [line for line in lines if line["split"] == split]

    def losses(self, split="train"):
        return [line["loss"] for line in self.lines(split)]

    def checkpoint(self, name="last"):
        return Checkpoint.load(self.path / "checkpoints" / f"{name}.safetensors")

    @property
    def step(self):
        return self.checkpoint().metadata["progress"]["step"]

    @property
    def files(self):
        return {path: path.read_bytes() for path in self.path.rglob("*") if path.is_file()}

    def assert_equals(self, other):
        """To the bit, in all but the times."""
        for name in ("last", "best"):
            mine, theirs = self.checkpoint(name), other.checkpoint(name)
            torch.testing.assert_close(mine.weights, theirs.weights, rtol=0, atol=0)
            torch.testing.assert_close(mine.optimizer, theirs.optimizer, rtol=0, atol=0)
        for split in ("train", "valid", "test"):
            assert [*map(_untimed, self.lines(split))] == [*map(_untimed, other.lines(split))]
        mine, theirs = (Run(run.path / "predictions").files for run in (self, other))
        assert {p.name: text for p, text in mine.items()} == {p.name: t for p, t in theirs.items()}
        assert _untimed(self.summary) == _untimed(other.summary)


def _untimed(values):
    return {
        key: value for key, value in values.items() if "second" not in key and "memory" not in key
    }
