"""`samestep inspect`: what a run would train on, and the rows of any one step."""

from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from pydantic import PositiveInt

from samestep import config, sources
from samestep.commands.job import Job
from samestep.config import Tree
from samestep.data.contracts import Data
from samestep.data.feeds import Place, endless
from samestep.data.mixing import MixFeed, Mixture
from samestep.errors import UserError
from samestep.keys import as_values
from samestep.runs.directory import RunDirectory
from samestep.settings import LoaderSettings, Settings
from samestep.terminal import counted, printable
lazy from samestep.data.loader import Loader, build_loaders
lazy from samestep.distributed.context import DistributedContext
lazy from samestep.inspecting import pages
lazy from samestep.inspecting.census import Census
lazy from samestep.inspecting.views import view
lazy from samestep.resume import find_resume_mismatch

_GLANCE_ROWS, _GLANCE_WIDTH = 3, 88


class Options(Settings):
    step: PositiveInt | None = None


def main(arguments: list[str], compose: Callable[[list[str]], Job]) -> None:
    """`compose` takes the arguments of `samestep train`."""
    own = [argument for argument in arguments if argument.startswith("step=")]
    step = config.parse(Options, as_values(own)).step
    # A run's steps are those that it would take if it were continued.
    rest = [a.replace("run=", "resume=", 1) if a.startswith("run=") else a for a in arguments]
    start, data = compose([a for a in rest if a not in own]).read_data()
    tree, loading = start.tree, start.tree["loader"] | {"num_workers": 0}
    run, past_the_end = RunDirectory(Path(tree["run_dir"])), []
    if start.resumes and (metadata := run.read_metadata()):
        if mismatch := find_resume_mismatch(run.read_config(), metadata, tree, data):
            raise UserError(
                f"That is not what this run was trained on: {mismatch}. Undo the change."
            )
        if (summary := run.read_summary()) and (step or 0) > summary["steps"]:
            past_the_end = [f"The run ended at step {summary['steps']:,}, before this one."]
    settings = config.parse(LoaderSettings, loading, "loader.")
    train, held_out = build_loaders(
        data.splits, sources.sampler(tree), settings, tree["seed"], DistributedContext()
    )
    parts = (
        [_step(train, data, step), past_the_end] if step else _overview(train, held_out, data, tree)
    )
    print(printable("\n\n".join("\n".join(lines) for lines in parts if lines)))


def _overview(
    train: Loader, held_out: dict[str, Loader], data: Data, tree: Tree
) -> Iterator[list[str]]:
    feeds = {"train": (train.rows, train.feed)}
    if isinstance(train.feed, MixFeed) and isinstance(train.rows, Mixture):
        feeds = {f"train/{n}": (train.rows.sources[n], f) for n, f in train.feed.feeds.items()}
    trained = list(feeds)
    feeds |= {name: (loader.rows, loader.feed) for name, loader in held_out.items()}
    found = {name: Census.of(rows, feed, data, name) for name, (rows, feed) in feeds.items()}
    yield data.notes
    yield pages.splits(found, data.too_long)
    yield from (pages.histogram(name, found[name].lengths) for name in trained)
    yield pages.balance(found)
    yield pages.overlap(found)

    epoch = train.steps_in(1)
    if epoch is None and (stream := found.get("train")) and stream.is_whole:
        epoch = stream.steps
    length = f"is {counted(epoch, 'step')}" if epoch else "has an unknown number of steps"
    sampler = str(tree["sampler"]["_target_"]).rpartition(".")[2]
    yield [f"An epoch {length}, in the order of the sampler {sampler}.", *train.notes(epoch)]
    yield [*_step(train, data, None), "Add step=N to see all rows of a step."]


def _step(loader: Loader, data: Data, step: int | None) -> list[str]:
    """All of that step, or else a glance at the first."""
    place = Place()
    for drawn in islice(endless(loader.feed, place), (step or 1) - 1):
        place = drawn.after
    loader.seek(*place)
    share = next(iter(loader))
    size, _, source, _ = share[0].info
    rows = loader.rows.sources[source] if isinstance(loader.rows, Mixture) else loader.rows
    taken = counted(size, "row") + (f" of {source}" if source else "")
    lines = [f"Step {step or 1:,}, in epoch {place.epoch + 1:,}, has {taken}:"]
    for micro in share if step else share[:1]:
        numbers, width = (
            (micro.example_indices, None)
            if step
            else (micro.example_indices[:_GLANCE_ROWS], _GLANCE_WIDTH)
        )
        lines += pages.rows(view(micro.tensors, rows, data), numbers, width)
    return lines
