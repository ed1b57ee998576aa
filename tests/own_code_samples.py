"""Data sets, a task and a model, as users write them."""

import random
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset

import samestep

VOCABULARY = 20
SIZES = {"train": 37, "valid": 11, "test": 7}
MARKS = {"train": 17, "valid": 18, "test": 19}


class Noisy(Dataset):
    """Ragged rows that draw from every kind of generator. Its collate_fn marks the split."""

    def __init__(self, split):
        self.split, self.own = split, np.random.default_rng()
        self.task_args = {"vocab_size": VOCABULARY}

    def __len__(self):
        return SIZES[self.split]

    def __getitem__(self, index):
        drawn = [random.randrange(16), np.random.randint(16), int(torch.randint(16, ()))]
        return [index % 16, *drawn, int(self.own.integers(16)), *range(1, 2 + index % 5)]

    def collate_fn(self, rows):
        marked = [torch.tensor([MARKS[self.split], *row]) for row in rows]
        labels = nn.utils.rnn.pad_sequence(marked, batch_first=True, padding_value=-100)
        return {"input_ids": labels.clamp(min=0), "labels": labels}


class Counting(IterableDataset):
    """It has no state_dict. Each pass counts from another number."""

    def __init__(self, split):
        self.size, self.epoch = SIZES[split], 0
        self.task_args = {"vocab_size": VOCABULARY}

    def set_epoch(self, epoch):
        self.epoch = epoch

    def row(self, number):
        return {"input_ids": [(number + self.epoch) % 16, random.randrange(16), *range(number % 5)]}

    def __iter__(self):
        return map(self.row, range(self.size))


class Stateful(Counting):
    def __init__(self, split):
        super().__init__(split)
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]

    def __iter__(self):
        while self.done < self.size:
            self.done += 1
            yield self.row(self.done - 1)
        self.done = 0


class Forgetful(Stateful):
    def state_dict(self):
        return {"done": 0}


class Lines(Dataset):
    """It comes whole, and takes the tokenizer."""

    def __init__(self, file, tokenizer, most=12):
        self.rows = [ids[:most] for ids in tokenizer.encode(Path(file).read_text().splitlines())]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return {"input_ids": self.rows[index]}


class Clocked(Noisy):
    def __getitem__(self, index):
        return [time.perf_counter_ns() % 1000003]


def a_dictionary_of_iterables():
    return {split: Counting(split) for split in SIZES}


def a_generator(split):
    yield [1, 2]


def a_number(split):
    return 7


def no_rows(split):
    return []


def marking(rows, split):
    return {"rows": rows, "split": split}


class Bigram(nn.Module):
    def __init__(self, vocab_size, size):
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocab_size, size), nn.Linear(size, vocab_size)

    def forward(self, ids):
        return self.head(self.embedding(ids))


class Transposed(Bigram):
    def __init__(self, vocab_size, size):
        super().__init__(vocab_size, size)
        self.head.weight = nn.Parameter(torch.randn(size, vocab_size).T)


class Line(samestep.Task):
    """Fits y = ax + b to rows (x, y), with no transformer."""

    monitor = "error"

    def __init__(self, model, tokenizer):
        super().__init__()
        self.line = nn.Linear(1, 1)

    def forward(self, batch):
        return self.predict(batch)["error"].sum(), len(batch[0])

    def predict(self, batch):
        x, y = batch
        return {"error": (self.line(x[:, None])[:, 0] - y) ** 2}


def custom(name, *keys):
    return ["data=custom", f"data.dataset._target_={__name__}.{name}", *keys]
