"""Run ragged examples through a step and an evaluation, and save each rank's results."""

import sys
from pathlib import Path

import torch
from factories import (
    WORDS,
    Ragged,
    build_classifier,
    build_embedder,
    build_language_model,
    build_loader_config,
    build_translator,
    pair_source,
    table_source,
    tuple_source,
)

from samestep.data.cache import Cache
from samestep.data.loader import Loader, evaluation_loader
from samestep.data.samplers import Bucketed, Sequential, TokenBudget
from samestep.distributed.context import init_distributed
from samestep.optim.optimizer import MuonAdamW
from samestep.training.evaluation import evaluate_split, predict_outputs
from samestep.training.step import TrainingEngine


def compute_lm_gradients(context, rows, micro_batches):
    settings = build_loader_config(batch_size=8, micro_batches=micro_batches)
    return _record_gradients(
        build_language_model(), Loader(Ragged(rows), Sequential(), settings, 0, context), context
    )


def _record_gradients(task, loader, context, with_losses=False):
    """Return each step's gradient as the optimizer receives it. The weights do not change."""
    optimizer, grads = MuonAdamW([{"params": task.parameters()}], context), []
    optimizer.register_step_pre_hook(
        lambda *_: grads.append(torch.cat([p.grad.to_dense().flatten() for p in task.parameters()]))
    )
    optimizer.param_groups[0]["algorithm"] = None
    engine = TrainingEngine(task, optimizer, context, seed=0, max_grad_norm=None)
    losses = [engine.train_step(step, batch, 1.0).values[:1] for step, batch in enumerate(loader)]
    results = torch.stack(grads)
    return (torch.cat(losses), results) if with_losses else results


def compute_lm_losses(context, rows, batch_size):
    task = build_language_model()
    loader = evaluation_loader(
        Ragged(rows), build_loader_config(eval_batch_size=batch_size), context
    )
    return torch.tensor(evaluate_split(task, {"": loader}, context)[0][""]["loss"])


def run_lm_checks(context):
    steps = {
        (n, k): compute_lm_gradients(context, n, k) for n in (1, 5, 8, 11, 17) for k in (None, 1, 4)
    }
    return steps, {
        (n, size): compute_lm_losses(context, n, size) for n in (1, 7, 8) for size in (1, 3, 64)
    }


def run_seq2seq_checks(context, directory):
    """An epoch's gradients under a token budget, and the outputs for the test split."""
    data = pair_source(directory / "pairs.tsv").prepare(WORDS, Cache(directory / "cache"))
    task, settings = build_translator(data), build_loader_config(batch_size=None, max_tokens=120)
    outputs = predict_outputs(
        task, evaluation_loader(data.splits["test"], settings, context), context
    )
    loader = Loader(data.splits["train"], TokenBudget(), settings, 0, context)
    tensors = _record_gradients(task, loader, context), torch.tensor(outputs["loss"])
    return tensors, list(outputs["prediction"])


def run_classifier_checks(context, directory):
    """Return an epoch's gradients in length-bucketed batches, and the test split's logits."""
    data = table_source(directory / "labels.csv", test_fraction=0.2).prepare(
        WORDS, Cache(directory / "c")
    )
    task, settings = build_classifier(data), build_loader_config(batch_size=7, eval_batch_size=5)
    outputs = predict_outputs(
        task, evaluation_loader(data.splits["test"], settings, context), context
    )
    loader = Loader(data.splits["train"], Bucketed(), settings, 0, context)
    return _record_gradients(task, loader, context), torch.tensor(outputs["logits"])


def run_triplet_checks(context, directory, micro_batches, dropout=0, **columns):
    """The losses and gradients of two full batches, and of a last one of two rows."""
    source = tuple_source(directory / "triplets.tsv", valid_fraction=0, test_fraction=0, **columns)
    data = source.prepare(WORDS, Cache(directory / "c"))
    settings = build_loader_config(batch_size=11, micro_batches=micro_batches)
    loader = Loader(data.splits["train"], Sequential(), settings, 0, context)
    return _record_gradients(build_embedder(data, dropout), loader, context, with_losses=True)


def run_embedding_checks(context, directory):
    return [
        run_triplet_checks(context, directory, None, negative="negative"),
        run_triplet_checks(context, directory, 4, dropout=0.2, negative="negative"),
        run_triplet_checks(context, directory, None, label="score", text_pair="text_pair"),
        run_triplet_checks(context, directory, None, label="score"),
    ]


if __name__ == "__main__":
    context = init_distributed("cpu", "fp32")
    directory = Path(sys.argv[1])
    results = (
        run_lm_checks(context),
        run_seq2seq_checks(context, directory),
        run_classifier_checks(context, directory),
    )
    torch.save(
        (*results, run_embedding_checks(context, directory)), directory / f"rank{context.rank}.pt"
    )
