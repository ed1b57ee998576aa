"""The interface between the trainer and a task. The trainer never asks which task it has."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn
lazy from matplotlib.figure import Figure

from samestep.models.packing import PackingOptions
from samestep.models.protocols import PackedModel
from samestep.settings import GenerationConfig, Settings

type Metrics = dict[str, float]
type Outputs = dict[str, np.ndarray]  # The results of `predict` for a split, in input order.
type PredictionWriter = Callable[[Outputs, Any], str | None]  # (outputs, dataset) to a file's text.


class Task(nn.Module, ABC):
    """A loss and its metrics. It is built as `Task(model, tokenizer, **task_args)`."""

    options_schema: ClassVar[type[Settings] | None] = None  # Validates `data.objective`.
    monitor = "loss"  # The validation metric that selects the best checkpoint.
    higher_is_better = False
    targets = "tokens"  # The unit of the count that `forward` returns.
    log_messages: Sequence[str] = ()  # For the opening lines of a run.
    predict_arguments: Sequence[str] = ("input=FILE",)  # For the command in its closing line.
    supports_cuda_graphs = False  # See `is_capturable`.
    has_fixed_length = False  # Whether nearly all training batches have one shape.
    # Training examples between validations, per validation example. Evaluating an example costs
    # a third of training on it, so validation takes a twentieth of the time.
    validation_interval_factor = 7

    def prepare_batch(self, batch: Any, options: PackingOptions) -> Any:
        """Convert a micro-batch on the host to the input of `forward` and `predict`.

        A `PackedBatch` carries its dropout keys, so two passes over it have the same masks.
        """
        return batch

    @abstractmethod
    def forward(self, batch: Any) -> tuple[Tensor, Tensor | int]:
        """Return the loss summed over the batch's targets, and their count."""

    @abstractmethod
    def predict(self, batch: Any) -> Mapping[str, Tensor | list[str]]:
        """Return what `score` needs of each example, as tensors of (batch_size, ...) or texts."""

    def score(self, outputs: Outputs, rows: Any) -> Metrics:
        """Return the metrics of the split `rows`. By default, the mean of each numeric output."""
        numeric = {name: values for name, values in outputs.items() if values.dtype != object}
        return {name: float(values.mean(dtype=np.float64)) for name, values in numeric.items()}

    def aggregate_metrics(self, source_metrics: Sequence[Metrics]) -> Metrics:
        """Average each metric over the sources of a mixture that have it, weighted by size."""
        metrics: Metrics = {}
        for name in dict.fromkeys(name for source in source_metrics for name in source):
            sources = [source for source in source_metrics if name in source]
            values = [source[name] for source in sources]
            sizes = [source.get("tokens", source["rows"]) for source in sources]
            is_count = name in ("rows", "tokens")
            metrics[name] = sum(values) if is_count else float(np.average(values, weights=sizes))
        return metrics

    def is_better(self, metrics: Metrics, best_metrics: Metrics) -> bool:
        """Compare by `monitor`. The loss breaks ties, which are common for discrete metrics."""
        if not (difference := metrics[self.monitor] - best_metrics[self.monitor]):
            return metrics.get("loss", 0) < best_metrics.get("loss", 0)
        return difference > 0 if self.higher_is_better else difference < 0

    def check_model(self) -> None:
        """Raise `UserError` if the model cannot do this task. Called before a run's first step."""

    def adapt_state_dict(self, state_dict: dict[str, Tensor], task_args: dict[str, Any]) -> None:
        """Modify in place the weights of another run, whose task was built from `task_args`."""

    def get_metric_signatures(self) -> dict[str, str]:
        """Describe how each metric that has several variants is computed."""
        return {}

    def format_examples(self, outputs: Outputs, dataset: Any) -> str | None:
        """Return a human-readable view of the predictions on a split."""
        return None

    def plot_results(self, outputs: Outputs, dataset: Any) -> Figure | None:
        """Return a figure of the predictions on a split that has prediction writers."""
        return None

    def get_prediction_writers(self, split: str) -> dict[str, PredictionWriter]:
        """Return the files that the best checkpoint writes to predictions/, by name."""
        return {}

    def get_prediction_files(self, split: str, source: str) -> dict[str, PredictionWriter]:
        """Return `get_prediction_writers`, with a mixture's source prefixed to each name."""
        writers = self.get_prediction_writers(split)
        return {f"{source}.{name}".lstrip("."): writer for name, writer in writers.items()}

    def format_predictions(self, outputs: Outputs, dataset: Any, suffix: str) -> str | np.ndarray:
        """Return what `samestep predict` writes for these examples to a file with `suffix`."""
        raise NotImplementedError

    def generate(self, config: GenerationConfig) -> str | None:
        """Return a sample of generated text, if the model generates any."""
        return None

    def get_packed_models(self) -> list[PackedModel]:
        """Return the direct submodules that are built-in or wrapped models."""
        return [module for module in self.children() if isinstance(module, PackedModel)]

    def is_capturable(self) -> bool:
        """Return whether a CUDA graph is known to repeat all that `forward` does.

        A subclass does not inherit this, since its code may have effects on the host.
        """
        models = list(self.children())
        return vars(type(self)).get("supports_cuda_graphs", False) and all(
            isinstance(model, PackedModel) and model.supports_cuda_graphs for model in models
        )


class ContrastiveTask(Task):
    """A task whose loss compares the examples of the global batch, on whichever ranks they are."""

    @abstractmethod
    def forward(self, batch: Any) -> dict[str, Tensor]:  # type: ignore[override]
        """Return the inputs of `compute_losses`, each of (batch_size, ...).

        Only the entry "embeddings" receives a gradient.
        """

    @abstractmethod
    def compute_losses(self, outputs: dict[str, Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield summed losses and target counts, in chunks that each have their own graph."""
