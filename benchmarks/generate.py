"""Tokens a second of `generate`, against that of transformers on the exported model."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
lazy import transformers as hf

import samestep
from benchmarks import runs
from benchmarks.measure import measure, scratch
from benchmarks.runs import CPU, verdict

PROMPT, TOKENS, ROUNDS = "the company said", 200, 5
MODELS = {"the default size": ["trainer.max_steps=100"], "model=base": ["model=base"]}
MODELS["model=base"] += ["trainer.max_steps=60", "loader.batch_size=4"]


def main(*peers: str) -> None:
    for name, keys in MODELS.items():
        with scratch() as folder:
            keys = [*keys, CPU, "data.seq_len=256", "data.test_fraction=0"]
            runs.samestep(runs.data_file("ptb/ptb.valid.txt"), *keys, keep_in=folder / "run")
            measure(folder, "-m", "samestep", "export", "run=run", "output=model")
            print(f"  {name}")
            _compare(folder, ["samestep", *(peers or ["transformers"])])


def _compare(folder: Path, names: list[str]) -> None:
    """Each writes the greedy text in a process of its own. Then they sample by turns in one."""
    alone = [measure(folder, "-m", __name__, name) for name in names]
    rates = measure(folder, "-m", __name__, *names).figures
    for name, rate, own in zip(names, rates, alone, strict=True):
        same = "the same" if own.figures == alone[0].figures else "ANOTHER"
        ratio = f"{same} greedy text  {rates[0] / rate:.1f}x; 2x: {verdict(rates[0] >= 2 * rate)}"
        figures = f"{rate:6,.0f} tokens/s {own.megabytes:5.0f} MB"
        print(f"    {name:<14} {figures}  {ratio * (name != 'samestep')}")


def at_its_best() -> None:
    main("compiled", *["bf16"] * runs.has_bf16())


def _samestep() -> Callable[[bool], str]:
    """It samples in its default precision, and is greedy in transformers' default, fp32."""

    def written(draws: bool) -> str:
        loaded = usual if draws else samestep.load("run", CPU, "trainer.precision=fp32")
        return loaded.generate(PROMPT, max_new_tokens=TOKENS, temperature=0.8 * draws)

    usual = samestep.load("run", CPU)
    return written


def _transformers(how: str) -> Callable[[bool], str]:
    model = hf.AutoModelForCausalLM.from_pretrained("model")
    model = model.bfloat16() if how == "bf16" else model
    tokenizer, options = hf.AutoTokenizer.from_pretrained("model"), {"max_new_tokens": TOKENS}
    if how == "compiled":
        model.forward, options["cache_implementation"] = torch.compile(model.forward), "static"

    def written(draws: bool) -> str:
        way = {"do_sample": True, "temperature": 0.8, "top_k": 0} if draws else {"do_sample": False}
        ids = model.generate(**tokenizer(PROMPT, return_tensors="pt"), **options, **way)[0]
        assert len(ids) > TOKENS  # the text has no end token, so neither side stops early
        return tokenizer.decode(ids)

    return written


def _rates(writers: list[Callable[[bool], str]]) -> list[float]:
    def rate(write: Callable[[bool], str]) -> float:
        started = time.perf_counter()
        write(True)
        return TOKENS / (time.perf_counter() - started)

    rounds = [list(map(rate, writers)) for _ in range(1 + ROUNDS)][1:]
    return list(map(median, zip(*rounds, strict=True)))


if __name__ == "__main__":
    all_writers = [_samestep() if who == "samestep" else _transformers(who) for who in sys.argv[1:]]
    print(json.dumps(_rates(all_writers) if len(all_writers) > 1 else all_writers[0](False)))
