"""`data=custom`: the batches that a user's own data set gives."""

import random

import datasets
import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from launching import pairs
from own_code_samples import MARKS, SIZES, Noisy, custom
from torch.utils.data import Dataset, Subset, TensorDataset

import samestep
from samestep.data.custom.collate import padded


def labels(loader, epochs=1):
    """Each row, without its padding."""
    batches = [batch["labels"] for _ in range(epochs) for batch in loader]
    return [row[row >= 0].tolist() for batch in batches for row in batch]


def test_each_split_has_its_own_rows_and_collate_fn_and_evaluation_has_larger_batches():
    made = samestep.loaders(*custom("Noisy"), "loader.batch_size=2")
    for split, size in SIZES.items():
        rows = labels(getattr(made, split))
        assert {row[0] for row in rows} == {MARKS[split]}
        assert sorted(row[1] for row in rows) == sorted(index % 16 for index in range(size))
    assert [len(batch["labels"]) for batch in made.valid] == [8, 3]
    assert made.task_args == {"vocab_size": 20}


def test_a_rows_draws_follow_only_the_seed_the_epoch_and_the_row():
    def drawn(*keys):
        made = samestep.loaders(*custom("Noisy"), "sampler=sequential", *keys)
        return labels(made.train, 2), labels(made.valid, 2)

    random.seed(5)
    before = random.getstate(), torch.get_rng_state()
    train, valid = drawn()
    assert random.getstate() == before[0]
    assert torch.equal(torch.get_rng_state(), before[1])
    assert drawn("loader.batch_size=5", "loader.num_workers=2") == (train, valid)
    assert valid[:11] == valid[11:]
    other = drawn("seed=1")
    assert other[1] == valid
    first, second, reseeded = (
        np.array([row[2:6] for row in rows]) for rows in (train[:37], train[37:], other[0][:37])
    )
    for others in (second, reseeded, np.roll(first, 1, 0), np.roll(first, 1, 1)):
        assert ((first == others).mean(0) < 0.3).all()


@pytest.mark.parametrize("keys", [["sampler=bucketed"], ["loader.max_tokens=24"]])
def test_samplers_by_length_measure_the_rows(keys):
    loader = samestep.loaders(*custom("Noisy"), "loader.batch_size=4", *keys).train
    batches = [(batch["labels"], loader.rows) for batch in loader]
    assert sorted(np.concatenate([rows for _, rows in batches])) == list(range(37))
    assert sum(int((batch < 0).sum()) for batch, _ in batches) < 10  # at random, about 55
    assert keys == ["sampler=bucketed"] or max(batch.numel() for batch, _ in batches) <= 24


def test_batches_by_label_come_from_the_data_sets_labels():
    rows = TensorDataset(torch.arange(40) % 8)
    keys = ["sampler=group_by_label", "loader.batch_size=4", "data.splits.test=null"]
    with pytest.raises(samestep.UserError, match="needs `labels`"):
        samestep.loaders(*keys, train=rows)
    rows.labels = rows.tensors[0]
    for (batch,) in samestep.loaders(*keys, "data.splits.valid=null", train=rows).train:
        assert batch.unique(return_counts=True)[1].tolist() == [2, 2]


def test_data_that_comes_whole_is_split_with_equal_rows_together():
    class Augmented(list):
        def __getitem__(self, index):
            return {"idx": index, "noise": random.random(), **super().__getitem__(index)}

    rows = [{"x": number % 150} for number in range(200)]
    made = samestep.loaders("data.valid_fraction=0.2", train=Augmented(rows))
    splits = [
        [int(x) for b in each for x in b["x"]] for each in (made.train, made.valid, made.test)
    ]
    assert sorted(x for split in splits for x in split) == sorted(row["x"] for row in rows)
    assert sum(len(set(split)) for split in splits) == 150
    assert [len(split) for split in splits[1:]] == pytest.approx([40, 10], abs=1)


@pytest.mark.parametrize("stride", [1, 9, 16, "random"])
def test_windows_that_overlap_are_not_split(stride):
    text = torch.randint(30, (2000,), generator=torch.Generator().manual_seed(0))

    class Windows(Dataset):
        def __len__(self):
            return 100

        def __getitem__(self, index):
            at = random.randrange(1900) if stride == "random" else index * stride
            return text[at : at + 16], text[at + 1 : at + 17]

    if stride == 16:
        assert len(next(iter(samestep.loaders(train=Windows()).valid))[0]) == 5
    else:
        with pytest.raises(samestep.UserError, match="rows overlap"):
            samestep.loaders(train=Windows())


def test_splits_that_are_passed_win_and_none_is_ignored_or_shared_unnoticed():
    rows = {name: [{"x": n}] * n for n, name in enumerate(["train", "eval", "test", "other"], 1)}
    made = samestep.loaders(train=rows, test=[{"x": 9}])
    assert [next(iter(each))["x"].tolist() for each in (made.valid, made.test)] == [[2, 2], [9]]
    with pytest.raises(samestep.UserError, match="valid data set has the rows of train"):
        samestep.loaders("data.splits.test=null", train=rows["test"], valid=list(rows["test"]))


def test_a_collator_repeats_with_any_workers_or_is_refused(saved):
    tokenizer = transformers.AutoTokenizer.from_pretrained(saved("bert"))
    rows = [dict(tokenizer(text)) for text, _ in pairs(40)]

    def masked(workers):
        collate = transformers.DataCollatorForLanguageModeling(tokenizer, seed=3)
        keys = ["loader.batch_size=8", f"loader.num_workers={workers}"]
        loader = samestep.loaders(*keys, train=rows, collate_fn=collate).train
        return [batch.to("cpu")["labels"].tolist() for batch in loader]

    assert masked(0) == masked(2)
    hidden = np.random.default_rng(0)
    with pytest.raises(samestep.UserError, match="collate_fn makes another batch"):
        samestep.loaders(train=rows, collate_fn=lambda rows: hidden.random(len(rows)))


def test_a_named_collate_fn_is_told_the_split_and_a_subset_keeps_its_own():
    made = samestep.loaders(*custom("Noisy", "data.collate_fn=own_code_samples.marking"))
    assert [next(iter(getattr(made, split)))["split"] for split in SIZES] == list(SIZES)
    made = samestep.loaders(train=Subset(Noisy("train"), range(30)), valid=Noisy("valid"))
    assert [labels(each)[0][0] for each in (made.train, made.valid)] == [17, 18]


def test_hugging_face_data_sets_are_read_from_disk_or_passed_as_they_are():
    def table(start, count):
        return datasets.Dataset.from_dict({"input_ids": [[n, 1] for n in range(start, count)]})

    def firsts(loader):
        return sorted(int(row[0]) for batch in loader for row in batch["input_ids"])

    whole = datasets.DatasetDict(train=table(0, 40), validation=table(40, 45), extra=table(45, 47))
    whole.save_to_disk("saved")
    keys = ["data=custom", "data.dataset._target_=datasets.load_from_disk", "data.path=saved"]
    for made in (
        samestep.loaders(*keys, "data.splits.test=extra"),
        samestep.loaders("data.splits.test=extra", train=whole.with_format("torch")),
    ):
        found = [firsts(loader) for loader in (made.train, made.valid, made.test)]
        assert found == [list(range(40)), list(range(40, 45)), [45, 46]]
    with pytest.raises(samestep.UserError, match="one of train, validation, extra"):
        samestep.loaders(*keys, "data.splits.valid=dev")

    def stream():
        shuffled = table(0, 40).to_iterable_dataset(num_shards=4).shuffle(seed=0, buffer_size=8)
        return samestep.loaders("loader.batch_size=6", train=shuffled).train

    batches, loader = [], stream()
    for batch in loader:
        batches.append((batch["input_ids"].tolist(), loader.state_dict()))
    assert sorted(row[0] for rows, _ in batches for row in rows) == list(range(40))
    (loader := stream()).load_state_dict(batches[2][1])
    assert [batch["input_ids"].tolist() for batch in loader] == [rows for rows, _ in batches[3:]]


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(
    ("name", "replay"),
    [("Stateful", None), ("Counting", "is missing"), ("Forgetful", "leads to other rows")],
)
def test_an_iterable_goes_on_from_any_batch_and_says_if_it_replays(name, replay, drop_last, capsys):
    def new():
        keys = ["loader.batch_size=8", f"loader.drop_last={drop_last}"]
        return samestep.loaders(*custom(name, *keys)).train

    def read(loader):
        while loader.epoch < 2:
            yield from ((batch["input_ids"].tolist(), loader.state_dict()) for batch in loader)

    whole = list(read(new()))
    firsts = [row[0] for rows, _ in whole for row in rows]
    assert firsts == [(n + epoch) % 16 for epoch in (0, 1) for n in range(32 if drop_last else 37)]
    assert "Replayed" not in capsys.readouterr().out
    for done, (_, state) in enumerate(whole, 1):
        (loader := new()).load_state_dict(state)
        assert list(read(loader)) == whole[done:]
    said = capsys.readouterr().out
    assert replay in said if replay else "Replayed" not in said


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (custom("a_dictionary_of_iterables"), "dictionary of iterables"),
        (custom("a_generator"), "type generator; give a Dataset"),
        (custom("a_number"), "type int"),
        (custom("no_rows"), "has no rows"),
        (custom("Clocked"), "other rows each time"),
        (custom("Nothing"), "cannot be imported"),
        (["data=custom"], "add data.dataset._target_"),
        (["data=custom", "data.dataset._target_=nowhere.Rows"], "code_dir=DIR"),
        (custom("Noisy", "data.dataset.colour=red"), "unexpected keyword argument 'colour'"),
        (custom("Noisy", "data.dataset.split=train"), "same rows"),
        (custom("Lines", "data.path=."), "takes a tokenizer"),
        (custom("Lines", "data.path=none.txt", "tokenizer=byte"), "does not exist"),
        (custom("Counting", "sampler=random"), "takes no sampler"),
        (custom("Noisy", "sampler=no_duplicates"), "no_duplicates"),
    ],
)
def test_what_cannot_be_used_is_refused(keys, message):
    with pytest.raises(samestep.UserError, match=message):
        samestep.loaders(*keys)


@given(st.lists(st.lists(st.integers(0, 99), max_size=5), min_size=1, max_size=5))
def test_padding_keeps_every_value_and_masks_the_rest(lists):
    batch = padded([{"ids": ids, "labels": ids, "size": len(ids), "name": "007"} for ids in lists])
    assert [i[m].tolist() for i, m in zip(batch["ids"], batch["ids_mask"], strict=True)] == lists
    assert torch.equal(batch["labels"] != -100, batch["ids_mask"])
    assert batch["size"].tolist() == list(map(len, lists))
    assert batch["name"] == ["007"] * len(lists)
