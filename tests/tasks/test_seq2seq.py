import pytest
import torch
import torch.nn.functional as F
from factories import (
    BYTES,
    WORDS,
    build_loader_config,
    build_translator,
    compute_unpacked_logits,
    pair_source,
    prepare_batch,
)
from launching import pairs, write_rows

from samestep.data.loader import evaluation_loader
from samestep.distributed.context import DistributedContext
from samestep.training.evaluation import compute_metrics, predict_outputs


@pytest.fixture
def data(pair_file, cache):
    write_rows("test.tsv", [("source", "target"), *pairs(7, seed=1), ("", "one"), ("eins", "")])
    return pair_source(pair_file, test="test.tsv").prepare(WORDS, cache)


def row_loss(task, rows, row, smoothing):
    """With no padding and no mask that hides anything."""
    source, target = (torch.tensor([side[row].tolist()]) for side in (rows.sources, rows.targets))
    logits = compute_unpacked_logits(task.model, source, target.roll(1))
    return F.cross_entropy(logits[0], target[0], reduction="sum", label_smoothing=smoothing)


@pytest.mark.parametrize("tied", [True, False])
def test_batched_loss_and_gradient_match_each_example_alone(tied, data):
    """Padding has the id of the end token, and one source is empty."""
    task, rows = build_translator(data, tie_embeddings=tied), data.splits["test"]
    loss, targets = task(prepare_batch(task, rows.gather(rows.keys(0, 0))))
    plain = sum(row_loss(task, rows, row, 0.1) for row in range(9))
    assert targets == sum(len(rows.reference(row).split()) + 1 for row in range(9))
    gradients = [torch.autograd.grad(x, list(task.parameters())) for x in (loss, plain)]
    torch.testing.assert_close((loss, gradients[0]), (plain, gradients[1]), atol=1e-4, rtol=1e-4)
    vocabulary = [p for p in task.parameters() if len(p) == data.tokenizer.target.vocab_size]
    assert len(vocabulary) == (1 if tied else 3)


def test_outputs_and_metrics_do_not_depend_on_the_batch(data, monkeypatch):
    monkeypatch.setattr("samestep.tasks.seq2seq._SEARCH_CHUNK_TOKENS", 400)
    task, rows = build_translator(data, tie_embeddings=False), data.splits["test"]
    with torch.no_grad():
        batches = (rows.gather(key[None]) for key in rows.keys(0, 0))
        alone = [task.predict(prepare_batch(task, b)) for b in batches]
        nats = sum(row_loss(task, rows, row, 0).item() for row in range(9))
    written = [output["prediction"][0] for output in alone]
    assert len(set(written)) > 5
    assert written[7] == ""
    for size in (1, 3, 64):
        outputs = predict_outputs(
            task,
            evaluation_loader(
                rows, build_loader_config(eval_batch_size=size), DistributedContext()
            ),
            DistributedContext(),
        )
        assert list(outputs["prediction"]) == written
        loss = compute_metrics(task, outputs, rows)["loss"]
        assert loss == pytest.approx(nats / rows.targets.offsets[-1], rel=1e-5)


def test_the_output_limit_follows_the_source_and_allows_the_training_targets(cache):
    path = write_rows("t.tsv", [("a" * n, "b" * 9 * n) for n in (1, 10)])
    data = pair_source(path, source=0, target=1).prepare(BYTES, cache)
    task, rows = build_translator(data), data.splits["train"]
    task.model.decoder.head.register_forward_hook(
        lambda _, args, x: 99.0 * F.one_hot(torch.full(x.shape[:-1], 98), 257) if x.ndim == 3 else x
    )
    outputs = predict_outputs(
        task,
        evaluation_loader(rows, build_loader_config(), DistributedContext()),
        DistributedContext(),
    )
    short, long = map(len, outputs["prediction"])
    assert 9 <= short < 25
    assert 90 <= long < 110


def test_of_two_equal_metrics_the_lower_loss_is_better(data):
    task, metrics = build_translator(data, monitor="bleu"), {"bleu": 0.0, "loss": 2.0}
    assert task.is_better({"bleu": 0.0, "loss": 1.0}, metrics)
    assert task.is_better({"bleu": 1.0, "loss": 3.0}, metrics)
    assert not task.is_better(metrics, metrics)
