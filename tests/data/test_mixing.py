import json
from collections import Counter
from itertools import islice

import pytest
from factories import Ragged, build_loader_config
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, ConcatDataset

from samestep.data.loader import Loader
from samestep.data.mixing import Mixture
from samestep.data.samplers import Random, TokenBudget
from samestep.distributed.context import DistributedContext

STRATEGIES = ["proportional", "round_robin", "weighted"]


def mixed(sizes, strategy, weights=None, temperature=1, context=None, sampler=None, **limits):
    sources = {name: Ragged(size) for name, size in zip("abc", sizes, strict=False)}
    weights = weights and dict(zip(sources, weights, strict=True))
    mixture = Mixture(sources, strategy, weights, temperature)
    return Loader(
        mixture,
        sampler or Random(),
        build_loader_config(**limits),
        0,
        context or DistributedContext(),
    )


def shares(loader, count):
    return list(islice((share for _ in range(count) for share in loader), count))


def steps(some):
    return [
        (share[0].info.source, [r for m in share for r in m.example_indices.tolist()])
        for share in some
    ]


@pytest.mark.parametrize("drop_last", [False, True])
def test_batch_counts_agree_with_sentence_transformers(drop_last):
    from sentence_transformers.base import sampler as theirs

    kinds = [theirs.ProportionalBatchSampler, theirs.RoundRobinBatchSampler]
    for sizes in [(1299, 2770, 1524), (64, 65), (130, 1000, 128)]:
        for strategy, kind in zip(STRATEGIES, kinds, strict=False):
            whole = ConcatDataset([range(size) for size in sizes])
            peer = kind(whole, [BatchSampler(range(size), 64, drop_last) for size in sizes])
            ends = whole.cumulative_sizes
            expected = [("abc"[sum(b[0] >= end for end in ends)], len(b)) for b in peer]
            loader = mixed(sizes, strategy, batch_size=64, drop_last=drop_last)
            found = [(source, len(rows)) for source, rows in steps(loader)]
            assert len(loader) == len(peer)
            assert Counter(found) == Counter(expected)
            assert strategy == "proportional" or found == expected


@given(
    sizes=st.lists(st.integers(1, 30), min_size=3, max_size=3),
    strategy=st.sampled_from(STRATEGIES),
    by_tokens=st.booleans(),
    stop=st.integers(1, 39),
)
def test_any_place_continues_with_the_same_rows_on_any_ranks(sizes, strategy, by_tokens, stop):
    how = {"sampler": TokenBudget(), "max_tokens": 16} if by_tokens else {}
    whole = shares(mixed(sizes, strategy, (3, 1, 2), **how), 40)
    ranks = [
        mixed(sizes, strategy, (3, 1, 2), context=DistributedContext(r, 3), **how) for r in range(3)
    ]
    for loader in ranks:
        loader.seek(*json.loads(json.dumps(whole[stop - 1][0].info.next_position)))
    rest = zip(*(shares(loader, 40 - stop) for loader in ranks), strict=True)
    assert steps([[m for (m,) in step if not m.is_dummy] for step in rest]) == steps(whole[stop:])


@pytest.mark.parametrize(
    ("strategy", "weights", "length"),
    [("proportional", None, 150), ("round_robin", None, 30), ("weighted", (1, 1), 130)],
)
def test_sources_of_3_and_1000_rows_give_the_counts_that_are_printed(strategy, weights, length):
    loader = mixed((3, 1000), strategy, weights, batch_size=10)
    title, *lines = loader.notes(length)
    taken = steps(shares(loader, length))
    assert title.startswith(f"In all {length} steps")
    for line, name, size in zip(lines, "ab", (3, 1000), strict=True):
        own = [rows for source, rows in taken if source == name]
        rows = [row for batch in own for row in batch]
        counts = [len(own), len(rows), len(rows) - len(set(rows)), size - len(set(rows))]
        assert line.split() == [name, f"{len(own) / length:.1%}", *(f"{n:,}" for n in counts)]


def test_weights_share_out_each_epoch_and_no_row_repeats_before_all_are_used():
    loader = mixed((20, 380), "weighted", (3, 1))
    epochs = [steps(loader) for _ in range(5)]
    assert all(Counter(source for source, _ in epoch) == {"a": 75, "b": 25} for epoch in epochs)
    for name, size in (("a", 20), ("b", 380)):
        rows = [r for epoch in epochs for source, batch in epoch if source == name for r in batch]
        assert sorted(rows[:size]) == list(range(size))
        assert rows[size : size + 20] != rows[:20]


@pytest.mark.parametrize(("temperature", "small"), [(1, 10), (2, 25), (1000, 50)])
def test_a_temperature_evens_out_the_sizes(temperature, small):
    found = Counter(source for source, _ in steps(mixed((40, 360), "weighted", None, temperature)))
    assert found["a"] == pytest.approx(small, abs=1)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_epochs_and_sources_of_one_size_have_their_own_orders_with_any_workers(strategy):
    loader, workers = (mixed((12, 12), strategy, num_workers=count) for count in (0, 2))
    first, second = steps(loader), steps(loader)
    assert first != second
    assert [r for s, r in first if s == "a"] != [r for s, r in first if s == "b"]
    assert [steps(workers), steps(workers)] == [first, second]
