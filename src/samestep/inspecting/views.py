"""A batch of any kind of rows, as its texts and its labels."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from samestep.data.contracts import Data
from samestep.data.labelled import Labelled
from samestep.data.labelled_files import TEXTS
from samestep.data.pairs import Pairs
from samestep.data.stream import Stream
from samestep.data.tokenizer import Tokenizer, TokenizerPair
from samestep.data.tuples import Tuples
from samestep.data.windows import Windows

_LABELS = ("label", "labels")


class Side(NamedTuple):
    ids: np.ndarray  # (rows, length)
    mask: np.ndarray
    tokenizer: Tokenizer | None


@dataclass(frozen=True)
class View:
    inputs: dict[str, Side]  # these say whether two rows are the same
    targets: dict[str, Side] = field(default_factory=dict)
    labels: np.ndarray | None = None  # classes, by name or number, or scores
    others: dict[str, Any] = field(default_factory=dict)  # shown, but not counted

    @property
    def sides(self) -> list[Side]:
        return [*self.inputs.values(), *self.targets.values()]


def view(batch: Any, rows: Any, data: Data) -> View:
    """`batch` is one of `rows`, with arrays or tensors."""
    parts = dict(_parts(batch))
    pair = TokenizerPair.of(data.tokenizer) if data.tokenizer else None
    tokenizer = pair.target if pair else None
    if isinstance(rows, Windows | Stream):
        ids = parts["inputs"]
        lengths = parts.get("lengths", np.full(len(ids), ids.shape[1]))
        mask = np.arange(ids.shape[1]) < lengths[:, None]
        shifted = {"target": Side(parts["targets"], mask, tokenizer)}
        return View({"input": Side(ids, mask, tokenizer)}, others=shifted)
    if isinstance(rows, Pairs) and pair:
        source = {"source": Side(parts["source"], parts["source_mask"], pair.source)}
        if "targets" not in parts:
            return View(source)
        return View(source, {"target": Side(parts["targets"], parts["target_mask"], tokenizer)})
    if isinstance(rows, Labelled):
        labels, classes = parts.get("labels"), data.task_args["classes"]
        if classes and labels is not None:
            labels = np.array(classes, object)[labels]
        return View({"text": Side(parts["ids"], parts["mask"], tokenizer)}, labels=labels)
    if isinstance(rows, Tuples):
        columns = zip(
            TEXTS, parts["ids"].swapaxes(0, 1), parts["mask"].swapaxes(0, 1), strict=False
        )
        texts = {name: Side(ids, mask, tokenizer) for name, ids, mask in columns}
        if (labels := parts.get(str(rows.loss))) is not None and rows.has_scores:
            labels = rows.span[0] + labels * (rows.span[1] - rows.span[0])
        elif labels is not None:
            labels = np.array(rows.label_names, object)[labels]
        return View(texts, labels=labels)
    return _of_any(parts, tokenizer)


def _of_any(parts: dict[str, Any], tokenizer: Tokenizer | None) -> View:
    """The first matrix of integers is taken for the input, and any others are shown as ids."""
    fields = {name: part for name, part in parts.items() if not name.endswith("mask")}
    sides = {name: _side(name, parts, tokenizer) for name in fields if _holds_ids(fields[name])}
    label = next((n for n in _LABELS if n in fields and np.ndim(fields[n][0]) == 0), None)
    labels = np.asarray(fields.pop(label)) if label else None
    others = fields | sides
    inputs = {name: others.pop(name) for name in list(sides)[:1]}
    return View(inputs, labels=labels, others=others)


def _holds_ids(part: Any) -> bool:
    return isinstance(part, np.ndarray) and part.ndim == 2 and part.dtype.kind in "iu"


def _side(name: str, parts: dict[str, Any], tokenizer: Tokenizer | None) -> Side:
    """Without a mask, the zeros at a row's end are taken for padding."""
    ids = parts[name]
    mask = np.logical_or.accumulate(ids[:, ::-1] != 0, axis=1)[:, ::-1]
    for key in ("mask", "attention_mask", f"{name}_mask"):
        if key in parts and parts[key].shape == ids.shape:
            mask = parts[key].astype(bool)
    return Side(ids, mask & (ids >= 0), None if name == "token_type_ids" else tokenizer)


def _parts(batch: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Its arrays and its lists of values, by dotted name or position."""
    nested = isinstance(batch, list | tuple) and any(isinstance(b, Tensor) for b in batch)
    if isinstance(batch, Tensor):
        yield name or "batch", (batch.float() if batch.is_floating_point() else batch).numpy()
    elif (
        isinstance(batch, Mapping)
        or hasattr(batch, "__dataclass_fields__")
        or (nested and not name)
    ):
        named = batch if isinstance(batch, Mapping) else getattr(batch, "__dict__", None)
        for key, part in named.items() if named else enumerate(batch):
            yield from _parts(part, f"{name}.{key}".lstrip("."))
    else:
        yield name or "batch", batch
