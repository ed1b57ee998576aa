"""Tiny Shakespeare, in characters: time to a validation loss, against nanoGPT's CPU recipe."""

from functools import cache
from statistics import median

from benchmarks import runs
from benchmarks.measure import ROOT
from benchmarks.runs import CPU, Result, verdict

# The quickest way to 1.88 that a search over rate, depth, batch and steps found for the baseline.
TUNED = ["--layers=1", "--batch=16", "--lr=8e-3", "--steps=900", "--warmup=135"]
TUNED += ["--estimate-every=0"]


@cache
def baseline() -> Result:
    return _show("nanoGPT's CPU recipe", runs.nanogpt(runs.shakespeare()))


@cache
def tuned_baseline() -> Result:
    return _show("the same, tuned", runs.nanogpt(runs.shakespeare(), *TUNED))


@cache
def ours(seed: int) -> Result:
    keys = ["experiment=shakespeare_fast", CPU, f"seed={seed}"]
    return _show(f"seed {seed}", runs.samestep(runs.shakespeare(), *keys))


def fast() -> None:
    plain, tuned = baseline(), tuned_baseline()
    results = [ours(seed) for seed in range(3)]
    seconds = median(result.seconds for result in results)
    reached = all(result.loss <= 1.88 for result in results)
    for name, peer, targets in (("recipe", plain, (10, 20)), ("tuned recipe", tuned, (4,))):
        ratio = peer.seconds / seconds
        verdicts = (f"{target}x: {verdict(reached and ratio >= target)}" for target in targets)
        print(f"  {ratio:.1f}x the {name} at 1.88", *verdicts, sep="; ")


def picture() -> None:
    """Draws the README's picture anew."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    results = {
        "samestep": ours(0),
        "nanoGPT's recipe, tuned": tuned_baseline(),
        "nanoGPT's recipe": baseline(),
    }
    figure = Figure((7.5, 2.7), layout="constrained")
    axes = figure.subplots()
    for (name, result), colour in zip(results.items(), ("#0a62c9", "#d97a00", "#555"), strict=True):
        axes.plot(*zip(*result.curve, strict=True), color=colour, linewidth=1)
        label = f"{name}: {result.loss:.2f} on held-out text after {result.seconds:.0f} s"
        axes.plot(result.seconds, result.loss, "o", color=colour, label=label)
    axes.set(xlabel="Seconds since the command began", ylabel="Loss", xlim=0, ylim=(1.6, 3.0))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, title="Tiny Shakespeare, two CPU cores", alignment="left")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "samestep"}):
        figure.savefig(ROOT / "docs/loss-against-time.svg", metadata={"Date": None})


def best() -> None:
    plain = baseline()
    result = _show(
        "experiment=shakespeare", runs.samestep(runs.shakespeare(), "experiment=shakespeare", CPU)
    )
    ratio = result.seconds / plain.seconds
    print(f"  below 1.4697: {verdict(result.loss < 1.4697)}")
    print(f"  {ratio:.2f} times the CPU recipe's time; at most 3: {verdict(ratio <= 3)}")


def _show(name: str, result: Result) -> Result:
    print(
        f"  {name:<28} {result.seconds:6.1f} s  loss {result.loss:.4f}  {result.megabytes:.0f} MB"
    )
    return result
