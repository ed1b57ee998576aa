"""Multi30k, German to English, against JoeyNMT: training time, BLEU, and beam search."""

import time
from pathlib import Path

from benchmarks import runs
from benchmarks.measure import ROOT, cold, scratch
from benchmarks.runs import verdict
from samestep.cli import main as samestep_command

FILES = {"source": "de", "target": "en", "train": "train", "valid": "val"}
FILES |= {"test": "test_2016_flickr"}
NAMED = ["data=seq2seq", *(f"data.{key}={value}" for key, value in FILES.items())]
# The shape and vocabulary of benchmarks/joey.py, trained until its outputs have their true length.
SAME_SIZE = ["model.layers=3", "model.width=256", "model.heads=4", "model.feed_forward=512"]
SAME_SIZE += ["data.vocabulary=joint", "tokenizer.vocab_size=4000", "trainer.max_epochs=1"]


def folder() -> Path:
    return runs.data_file("multi30k/train.de.gz").parent


def main() -> None:
    with scratch() as work:
        done = cold(ROOT / "benchmarks/joey.py", folder(), work)
    joey, seconds = done.figures, done.figures["train_seconds"]
    print(
        f"  {'JoeyNMT':<26} {seconds:6.0f} s of training  BLEU {joey['bleu']:.2f}  "
        f"beam search {joey['beam_seconds']:.1f} s  {done.megabytes:.0f} MB",
    )
    _train("experiment=multi30k_fast", [], seconds, max(37.4, joey["bleu"]), share=1 / 8)
    beam_search(joey["beam_seconds"])
    _train("experiment=multi30k", [], seconds, 42, share=1)
    _train(NAMED[0], NAMED[1:], seconds, 35, share=None)


def _train(name: str, keys: list[str], theirs: float, target: float, share: float | None) -> None:
    result = runs.samestep(folder(), name, *keys)
    seconds, valid, test = (result.summary[key] for key in ("train_seconds", "valid", "test"))
    met = test["bleu"] >= target and (share is None or seconds <= share * theirs)
    print(
        f"  {name:<26} {seconds:6.0f} s of training  BLEU {test['bleu']:.2f}  chrF "
        f"{test['chrf']:.2f}  valid BLEU {valid['bleu']:.2f}  {result.seconds:.0f} s in all  "
        f"{result.megabytes:.0f} MB  {theirs / seconds:.1f}x; {target:.1f}: {verdict(met)}",
    )


def beam_search(theirs: float) -> None:
    """JoeyNMT's clock runs from text to ids. Ours also loads the model, and writes the file."""
    with scratch() as work:
        run = work / "run"
        trained = runs.samestep(folder(), *NAMED, *SAME_SIZE, "trainer.eval_every=0", keep_in=run)
        sources = folder() / "test_2016_flickr.de.gz"
        command = ["predict", f"run={run}", f"input={sources}", f"output={work}/out.txt"]
        command += ["overwrite=true"]
        whole = cold("-m", "samestep", *command).seconds
        import samestep.commands.predict  # noqa: F401 (their clock has no imports either)

        started = time.perf_counter()
        samestep_command(command)
        seconds = time.perf_counter() - started
    print(
        f"  beam search: JoeyNMT {theirs:.1f} s, samestep {seconds:.1f} s at BLEU "
        f"{trained.summary['test']['bleu']:.1f} ({whole:.1f} s with start-up)  "
        f"{theirs / seconds:.1f}x; 10x: {verdict(theirs / seconds >= 10)}",
    )
