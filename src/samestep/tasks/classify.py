"""Classification and regression: a class or a value for each text or pair of texts."""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
lazy from matplotlib.figure import Figure

from samestep.data.labelled import Labelled
from samestep.data.labelled_files import TEXTS
from samestep.data.loader import Batch
from samestep.data.tokenizer import Tokenizers, id_count, one_tokenizer
from samestep.models.architecture import Transformer
from samestep.models.packing import PackingOptions, PaddedSequences, pack_sequences, pad_examples
from samestep.models.protocols import ClassificationModel, PackedModel
from samestep.spreadsheets import SEPARATORS, as_csv
from samestep.tasks import confusion, heads, metrics
from samestep.tasks.base import Metrics, Outputs, PredictionWriter, Task
from samestep.terminal import counted

# Some readers also end a line at these, which JSON leaves as they are.
_LINE_BREAK_ESCAPES = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
_MAX_LISTED_CLASSES, _TOP_CLASS_COUNT = (
    1000,
    10,
)  # With more classes, only the most probable are listed.


class Classify(Task):
    higher_is_better = True
    supports_cuda_graphs = True
    targets = "rows"

    def __init__(
        self,
        model: Transformer,
        tokenizer: Tokenizers,
        classes: list[str] | None,
        scale: list[float] | None,  # For regression, the mean and std of the training labels.
        metrics: list[str],
        f1_of: int | None,  # The positive class; None macro-averages.
    ) -> None:
        super().__init__()
        self.classes = classes
        self.mean, self.std = scale or [0.0, 1.0]
        self.metrics, self.monitor, self.positive_class = metrics, metrics[0], f1_of
        vocab_size = id_count(one_tokenizer(tokenizer))
        self.model: ClassificationModel = model.classifier(vocab_size, classes)
        if previous_classes := getattr(self.model, "trained_classes", None):
            # As in transformers, outputs are matched by position if their names differ.
            if classes and len(heads.match_classes(previous_classes, classes)) < len(classes):
                previous_classes = classes
            head = self.model.head
            self._load_head(
                head.weight.clone(), head.bias.clone(), classes and previous_classes, [0, 1]
            )

    def adapt_state_dict(self, state_dict: dict[str, Tensor], task_args: dict[str, Any]) -> None:
        head = next(name for name, part in self.named_modules() if part is self.model.head)
        names = f"{head}.weight", f"{head}.bias"
        if "classes" in task_args and state_dict.keys() >= set(names):
            weight, bias = (state_dict[name].to(self.model.head.bias.device) for name in names)
            self._load_head(weight, bias, task_args["classes"], task_args["scale"])
            state_dict |= {name: self.get_parameter(name).detach().clone() for name in names}

    @torch.no_grad()
    def _load_head(
        self, weight: Tensor, bias: Tensor, classes: Sequence[str] | None, scale: heads.LabelScale
    ) -> None:
        """Copy the outputs that still apply from a head trained for `classes` or `scale`."""
        head, indices = self.model.head, heads.match_classes(classes or (), self.classes or ())
        if not (classes or self.classes):
            indices = {0: 0}
            weight, bias = heads.rescale_head(weight, bias, scale, [self.mean, self.std])
        for current, trained in ((head.weight, weight), (head.bias, bias)):
            current[list(indices)] = trained[list(indices.values())]
        outputs = counted(len(head.bias), "output")
        self.log_messages = [
            f"Reused the classifier head's weights for {len(indices):,} of {outputs}."
        ]

    def prepare_batch(self, batch: Batch, options: PackingOptions) -> dict[str, Any]:
        """Return the model's "inputs" and any "labels". Static shapes add dummy examples."""
        inputs: tuple[Any, ...] = batch["ids"], batch["mask"], batch["segments"]
        labels, weights = batch.get("labels"), torch.ones(len(batch["ids"]))
        if isinstance(self.model, PackedModel):
            options = self.model.get_packing_options(options)
            inputs = tuple(pack_sequences([PaddedSequences(*inputs)], options))
            weights = pad_examples(weights, inputs[0])
            labels = None if labels is None else pad_examples(labels, inputs[0])
        return {"inputs": inputs, "labels": labels, "weights": weights}

    def forward(self, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
        return (self.predict(batch)["loss"] * batch["weights"]).sum(), batch["weights"].sum()

    def predict(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        logits = self.model(*batch["inputs"])
        if (labels := batch["labels"]) is None:
            return {"logits": logits}
        if self.classes:
            losses = F.cross_entropy(logits, labels, reduction="none")
        else:  # Standardized, so that one learning rate suits targets of any scale.
            losses = (logits[:, 0] - (labels - self.mean) / self.std).square()
        return {"logits": logits, "loss": losses}

    def _get_predictions(self, outputs: Outputs) -> np.ndarray:
        """Return each example's class index or regression value."""
        logits = outputs["logits"].astype(np.float64)
        return logits.argmax(1) if self.classes else logits[:, 0] * self.std + self.mean

    def decode_predictions(self, outputs: Outputs) -> list[Any]:
        """Return each example's class name or regression value."""
        return list(map(self._decode_value, self._get_predictions(outputs)))

    def _decode_value(self, value: float) -> str | float:
        return self.classes[int(value)] if self.classes else float(value)

    @staticmethod
    def compute_probabilities(logits: np.ndarray) -> np.ndarray:
        """Return the softmax of one example's logits, in float64."""
        logits = logits.astype(np.float64)
        return np.exp(logits - np.logaddexp.reduce(logits))

    def score(self, outputs: Outputs, rows: Labelled) -> Metrics:
        if not rows.has_labels:
            return {}
        results = {"loss": float(outputs["loss"].mean(dtype=np.float64))}
        predictions = self._get_predictions(outputs)
        for name in self.metrics:
            results[name] = metrics.compute_metric(
                name, rows.labels, predictions, self.positive_class
            )
        return results

    def get_metric_signatures(self) -> dict[str, str]:
        if not self.classes or "f1" not in self.metrics:
            return {}
        index = self.positive_class
        return {"f1": "macro average" if index is None else f"of the class {self.classes[index]}"}

    def get_prediction_writers(self, split: str) -> dict[str, PredictionWriter]:
        files: dict[str, PredictionWriter] = {
            f"{split}.jsonl": partial(self.format_predictions, suffix=".jsonl")
        }
        return files | {f"{split}_classes.csv": self._format_class_metrics}

    def format_predictions(self, outputs: Outputs, dataset: Labelled, suffix: str) -> str:
        records = self._iterate_records(outputs, dataset)
        if suffix not in SEPARATORS:
            return "".join(f"{_format_json_line(record)}\n" for record in records)
        flat = [
            _flatten_record(record, len(self.classes or ()) <= _MAX_LISTED_CLASSES)
            for record in records
        ]
        header = [list(record) for record in flat[:1] if record["index"] == 0]
        return as_csv([*header, *(record.values() for record in flat)], SEPARATORS[suffix])

    def _iterate_records(self, outputs: Outputs, dataset: Labelled) -> Iterator[dict[str, Any]]:
        first = int(outputs["index"][0]) if "index" in outputs else 0
        for index, prediction in enumerate(self.decode_predictions(outputs)):
            record: dict[str, Any] = {"index": first + index}
            record.update(zip(TEXTS, dataset.texts(index), strict=False))
            record |= (
                {"label": self._decode_value(dataset.labels[index])} if dataset.has_labels else {}
            )
            record["prediction"] = prediction
            if self.classes:
                logits = outputs["logits"][index]
                probabilities = self.compute_probabilities(logits).round(6).tolist()
                shown = range(len(probabilities))
                if len(probabilities) > _MAX_LISTED_CLASSES:
                    shown = np.argsort(-logits, kind="stable")[:_TOP_CLASS_COUNT].tolist()
                record["probabilities"] = {
                    self.classes[each]: probabilities[each] for each in shown
                }
            yield record

    def _format_class_metrics(self, outputs: Outputs, dataset: Labelled) -> str | None:
        matrix = self._build_confusion_matrix(outputs, dataset)
        return as_csv(matrix.build_table()) if matrix else None

    def format_examples(self, outputs: Outputs, dataset: Labelled) -> str | None:
        matrix = self._build_confusion_matrix(outputs, dataset)
        return matrix.format_table() if matrix else None

    def plot_results(self, outputs: Outputs, dataset: Labelled) -> Figure | None:
        matrix = self._build_confusion_matrix(outputs, dataset)
        return matrix.plot() if matrix else None

    def _build_confusion_matrix(
        self, outputs: Outputs, dataset: Labelled
    ) -> confusion.ConfusionMatrix | None:
        if not (self.classes and dataset.has_labels):
            return None
        return confusion.ConfusionMatrix(
            self.classes, dataset.labels.astype(int), self._get_predictions(outputs)
        )


def _format_json_line(record: dict[str, Any]) -> str:
    return json.dumps(record, ensure_ascii=False).translate(_LINE_BREAK_ESCAPES)


def _flatten_record(record: dict[str, Any], all_classes: bool) -> dict[str, Any]:
    probabilities = record.pop("probabilities", {})
    if not all_classes:
        return record | {"probability": probabilities[record["prediction"]]}
    return record | {f"probability of {name}": value for name, value in probabilities.items()}
