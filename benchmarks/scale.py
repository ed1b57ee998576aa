"""Time and peak memory at one size and at ten times that, and preparing against the libraries."""

import csv
import re
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import tokenizers

from benchmarks import runs
from benchmarks.loader import loading
from benchmarks.measure import TORCHRUN, measure, scratch
from benchmarks.runs import verdict
from samestep import process
from samestep.data import samplers, text
from samestep.runs.directory import RunDirectory

_QUICK = ["model=tiny", "trainer.max_steps=1", "run_dir=run"]


def of_text() -> None:
    for megabytes in (200, 2000):
        with scratch() as folder:
            _write_text(folder / "text.txt", megabytes)
            peak = _show(f"prepare {megabytes:,} MB", folder, "prepare", "data.path=text.txt")
            print(f"    under 1,000 MB: {verdict(peak < 1000)}")
            logged = RunDirectory(folder / "run").has_metrics
            _show(
                "  then to the first step",
                folder,
                "train",
                "data.path=text.txt",
                *_QUICK,
                until=logged,
            )
            if megabytes == 200:
                _share_tokens(folder)
    with scratch() as folder:
        _write_text(folder / "text.txt", 2)
        _show("", folder, "train", "data.path=text.txt", *_QUICK)
        for megabytes in (2, 20):
            _write_text(folder / "input.txt", megabytes)
            _show(f"evaluate {megabytes} MB", folder, "evaluate", "run=run", "input=input.txt")


def _share_tokens(folder: Path) -> None:
    """Pss is a process's share of the pages that it maps, so its sum counts each page once."""
    keys = ["data.path=text.txt", "model=tiny", "loader.num_workers=2", "run_dir=four"]
    ids = max((folder / "cache").glob("tokens-*/ids"), key=lambda file: file.stat().st_size)
    mapping = re.compile(rf"{re.escape(str(ids))}\n(?:.*\n)*?Pss: +(\d+)")

    def measured() -> bool:
        if not RunDirectory(folder / "four").has_metrics():
            return False
        shares = []
        for file in Path("/proc").glob("[0-9]*/smaps"):
            with suppress(OSError):
                shares += map(int, mapping.findall(file.read_text()))
        held, size = sum(shares) * 1024 / 1e6, ids.stat().st_size / 1e6
        print(f"    4 ranks with 2 workers: {len(shares)} maps hold {held:.0f} of {size:.0f} MB")
        return True

    arguments = [
        *TORCHRUN,
        "--nproc_per_node=4",
        "-m",
        "samestep",
        "train",
        *keys,
        "trainer.max_steps=200",
    ]
    measure(folder, *arguments, "trainer.log_every=150", until=measured)


def of_odd_text() -> None:
    with scratch() as folder:
        _write_text(folder / "line.txt", 500, end=" ")
        _show("prepare 500 MB on one line", folder, "prepare", "data.path=line.txt")
        arguments = ["prepare", "data=classify", "data.path=line.txt"]
        _show("refuse it as a table", folder, *arguments, succeeds=False)
        # Like Chinese: 3,000 characters by Zipf's law, and a full stop for a space.
        random, letters = np.random.default_rng(0), np.array([0x3002, *range(0x4E00, 0x59B8)])
        shares = 1 / np.arange(2, len(letters) + 2)
        with (folder / "han.txt").open("w", encoding="utf-8") as file:
            for _ in range(33):
                codes = random.choice(letters, 10**6, p=shares / shares.sum())
                file.write(codes.astype("<u4").tobytes().decode("utf-32-le"))
        _show("prepare 100 MB without spaces", folder, "prepare", "data.path=han.txt")


def of_tables() -> None:
    with scratch() as folder:
        for rows in (100_000, 1_000_000):
            _write_table(folder / f"{rows}.csv", rows)
            for kind in ("data=classify", "data=seq2seq data.source=text data.target=label"):
                arguments = ["prepare", *kind.split(), f"data.path={rows}.csv"]
                _show(f"prepare {rows:,} rows, {kind.split()[0]}", folder, *arguments)
        _show("", folder, "train", "data=classify", "data.path=100000.csv", *_QUICK)
        for command, output in (
            ("evaluate", []),
            ("predict", ["output=out.csv", "overwrite=true"]),
        ):
            for rows in (30_000, 300_000):
                _write_table(folder / "input.csv", rows)
                arguments = [command, "run=run", "input=input.csv", *output]
                _show(f"{command} {rows:,} rows", folder, *arguments)


def of_plans() -> None:
    with scratch() as folder:
        for name in samplers.BY_NAME:
            found = [measure(folder, "-m", __name__, name, rows) for rows in (10**6, 10**7)]
            figures = [f"{float(output):6.2f} s {peak:6.0f} MB" for _, peak, output in found]
            print(f"  plan 1 and 10 million rows, {name:<15}", *figures)


def _plan(name: str, rows: int) -> float:
    import torch  # noqa: F401 (a run has it, and `distributed` would be timed importing it)

    process.tune()
    random, sampler = np.random.default_rng(0), samplers.BY_NAME[name]()
    limits = loading(batch_size=64)
    if name == "token_budget":
        limits = loading(batch_size=None, max_tokens=4096)
    shape, most = {"text_numbers": ((rows, 2), rows), "classes": (rows, 1000)}.get(
        getattr(sampler, "reads", None), ((rows, 2), 60)
    )
    read, started = random.integers(1, most, shape), time.perf_counter()
    sampler.plan(read, 0, 0, limits)
    return time.perf_counter() - started


def against_libraries() -> None:
    """All use one tokenizer, already fitted. Only samestep's time includes starting Python."""
    import datasets

    datasets.disable_progress_bars()
    with scratch() as folder:
        _write_text(file := folder / "text.txt", 100)
        _write_text(folder / "small.txt", 5)
        _show("", folder, "train", "data.path=small.txt", *_QUICK)
        named = ["tokenizer=pretrained", "tokenizer.name=run/tokenizer.json"]
        ours = measure(folder, "-m", "samestep", "prepare", "data.path=text.txt", *named)[0]
        backend = tokenizers.Tokenizer.from_file(str(folder / "run/tokenizer.json"))
        pieces = list(text.read_pieces([file], None, "utf-8"))

        def bare(at_once: int) -> None:
            for start in range(0, len(pieces), at_once):
                backend.encode_batch_fast(pieces[start : start + at_once])

        def encode(batch: dict[str, list[str]]) -> dict[str, list[list[int]]]:
            return {"ids": [each.ids for each in backend.encode_batch_fast(batch["text"])]}

        def mapped(processes: int | None) -> None:
            lines = datasets.Dataset.from_text(str(file), cache_dir=f"{folder}/hf{processes}")
            lines.map(encode, batched=True, num_proc=processes, remove_columns="text")

        call = min(_seconds(bare, at_once) for at_once in (64, 1024))
        print(f"  samestep {ours:.1f} s; the batch call alone {call:.1f} s")
        print(f"    {ours / call:.2f}x its time; 1.15x: {verdict(ours <= 1.15 * call)}")
        for processes in (None, 2):
            theirs = _seconds(mapped, processes)
            print(f"  datasets.map, num_proc={processes}: {theirs:.1f} s, {theirs / ours:.2f}x")


def _seconds(work: Callable[..., None], *arguments: object) -> float:
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def _write_text(path: Path, megabytes: int, end: str = "\n") -> None:
    lines = runs.data_file("wikitext-2/test.txt").read_text(encoding="utf-8").splitlines()
    random = np.random.default_rng(megabytes)
    with path.open("w", encoding="utf-8") as file:
        while file.tell() < megabytes * 10**6:
            file.writelines(lines[i] + end for i in random.integers(len(lines), size=99))


def _write_table(path: Path, rows: int) -> None:
    """Sentences of SST-2, each made different by a number."""
    lines = runs.data_file("glue/SST-2/train.tsv").read_text(encoding="utf-8").splitlines()[1:]
    chosen = (
        lines[i].split("\t") for i in np.random.default_rng(0).integers(len(lines), size=rows)
    )
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerow(["text", "label"])
        csv.writer(file).writerows(
            [f"{words}{n}", label] for n, (words, label) in enumerate(chosen)
        )


def _show(name: str, folder: Path, *arguments: str, **how: object) -> float:
    seconds, peak, _ = measure(folder, "-m", "samestep", *arguments, **how)
    if name:
        print(f"  {name:<42} {seconds:7.1f} s {peak:6.0f} MB")
    return peak


if __name__ == "__main__":
    print(_plan(sys.argv[1], int(sys.argv[2])))
