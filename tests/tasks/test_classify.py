import pytest
import torch
import torch.nn.functional as F
from factories import WORDS, build_classifier, build_loader_config, prepare_batch, table_source

from samestep.data.loader import evaluation_loader
from samestep.distributed.context import DistributedContext
from samestep.training.evaluation import predict_outputs


def test_batched_logits_loss_and_gradient_match_each_example_alone(label_file, cache):
    data = table_source(label_file, test_fraction=0.1).prepare(WORDS, cache)
    task, rows = build_classifier(data).eval(), data.splits["test"]
    ids = [torch.tensor([rows.ids[row].tolist()]) for row in range(len(rows))]
    alone = torch.cat([task.model(row, row >= 0, 0 * row) for row in ids])
    expected_loss = F.cross_entropy(alone, torch.tensor(rows.labels).long(), reduction="sum")
    loss, count = task(prepare_batch(task, rows.gather(rows.keys(0, 0))))
    assert (loss.item(), count) == (pytest.approx(expected_loss.item()), 12)
    actual, expected = (
        torch.autograd.grad(x, list(task.parameters())) for x in (loss, expected_loss)
    )
    torch.testing.assert_close([g.to_dense() for g in actual], [g.to_dense() for g in expected])
    for size in (1, 3, 64):
        outputs = predict_outputs(
            task,
            evaluation_loader(
                rows, build_loader_config(eval_batch_size=size), DistributedContext()
            ),
            DistributedContext(),
        )
        torch.testing.assert_close(torch.tensor(outputs["logits"]), alone)
