"""`samestep.loaders`, in loops that are not ours."""

import json

import lightning
import pytest
import torch
from faults import STEP
from launching import SMALL_LABELS, SMALL_PAIRS
from own_code_samples import custom

import samestep

NOISY = custom("Noisy", "loader.batch_size=8")


def plain(batch):
    return {name: tensor.tolist() for name, tensor in batch.items()}


def epochs(loader, count):
    while loader.epoch < count:
        yield from map(plain, loader)


@pytest.mark.parametrize("kind", ["train", "train_pairs", "train_stream"])
def test_the_batches_are_those_that_a_run_trains_on(kind, request, monkeypatch):
    train, trained, step = request.getfixturevalue(kind), [], getattr(*STEP)

    def recording(self, number, share, rate):
        trained.append(plain(share[0].tensors))
        return step(self, number, share, rate)

    monkeypatch.setattr(*STEP, recording)
    train("trainer.max_steps=70")
    loader = samestep.loaders(*train.settings).train
    assert [batch for batch, _ in zip(epochs(loader, 99), trained, strict=False)] == trained
    assert len(trained) == 70


@pytest.mark.parametrize("workers", [0, 1])
def test_a_state_continues_after_any_batch_whatever_workers_have_loaded(workers, pair_file):
    keys = [f"data.path={pair_file}", *SMALL_PAIRS, "loader.max_tokens=500"]
    loader, again = (
        samestep.loaders(*keys, f"loader.num_workers={n}").train for n in (workers, 1 - workers)
    )
    steps = len(loader)
    whole = [(batch, json.dumps(loader.state_dict())) for batch in epochs(loader, 2)]
    assert whole[:steps] != whole[steps:]
    for done, (_, state) in enumerate(whole, 1):
        again.load_state_dict(json.loads(state))
        assert list(epochs(again, 2)) == [batch for batch, _ in whole[done:]]
    with pytest.raises(samestep.UserError, match="another loader"):
        samestep.loaders(*keys, "seed=1").train.load_state_dict(loader.state_dict())


def test_held_out_rows_come_in_their_own_order_every_time(label_file):
    made = samestep.loaders(f"data.path={label_file}", *SMALL_LABELS, "loader.eval_batch_size=4")
    for _ in range(2):
        assert [made.valid.rows.tolist() for _ in made.valid] == [[0, 1, 2, 3], [4, 5]]
    assert made.task_args["classes"] == ["drei", "eins", "vier", "zwei"]
    assert made.tokenizer.decode(next(iter(made.test))["ids"][0].tolist()).split()[0] in (
        "one two three four"
    )


@pytest.mark.parametrize("size", [2, 3])
def test_the_ranks_shares_make_up_each_batch_and_their_weights_its_mean(size, monkeypatch):
    made = samestep.loaders(*custom("Noisy", "loader.batch_size=9", "loader.eval_batch_size=5"))

    def seen(loader, rank, size):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", str(size))
        loader.set_epoch(0)
        found = [(loader.rows.tolist(), loader.weight) for _ in loader]
        assert len(found) == len(loader)
        return found

    shares = [seen(made.train, rank, size) for rank in range(size)]
    for (rows, _), *parts in zip(seen(made.train, 0, 1), *shares, strict=True):
        assert [row for own, _ in parts for row in own] == rows
        means = [weight * sum(own) / max(1, len(own)) for own, weight in parts]
        assert sum(means) / size == pytest.approx(sum(rows) / len(rows))
    held_out = [seen(made.valid, rank, size) for rank in range(size)]
    assert sorted(row for each in held_out for rows, _ in each for row in rows) == list(range(11))


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.trained, self.scored = torch.nn.Parameter(torch.zeros(())), [], []

    def training_step(self, batch):
        self.trained.append(plain(batch))
        return self.weight * 1

    def validation_step(self, batch):
        self.scored.append(len(batch["labels"]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("stop", [3, 5, 7])
def test_lightning_takes_the_same_batches_and_continues_from_its_checkpoints(stop):
    def fit(checkpoint=None):
        made, model = samestep.loaders(*NOISY), Recorder()
        saving = lightning.pytorch.callbacks.ModelCheckpoint(
            ".", "{step}", save_top_k=-1, every_n_train_steps=stop
        )
        quietly = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu"}
        trainer = lightning.Trainer(max_epochs=3, callbacks=[saving], **quietly)
        trainer.fit(model, made.train, made.valid, ckpt_path=checkpoint)
        return model

    whole = fit()
    assert whole.trained == list(epochs(samestep.loaders(*NOISY).train, 3))
    assert whole.scored == [11] * 4  # with its check before training
    assert fit(f"step={stop}.ckpt").trained == whole.trained[stop:]
