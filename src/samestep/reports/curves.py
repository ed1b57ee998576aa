"""Draw learning curves: training loss beside the validation score."""

from pathlib import Path
from typing import Literal

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from samestep.runs.atomic_io import atomic_write
from samestep.runs.directory import RunDirectory
from samestep.runs.migrations import is_untagged_curves_figure
from samestep.terminal import printable

_SOFTWARE = "samestep report"  # the PNG text field that identifies our figures
_HEADER_SIZE = 256  # bytes; the text fields precede the image data
# For when the ten colours run out:
_DASHES: tuple[Literal["-", "--", ":", "-."], ...] = ("-", "--", ":", "-.")


def draw(groups: dict[str, list[RunDirectory]], score: str) -> Figure:
    """A line for each run, and a colour and a legend entry for each group."""
    figure = Figure(figsize=(11, 4.5 + 0.11 * len(groups)), dpi=120, layout="constrained")
    panels = {("train", "loss"): figure.add_subplot(1, 2, 1)}
    panels["valid", score] = figure.add_subplot(1, 2, 2, sharex=panels["train", "loss"])
    handles = []
    for number, runs in enumerate(groups.values()):
        colour, dashes = f"C{number % 10}", _DASHES[number // 10 % len(_DASHES)]
        handles.append(Line2D([], [], color=colour, linestyle=dashes))
        for metrics in (run.read_metrics() for run in runs):
            for (split, name), axes in panels.items():
                lines = [line for line in metrics if line["split"] == split and name in line]
                steps, values = ([line[key] for line in lines] for key in ("step", name))
                marker = "." if len(lines) < 30 else ""
                axes.plot(steps, values, color=colour, linestyle=dashes, marker=marker, alpha=0.8)
    for (split, name), axes in panels.items():
        axes.set(xlabel="step", title=f"{split} {name}")
        axes.grid(alpha=0.3)
    labels = [printable(label).replace("$", r"\$") for label in groups]  # or it is read as TeX
    figure.legend(handles, labels, loc="outside lower center", ncols=2, frameon=False)
    return figure


def save(figure: Figure, path: Path) -> None:
    with atomic_write(path) as temporary_path:
        figure.savefig(temporary_path, format="png", metadata={"Software": _SOFTWARE})


def is_samestep_figure(path: Path) -> bool:
    """Return whether `report` wrote the file at `path`, judging by its PNG header."""
    with path.open("rb") as file:
        header = file.read(_HEADER_SIZE)
    if f"tEXtSoftware\0{_SOFTWARE}".encode() in header:
        return True
    return is_untagged_curves_figure(path.name, header)
