import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from factories import build_language_model, build_loader_config, prepare_batch, source
from launching import sentences

from samestep.data.loader import evaluation_loader
from samestep.distributed.context import DistributedContext
from samestep.settings import GenerationConfig, TokenizerSettings
from samestep.tasks.next_token import NextToken
from samestep.training.evaluation import evaluate_split


@pytest.mark.parametrize("batch_size", [1, 3, 64])
def test_metrics_equal_a_plain_loop_over_every_held_out_token(
    batch_size, text_file, cache, tmp_path, monkeypatch
):
    monkeypatch.setattr("samestep.models.losses._MIN_CHUNK_TOKENS", 1)
    monkeypatch.setattr("samestep.models.losses.LOGIT_CHUNK_SIZES", {"cpu": 3000})
    held_out = sentences(9, seed=1) + "猫 and é!"
    (tmp_path / "held.txt").write_text(held_out, encoding="utf-8")
    data = source(text_file, valid="held.txt").prepare(TokenizerSettings(kind="bpe"), cache)
    task = build_language_model(data.tokenizer.vocab_size, dropout=0.5)
    loader = evaluation_loader(
        data.splits["valid"], build_loader_config(eval_batch_size=batch_size), DistributedContext()
    )
    metrics = evaluate_split(task, {"": loader}, DistributedContext())[1]

    ids = torch.tensor(
        [token for part in data.tokenizer.encode(["\n", held_out]) for token in part]
    )
    windows = list(zip(ids[:-1].split(8), ids[1:].split(8), strict=True))
    task.eval()
    nats = sum(
        F.cross_entropy(task.model(x[None])[0], y, reduction="sum").item() for x, y in windows
    )
    tokens = len(ids) - 1
    assert tokens % 8, "the last window should be short"
    assert metrics == pytest.approx(
        {
            "rows": len(windows),
            "tokens": tokens,
            "loss": nats / tokens,
            "perplexity": math.exp(nats / tokens),
            "bits_per_byte": nats / math.log(2) / len(held_out.encode()),
        },
        rel=1e-5,
    )


def test_padding_is_known_by_length_and_not_by_id():
    task, ids = build_language_model(), torch.zeros(2, 4, dtype=torch.long)
    loss, targets = task(prepare_batch(task, {"inputs": ids, "targets": ids, "lengths": [4, 1]}))
    alone, _ = task(prepare_batch(task, {"inputs": ids[:1, :1], "targets": ids[:1, :1]}))
    assert targets == 5
    assert loss.item() == pytest.approx(5 * alone.item(), rel=1e-5)


def test_a_text_ends_with_its_document(text_file, cache, monkeypatch):
    tokenizer = source(text_file).prepare(TokenizerSettings(kind="byte"), cache).tokenizer
    monkeypatch.setattr("samestep.tasks.lm.generate_tokens", lambda *_: [98, tokenizer.end_id, 99])
    assert (
        build_language_model(257, tokenizer=tokenizer).generate(GenerationConfig(prompt="a"))
        == "ab"
    )


def test_custom_batches_are_packed_and_only_labeled_positions_get_logits():
    reference = build_language_model().model
    task = NextToken(SimpleNamespace(causal_lm=lambda _: reference), None, vocab_size=20)
    input_ids = torch.randint(20, (3, 9), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(9) < torch.tensor([[9], [4], [6]])
    labels = input_ids.masked_fill(~mask | (torch.arange(9) < 3), -100)
    batch = prepare_batch(task, {"input_ids": input_ids, "labels": labels})
    assert (batch.count_tokens(), len(batch.label_indices)) == (8 + 3 + 5, 6 + 1 + 3)
    expected = F.cross_entropy(reference(input_ids)[:, :-1].mT, labels[:, 1:], reduction="none")
    torch.testing.assert_close(task.predict(batch)["loss"], expected.sum(1))
    torch.testing.assert_close(task(batch), (expected.sum(), torch.tensor(10)))
