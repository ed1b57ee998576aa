"""Evaluate a split: every example once, in input order, on any number of ranks."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch

from samestep.data.loader import Loader, MicroBatch
from samestep.distributed.context import DistributedContext
from samestep.errors import UserError
from samestep.tasks.base import Metrics, Outputs, Task
from samestep.tensors import move_to_device
from samestep.training.step import get_packing_options


@contextmanager
def evaluation_mode(task: Task, context: DistributedContext) -> Iterator[None]:
    """Disable dropout and gradients, and enable autocast at the run's precision."""
    was_training = task.training
    task.eval()
    try:
        with torch.no_grad(), context.autocast():
            yield
    finally:
        task.train(was_training)


def evaluate_split(
    task: Task,
    loaders: Mapping[str, Loader],
    context: DistributedContext,
    before_batch: Callable[[], object] = lambda: None,
) -> tuple[dict[str, Outputs], Metrics]:
    """Return each source's outputs, and the split's metrics.

    `loaders` has one entry for each source of a mixture, or else the single key "". The metrics of
    a mixture end with those of its sources, as `SOURCE/NAME`.
    """
    outputs = {name: predict_outputs(task, x, context, before_batch) for name, x in loaders.items()}
    metrics = {name: compute_metrics(task, outputs[name], x.rows) for name, x in loaders.items()}
    if "" in metrics:
        return outputs, metrics[""]
    by_source = {
        f"{source}/{name}": value
        for source, source_metrics in metrics.items()
        for name, value in source_metrics.items()
    }
    return outputs, task.aggregate_metrics(list(metrics.values())) | by_source


def predict_outputs(
    task: Task,
    loader: Loader,
    context: DistributedContext,
    before_batch: Callable[[], object] = lambda: None,
) -> Outputs:
    """Return the outputs of all examples on every rank. All call `before_batch` equally often."""
    options = get_packing_options(context)

    def predict(
        micro_batch: MicroBatch,
    ) -> tuple[np.ndarray, Mapping[str, torch.Tensor | list[str]]]:
        batch = move_to_device(task.prepare_batch(micro_batch.tensors, options), context.device)
        return micro_batch.example_indices, task.predict(batch)

    results = []
    with evaluation_mode(task, context):
        for micro_batches in loader:
            before_batch()
            results += [predict(each) for each in micro_batches if not each.is_dummy]
    local_parts = [(indices, _convert_outputs(output, len(indices))) for indices, output in results]
    parts = [part for rank_parts in context.all_gather_object(local_parts) for part in rank_parts]
    order = np.argsort(np.concatenate([indices for indices, _ in parts]))
    return {
        name: _concatenate(name, [outputs[name] for _, outputs in parts])[order]
        for name in parts[0][1]
    }


def compute_metrics(task: Task, outputs: Outputs, dataset: object) -> Metrics:
    metrics = {"rows": len(next(iter(outputs.values()))), **task.score(outputs, dataset)}
    return {name: x if isinstance(x, int) else float(x) for name, x in metrics.items()}


def _convert_outputs(outputs: object, example_count: int) -> Outputs:
    if not isinstance(outputs, Mapping):
        raise UserError("A task's predict must return a dictionary; give each output a name.")
    arrays = {name: _to_numpy(values) for name, values in outputs.items()}
    for name, values in arrays.items():
        if values.shape[:1] != (example_count,):
            raise UserError(
                f"The task's predict must return {name!r} for each example of the batch: "
                f"expected {example_count} values, got shape {list(values.shape)}."
            )
    return arrays


def _to_numpy(values: torch.Tensor | list[str]) -> np.ndarray:
    if isinstance(values, list):
        return np.fromiter(values, object, len(values))
    is_half = values.dtype in (torch.bfloat16, torch.float16)
    return (values.float() if is_half else values).numpy(force=True)


def _concatenate(name: str, parts: list[np.ndarray]) -> np.ndarray:
    if len({part.shape[1:] for part in parts}) > 1:
        raise UserError(
            f"The task's predict gives {name!r} another shape in each batch; "
            "reduce it over each example's tokens, or return it as a list."
        )
    return np.concatenate(parts)
