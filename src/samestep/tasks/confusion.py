"""Per-class metrics as a table, and the confusion matrix as a figure."""

from dataclasses import dataclass
from typing import Any

import numpy as np
lazy from matplotlib.figure import Figure
lazy from sklearn.metrics import precision_recall_fscore_support

from samestep.terminal import counted, printable

_MAX_TEXT_CLASSES, _MAX_PLOT_CLASSES, _MAX_ANNOTATED_CLASSES = 20, 50, 12


@dataclass(frozen=True)
class ConfusionMatrix:
    classes: list[str]
    labels: np.ndarray  # A class index for each example.
    predictions: np.ndarray

    def build_table(self) -> list[list[Any]]:
        """Return a header, and a row of metrics for each class."""
        *fractions, counts = precision_recall_fscore_support(
            self.labels,
            self.predictions,
            labels=range(len(self.classes)),
            average=None,
            zero_division=0,
        )
        lines = zip(self.classes, *(s.tolist() for s in fractions), map(int, counts), strict=True)
        return [["class", "precision", "recall", "f1", "rows"], *map(list, lines)]

    def format_table(self) -> str:
        header, *lines = self.build_table()
        shown = {
            index: self._format_name(index) for index in self._get_most_frequent(_MAX_TEXT_CLASSES)
        }
        width = max(map(len, [header[0], *shown.values()]))
        text = [header[0].ljust(width) + "".join(f"{name:>11}" for name in header[1:])]
        for index, name in shown.items():
            _, *fractions, support = lines[index]
            text.append(
                name.ljust(width) + "".join(f"{s:11.3f}" for s in fractions) + f"{support:11,}"
            )
        omitted_count = len(lines) - len(shown)
        more = counted(omitted_count, "more class", "more classes")
        return "\n".join([*text, f"and {more}"] if omitted_count else text)

    def plot(self) -> Figure:
        """Plot the matrix, shaded by the fraction of each true class's examples."""
        shown = self._get_most_frequent(_MAX_PLOT_CLASSES)
        true, predicted = (side[:, None] == shown for side in (self.labels, self.predictions))
        counts = true.T.astype(int) @ predicted
        fractions = counts / np.maximum(1, true.sum(0))[:, None]
        side = 4 + 0.15 * len(shown)
        figure = Figure(figsize=(side, side), layout="constrained")
        axes = figure.add_subplot(xlabel="predicted", ylabel="true")
        axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
        ticks, names = range(len(shown)), list(map(self._format_name, shown))
        axes.set_xticks(ticks, names, rotation=90, parse_math=False)
        axes.set_yticks(ticks, names, parse_math=False)
        if len(shown) <= _MAX_ANNOTATED_CLASSES:
            for (row, column), count in np.ndenumerate(counts):
                color = "white" if fractions[row, column] > 0.5 else "black"
                axes.text(column, row, str(count), color=color, ha="center", va="center")
        return figure

    def _get_most_frequent(self, count: int) -> list[int]:
        support = np.bincount(self.labels, minlength=len(self.classes))
        return sorted(np.argsort(-support, kind="stable")[:count].tolist())

    def _format_name(self, index: int) -> str:
        return " ".join(printable(self.classes[index]).split())[:30]
