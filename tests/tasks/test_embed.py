"""The losses and the metrics of embeddings, against plain loops."""

import math

import numpy as np
import pytest
import sharding_checks
import torch
import torch.nn.functional as F
from factories import WORDS, build_embedder, build_loader_config, prepare_batch, tuple_source
from launching import write_triplets
from scipy import stats

from samestep.data.loader import evaluation_loader
from samestep.distributed.context import DistributedContext
from samestep.models.dropout import dropout_scope
from samestep.seeding import RngStream, derive_seed
from samestep.tasks import contrastive, retrieval
from samestep.training.evaluation import evaluate_split


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(contrastive, "_SIMILARITY_CHUNK_SIZE", 40)


def create_unit_vectors(rows, columns):
    draws = torch.randn(rows, columns, 6, generator=torch.Generator().manual_seed(0))
    return F.normalize(draws, dim=2)


def mean(parts):
    losses, counts = zip(*parts, strict=True)
    return float(sum(losses) / sum(counts))


def compute_cross_entropy(query, positive, candidates):
    return (
        torch.stack([20 * query @ each for each in candidates]).logsumexp(0) - 20 * query @ positive
    )


def compute_reference_loss(vectors):
    candidates = [text for row in vectors for text in row[1:]]
    return sum(compute_cross_entropy(row[0], row[1], candidates) for row in vectors) / len(vectors)


def test_each_loss_equals_its_definition():
    vectors, labels = create_unit_vectors(9, 3), torch.tensor([2.0, 0, 1, 1, 2, 2, 3, 0, 1])
    assert mean(contrastive.compute_in_batch_loss(vectors, 20)) == pytest.approx(
        compute_reference_loss(vectors).item()
    )

    cosines, rows = [float(row[0] @ row[1]) for row in vectors], range(9)
    terms = [20 * (cosines[i] - cosines[j]) for i in rows for j in rows if labels[i] < labels[j]]
    expected = math.log(1 + sum(map(math.exp, terms)))
    assert mean(contrastive.compute_cosent_loss(vectors, 20, labels)) == pytest.approx(expected)
    expected = np.mean((np.array(cosines) - labels.numpy()) ** 2)
    assert mean(contrastive.compute_cosine_loss(vectors, 20, labels)) == pytest.approx(expected)

    texts, losses = vectors[:, 0], []
    for i in rows:
        others = [texts[j] for j in rows if j != i]
        if positives := [texts[j] for j in rows if j != i and labels[j] == labels[i]]:
            losses.append(
                np.mean([compute_cross_entropy(texts[i], each, others) for each in positives])
            )
    assert mean(
        contrastive.compute_supervised_contrastive_loss(vectors, 20, labels)
    ) == pytest.approx(np.mean(losses))


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize(
    "loss", [contrastive.compute_cosent_loss, contrastive.compute_supervised_contrastive_loss]
)
def test_a_batch_with_nothing_to_compare_has_a_finite_gradient(rows, loss):
    vectors = create_unit_vectors(rows, 2).requires_grad_()
    sum(part for part, _ in loss(vectors, 20, torch.zeros(rows))).backward()
    assert vectors.grad.isfinite().all()


@pytest.mark.parametrize(("micro_batches", "dropout"), [(1, 0), (4, 0), (4, 0.2)])
def test_cached_gradients_equal_one_backward_pass(micro_batches, dropout, tmp_path, cache):
    """test_ranks.py compares these with those of two to four processes."""
    file, columns = write_triplets(tmp_path / "triplets.tsv", 24), {"negative": "negative"}
    actual = sharding_checks.run_triplet_checks(
        DistributedContext(), tmp_path, micro_batches, dropout, **columns
    )
    data = tuple_source(file, valid_fraction=0, test_fraction=0, **columns).prepare(WORDS, cache)
    for step, keys in enumerate(np.split(np.arange(24), [11, 22])):
        task = build_embedder(data, dropout)
        with dropout_scope(derive_seed(0, RngStream.DROPOUT), step, range(len(keys))):
            batch = prepare_batch(task, data.splits["train"].gather(keys))
        (loss := compute_reference_loss(task(batch)["embeddings"])).backward()
        gradient = torch.cat([each.grad.to_dense().flatten() for each in task.parameters()])
        torch.testing.assert_close(actual[0][step], loss.detach())
        torch.testing.assert_close(actual[1][step], gradient, atol=1e-4, rtol=1e-4)


def compute_expected_metrics(ranks):
    ranks = np.array(ranks)
    actual = {"mrr": 1 / ranks, "recall@1": ranks <= 1, "recall@10": ranks <= 10}
    return pytest.approx({name: values.mean() for name, values in actual.items()})


def test_retrieval_ranks_against_every_other_text():
    texts, of_text = (
        np.random.default_rng(0).integers(25, size=(30, 3)),
        create_unit_vectors(25, 1)[:, 0],
    )
    ranks = []
    for query, positive, _ in texts:
        negatives = set(texts[:, 1:].ravel()) - {query, *texts[texts[:, 0] == query, 1]}
        similar = of_text @ of_text[query]
        ranks.append(
            1 + sum(bool(similar[negative] >= similar[positive]) for negative in negatives)
        )
    assert retrieval.compute_pair_metrics(of_text[texts], texts) == compute_expected_metrics(ranks)

    classes, ranks = torch.tensor([*texts[:24, 0] % 7, 99]), []
    for query in range(25):
        nearest = [n for n in (of_text @ of_text[query]).argsort(descending=True) if n != query]
        ranks += [1 + at for at, n in enumerate(nearest) if classes[n] == classes[query]][:1]
    assert retrieval.compute_label_metrics(of_text[:, None], classes) == compute_expected_metrics(
        ranks
    )


def test_a_constant_model_finds_nothing():
    vectors, texts = create_unit_vectors(1, 1).expand(20, 2, -1), np.arange(40).reshape(20, 2)
    assert retrieval.compute_pair_metrics(vectors, texts) == compute_expected_metrics([20])
    assert retrieval.compute_label_metrics(
        vectors, torch.arange(20) // 2
    ) == compute_expected_metrics([19])


def test_spearman_is_that_of_texts_embedded_one_by_one_at_any_batch_size(tmp_path, cache):
    file = write_triplets(tmp_path / "t.tsv", 60)
    source = tuple_source(file, text_pair="text_pair", label="score", valid_fraction=0.3)
    data = source.prepare(WORDS, cache)
    task, rows = build_embedder(data), data.splits["valid"]
    texts = [torch.tensor(rows.ids[text][None].astype(int)) for text in range(2 * len(rows))]
    vectors = torch.cat([task.model(ids, ids >= 0) for ids in texts]).detach()
    expected = stats.spearmanr(F.cosine_similarity(vectors[::2], vectors[1::2]), rows.labels)[0]
    loaders = [
        evaluation_loader(rows, build_loader_config(eval_batch_size=n), DistributedContext())
        for n in (1, 3, 64)
    ]
    actual = [evaluate_split(task, {"": loader}, DistributedContext())[1] for loader in loaders]
    assert actual[0]["spearman"] == pytest.approx(expected)
    assert actual[1:] == [pytest.approx(actual[0], rel=1e-4)] * 2
