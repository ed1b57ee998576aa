"""For any size, batch and ranks: what is stored, how often a row comes, and where a run goes on."""

import json
from collections import Counter
from dataclasses import dataclass
from itertools import islice

import numpy as np
from factories import build_loader_config
from hypothesis import given, settings
from hypothesis import strategies as st

from samestep.data.loader import Loader
from samestep.data.mixing import Mixture
from samestep.data.samplers import BY_NAME
from samestep.data.store import Ragged, TokenFile
from samestep.distributed.context import DistributedContext


@dataclass(frozen=True)
class Table:
    """Rows that any sampler can order: in labelled twos, of several lengths, with shared texts."""

    size: int

    def keys(self, seed, epoch):
        return np.arange(self.size)

    def __len__(self):
        return self.size

    def lengths(self, keys):
        return 1 + keys[:, None] % 4

    def text_numbers(self, keys):
        return keys[:, None] % 11

    def classes(self, keys):
        return keys // 2

    def gather(self, keys):
        return {"keys": keys.copy()}


def steps(rows, name, size, ranks, place=(0, 0)):
    """Without end: each step's source and rows, gathered from all ranks, and the place after it."""
    limits = build_loader_config(
        batch_size=size, max_tokens=3 * size + 1 if name == "token_budget" else None
    )
    loaders = [
        Loader(rows, BY_NAME[name](), limits, 3, DistributedContext(r, ranks)) for r in range(ranks)
    ]
    for loader in loaders:
        loader.seek(*place)
    while True:
        for shares in zip(*loaders, strict=True):
            real = [micro for share in shares for micro in share if not micro.is_dummy]
            keys = [key for micro in real for key in micro.tensors["keys"].tolist()]
            yield real[0].info.source, keys, json.loads(json.dumps(real[0].info.next_position))


def first_epoch(found):
    for source, keys, after in found:
        yield source, keys
        if after[0]:
            return


SAMPLERS, RANKS, BATCHES = st.sampled_from(list(BY_NAME)), st.integers(1, 5), st.integers(4, 12)
SIZES = st.integers(4, 50)
STRATEGIES = st.sampled_from(["proportional", "round_robin", "weighted"])


@given(
    vocab_size=st.sampled_from([2, 256, 257, 65_536, 65_537, 2**32]),
    groups=st.lists(st.lists(st.lists(st.floats(0, 1), min_size=1), max_size=4), max_size=4),
)
def test_ragged_rows_come_back_as_they_were_stored(vocab_size, groups, tmp_path_factory):
    groups = [[(np.array(row) * (vocab_size - 1)).astype(np.int64) for row in g] for g in groups]
    store = Ragged(TokenFile(tmp_path_factory.mktemp("rows") / "ids", vocab_size))
    with store.writing() as append:
        for group in groups:
            append(group)
    rows = [row.tolist() for group in groups for row in group]
    assert [store[number].tolist() for number in range(len(store))] == rows
    if rows:
        ids, _, mask = store.padded(np.arange(len(rows))[::-1])
        assert [row[real].tolist() for row, real in zip(ids, mask, strict=True)] == rows[::-1]


@settings(max_examples=150)
@given(name=SAMPLERS, rows=SIZES | st.integers(1, 3), size=BATCHES, ranks=RANKS)
def test_every_sampler_gives_each_row_once_an_epoch(name, rows, size, ranks):
    rows = max(rows, 4) if name == "group_by_label" else rows
    batches = [keys for _, keys in first_epoch(steps(Table(rows), name, size, ranks))]
    seen = [key for keys in batches for key in keys]
    # That sampler leaves out a label's odd row, and two that have no other two for their batch.
    left_out = rows % (2 if size > 5 else 4) if name == "group_by_label" else 0
    assert len(set(seen) & set(range(rows))) == len(seen) == rows - left_out
    assert max(map(len, batches)) <= size


def mixture(sizes, strategy):
    tables = {f"source{number}": Table(size) for number, size in enumerate(sizes)}
    weights = {name: n for n, name in enumerate(tables, 1)} if strategy == "weighted" else None
    return Mixture(tables, strategy, weights, 1.0)


@settings(max_examples=100)
@given(
    sizes=st.lists(SIZES, min_size=1, max_size=3), strategy=STRATEGIES, size=BATCHES, ranks=RANKS
)
def test_a_mixture_repeats_no_row_before_all_of_its_source_have_come(sizes, strategy, size, ranks):
    rows = mixture(sizes, strategy)
    epoch = list(first_epoch(steps(rows, "random", size, ranks)))
    turns = Counter(source for source, _ in epoch)
    needed = {name: -(-len(table) // size) for name, table in rows.sources.items()}
    if strategy == "proportional":
        assert turns == needed
    elif strategy == "round_robin":
        assert set(turns.values()) == {min(needed.values())}
    else:
        shares = np.arange(1, len(sizes) + 1) / sum(range(1, len(sizes) + 1))
        assert np.abs([turns[name] for name in needed] - shares * len(epoch)).max() <= 1
    for name, table in rows.sources.items():
        seen = Counter(key for source, keys in epoch if source == name for key in keys)
        counts = [seen[key] for key in range(len(table))]
        assert max(counts) - min(counts) <= 1


@settings(max_examples=100)
@given(
    rows=SIZES.map(Table) | st.builds(mixture, st.lists(SIZES, min_size=2, max_size=3), STRATEGIES),
    name=SAMPLERS,
    size=BATCHES,
    ranks=st.tuples(RANKS, RANKS),
    stop=st.integers(1, 30),
)
def test_any_place_continues_the_same_steps_on_other_ranks(rows, name, size, ranks, stop):
    whole = list(islice(steps(rows, name, size, ranks[0]), stop + 12))
    assert list(islice(steps(rows, name, size, ranks[1], whole[stop - 1][2]), 12)) == whole[stop:]
