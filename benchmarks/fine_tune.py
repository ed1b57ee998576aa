"""An epoch of SST-2 at batch 32, against transformers' Trainer at the same learning rate."""

import shutil
import tempfile
from pathlib import Path

from benchmarks import runs
from benchmarks.runs import report, verdict
from benchmarks.untuned import BERT_TINY

PEERS = [("Trainer", "", 3), ("Trainer at its fastest", "fast", 1.5)]
SLICE = 2400  # rows


def bert_tiny() -> None:
    folder = runs.data_file("glue/SST-2/train.tsv").parent
    _compare(folder, BERT_TINY, 3e-4, seeds=3)


def distilbert() -> None:
    whole = runs.data_file("glue/SST-2/train.tsv")
    with tempfile.TemporaryDirectory() as folder:
        lines = whole.read_bytes().splitlines(keepends=True)
        Path(folder, "train.tsv").write_bytes(b"".join(lines[: 1 + SLICE]))
        shutil.copy(whole.with_name("dev.tsv"), folder)
        _compare(Path(folder), "distilbert/distilbert-base-uncased", 3.5e-5, seeds=1)


def _compare(folder: Path, model: str, rate: float, seeds: int) -> None:
    """Every run is scored once, at its end."""
    keys = ["data=glue", "data.task=sst2", "model=pretrained", f"model.name={model}"]
    keys += ["trainer.max_epochs=1", "trainer.eval_every=0", f"optim.lr={rate}"]
    results = [runs.samestep(folder, *keys, f"seed={seed}") for seed in range(seeds)]
    ours = report("samestep", "accuracy", [result.figures("accuracy") for result in results])
    for name, mode, target in PEERS:
        script = ("hf_trainer.py", folder, model, rate)
        figures = [runs.trainer(*script, seed, mode) for seed in range(seeds)]
        seconds, accuracy = report(name, "accuracy", figures)
        met = seconds >= target * ours[0] and ours[1] >= accuracy - 0.005
        print(f"    {seconds / ours[0]:.1f}x; {target}x at its accuracy: {verdict(met)}")
