"""Tokens a second against the baseline at equal size, both with AdamW; and on two processes."""

import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import torch

from benchmarks import runs
from benchmarks.measure import scratch
from benchmarks.runs import CPU, Result, verdict
from samestep import process
from samestep.distributed.context import create_local_context

_CHARACTERS = 400_000  # a tenth is held out, which is little enough to score quickly


class Size(NamedTuple):
    layers: int
    width: int
    context: int
    batch: int
    vocab: int = 65  # the text's characters. More only widen the embedding and the head
    steps: int = 20

    def __str__(self) -> str:
        shape = f"{self.layers} layers of width {self.width}, {self.batch} x {self.context:,}"
        return f"{shape} tokens, vocabulary {self.vocab:,}, {self.steps} steps"

    def operations(self) -> int:
        """Of the products for one token, forward and backward. Attention sees half the keys."""
        return 6 * self.width * (self.layers * (12 * self.width + self.context) + self.vocab)


SMALL, WIDE = Size(6, 384, 256, 16), Size(2, 128, 256, 16, vocab=50_304)


def equal_size(*options: str) -> None:
    mine, plain = _both(SMALL, *options)
    ratio = mine.tokens_per_second / plain.tokens_per_second
    print(f"    2.5x the recipe, in its own fp32: {verdict(ratio >= 2.5)}")
    show_share(SMALL, mine, "cpu")


def compiled() -> None:
    equal_size("--compile")


def logits_memory() -> None:
    print(f"  {WIDE}, and the same with a vocabulary of 65")
    wide, narrow = ours(WIDE, CPU), ours(WIDE._replace(vocab=65), CPU)
    more, logits = wide.megabytes - narrow.megabytes, 4e-6 * WIDE.batch * WIDE.context * WIDE.vocab
    print(f"    {more:.0f} MB more; under a batch's logits, {logits:.0f}: {verdict(more < logits)}")


def large_vocabulary() -> None:
    _both(WIDE)


def long_context() -> None:
    for context in (1024, 4096):
        _both(Size(2, 128, context, 4096 // context))


def two_processes() -> None:
    """The defaults on Penn Treebank text, with one thread for each process."""
    keys = [runs.data_file("ptb/ptb.test.txt"), CPU, "trainer.max_steps=80"]
    ratios = []
    for _ in range(3):
        one, two = (runs.samestep(*keys, ranks=n, OMP_NUM_THREADS="1") for n in (1, 2))
        ratios.append(two.tokens_per_second / one.tokens_per_second)
        sides = (f"{r.tokens_per_second:7,.0f} tokens/s, loss {r.loss:.5f}" for r in (one, two))
        print("  one {}; two {}".format(*sides))
    print(f"    the median is {median(ratios):.2f}x; 1.7x: {verdict(median(ratios) >= 1.7)}")


def _both(size: Size, *options: str) -> tuple[Result, Result]:
    """Returns samestep's run and that of the plain baseline. With native bf16 it runs both ways."""
    print(f"  {size}")
    mine = ours(size, CPU, *["trainer.compile=true"] * ("--compile" in options))
    plain = theirs(size, mine, *options)
    if runs.has_bf16():
        theirs(size, mine, *options, "--bf16")
    return mine, plain


def ours(size: Size, *overrides: str) -> Result:
    keys = [f"model.layers={size.layers}", f"model.width={size.width}", "model.dropout=0"]
    keys += [f"data.seq_len={size.context}", f"data.vocab_size={size.vocab}"]
    keys += ["data.valid_fraction=0.1", "data.test_fraction=0", "optim=adamw"]
    keys += [f"loader.batch_size={size.batch}", "loader.drop_last=true"]
    keys += [f"trainer.max_steps={size.steps}", "trainer.eval_every=0"]
    with scratch() as folder:
        codes = np.frombuffer(_text(folder).read_bytes(), np.uint8)
        np.save(folder / "ids.npy", np.unique(codes, return_inverse=True)[1].astype(np.uint8))
        result = runs.samestep(folder / "ids.npy", *keys, *overrides)
    print(_line(" ".join(["samestep", *(key for key in overrides if "device" not in key)]), result))
    return result


def theirs(size: Size, mine: Result, *options: str) -> Result:
    keys = [f"--{name}={value}" for name, value in size._asdict().items()]
    keys += [f"--heads={size.width // 64}", f"--warmup={size.steps // 10}", "--estimate-every=0"]
    with scratch() as folder:
        result = runs.nanogpt(_text(folder), *keys, *options)
    ratio = mine.tokens_per_second / result.tokens_per_second
    print(_line(" ".join(["baseline", *options]), result), f" samestep is {ratio:.2f}x")
    return result


def _text(folder: Path) -> Path:
    (folder / "text.txt").write_bytes(runs.shakespeare().read_bytes()[:_CHARACTERS])
    return folder / "text.txt"


def _line(name: str, result: Result) -> str:
    figures = f"{result.tokens_per_second:10,.0f} tokens/s  loss {result.loss:.3f}"
    return f"    {name:<42} {figures}  {result.gpu_megabytes or result.megabytes:6,.0f} MB"


def show_share(size: Size, result: Result, device: str) -> None:
    peak, done = _peak(device), size.operations() * result.tokens_per_second
    print(f"    {done / 1e9:,.0f} of a peak of {peak / 1e9:,.0f} GFLOP/s: {done / peak:.0%}")


def _peak(device: str) -> float:
    """The best rate of square matrix products, in the precision that a run would choose."""
    process.tune()
    context, best = create_local_context(device, "auto"), 0.0
    wait = torch.get_device_module(device).synchronize
    for side in (1024, 2048) if device == "cpu" else (4096, 8192):
        a, b, out = torch.randn(3, side, side, dtype=context.dtype, device=device)
        for _ in range(5):
            wait()
            started = time.perf_counter()
            for _ in range(5):
                torch.mm(a, b, out=out)
            wait()
            best = max(best, 5 * 2 * side**3 / (time.perf_counter() - started))
    return best
