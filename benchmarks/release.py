"""This checkout against release 0.7.0, on a CPU. The two alternate, and medians are compared."""

import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from benchmarks import multi30k, runs
from benchmarks.measure import ROOT, scratch
from benchmarks.random_models import save_random_model
from benchmarks.runs import CPU, Result, verdict
from benchmarks.untuned import BERT_TINY

RELEASE_COMMIT = "695a51e"
ROUNDS = 3
SST2 = ["data=glue", "data.task=sst2", "model=pretrained", "trainer.eval_every=0"]


@contextmanager
def check_out_release() -> Iterator[Path]:
    """Yield the release's files: `SAMESTEP_RELEASE`, or else a copy from the git history."""
    if directory := os.getenv("SAMESTEP_RELEASE"):
        yield Path(directory).absolute()
        return
    with scratch() as copy:
        archive = subprocess.check_output(["git", "archive", RELEASE_COMMIT], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=copy, check=True)
        yield copy


def compare_speed() -> None:
    sst2 = runs.data_file("glue/SST-2/train.tsv").parent
    treebank = runs.data_file("ptb/ptb.test.txt")
    base_model = ["model=base", "data.seq_len=256", "loader.batch_size=16", "model.dropout=0"]
    short = ["trainer.eval_every=0", "data.test_fraction=0"]
    workloads = {
        "shakespeare_fast": (runs.shakespeare(), "experiment=shakespeare_fast"),
        "default language model": (treebank, "trainer.max_steps=100", *short),
        "6 layers of width 384": (treebank, *base_model, "trainer.max_steps=8", *short),
        "Multi30k": (multi30k.folder(), *multi30k.NAMED, "trainer.max_steps=60", *short),
        "default classifier": (sst2, "data=glue", "data.task=sst2", "trainer.max_steps=1000"),
        "BERT-Tiny": (sst2, *SST2, f"model.name={BERT_TINY}", "trainer.max_steps=400"),
    }
    with check_out_release() as release, scratch() as directory:
        for name, (data, *overrides) in workloads.items():
            _compare(name, 1, release, data, *overrides)
        electra = save_random_model("ELECTRA-small", directory)
        overrides = [*SST2, f"model.name={electra}", "sampler=random", "trainer.max_steps=20"]
        _compare("ELECTRA-small", 2, release, sst2, *overrides)


def _compare(name: str, target: float, release: Path, data: Path, *overrides: str) -> None:
    rounds = [
        [runs.samestep(data, *overrides, CPU, checkout=path) for path in (ROOT, release)]
        for _ in range(ROUNDS)
    ]

    def get_medians(read: Callable[[Result], float]) -> list[float]:
        return [median(map(read, results)) for results in zip(*rounds, strict=True)]

    current, previous = get_medians(lambda result: result.summary["train_seconds"])
    whole = "{:.1f} s against {:.1f}".format(*get_medians(lambda result: result.seconds))
    print(
        f"  {name:<24} training {current:5.1f} s against {previous:5.1f}  "
        f"{previous / current:.2f}x; {target}x: {verdict(previous >= target * current):<6}  "
        f"whole process {whole}"
    )


def compare_quality() -> None:
    """Validation metrics over three seeds, with each version's own dropout."""
    sst2 = runs.data_file("glue/SST-2/train.tsv").parent
    bert_tiny = [*SST2, f"model.name={BERT_TINY}", "trainer.max_epochs=1"]
    final_only = ["trainer.eval_every=0"]
    workloads = {
        "Penn Treebank": ("loss", runs.data_file("ptb/ptb.test.txt")),
        "Multi30k": (
            "bleu",
            multi30k.folder(),
            *multi30k.NAMED,
            "trainer.max_epochs=2",
            *final_only,
        ),
        "SST-2": ("accuracy", sst2, "data=glue", "data.task=sst2"),
        "SST-2, BERT-Tiny": ("accuracy", sst2, *bert_tiny),
    }
    with check_out_release() as release:
        for name, (metric, data, *overrides) in workloads.items():
            print(f"  {name}")
            for label, path in (("this checkout", ROOT), ("0.7.0", release)):
                seeds = (f"seed={seed}" for seed in range(3))
                results = [runs.samestep(data, *overrides, seed, checkout=path) for seed in seeds]
                runs.report(f"  {label}", metric, [result.figures(metric) for result in results])
