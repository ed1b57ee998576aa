import multiprocessing

import numpy as np
import pytest
import torch
from factories import BYTES, Ragged, build_loader_config, source
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler

from samestep.data.loader import Loader, build_loaders
from samestep.data.samplers import Bucketed, Distributed, Random, Sequential, TokenBudget
from samestep.distributed.context import DistributedContext

SAMPLERS = [Random(), Distributed(), Sequential()]


def global_steps(rows, sampler, settings, ranks, seed=0):
    """For each step, the rows of each micro-batch, whichever rank it went to."""
    loaders = [
        Loader(Ragged(rows), sampler, settings, seed, DistributedContext(r, ranks))
        for r in range(ranks)
    ]
    steps = []
    for shares in zip(*loaders, strict=True):
        assert all(shares)
        real = [micro for share in shares for micro in share if not micro.is_dummy]
        steps.append(
            [micro.example_indices.tolist() for micro in sorted(real, key=lambda m: m.index)]
        )
    return steps


def joined(steps):
    return [[row for micro in step for row in micro] for step in steps]


def epoch_of(loader):
    return [share[0].tensors["inputs"].tolist() for share in loader]


@given(
    sampler=st.sampled_from(SAMPLERS),
    rows=st.integers(1, 40),
    batch_size=st.integers(1, 9),
    micro_batches=st.none() | st.integers(1, 6),
    ranks=st.integers(2, 4),
)
def test_each_step_has_the_same_rows_on_any_number_of_ranks(
    sampler, rows, batch_size, micro_batches, ranks
):
    settings = build_loader_config(batch_size=batch_size, micro_batches=micro_batches)
    alone, spread = (global_steps(rows, sampler, settings, size) for size in (1, ranks))
    assert joined(spread) == joined(alone)
    assert micro_batches is None or spread == alone
    assert sorted(np.concatenate(joined(alone))) == list(range(rows))
    assert all(len(step) == batch_size for step in joined(alone)[:-1])


@given(
    sampler=st.sampled_from([Bucketed(), TokenBudget()]),
    rows=st.integers(1, 60),
    max_tokens=st.integers(8, 40),
    ranks=st.integers(2, 4),
)
def test_batches_by_length_are_the_same_on_any_number_of_ranks(sampler, rows, max_tokens, ranks):
    settings = build_loader_config(batch_size=7, max_tokens=max_tokens)
    alone, spread = (joined(global_steps(rows, sampler, settings, size)) for size in (1, ranks))
    assert spread == alone
    assert sorted(np.concatenate(alone)) == list(range(rows))
    assert len(alone) == len(Loader(Ragged(rows), sampler, settings, 0, DistributedContext()))


@given(
    lengths=st.lists(st.tuples(st.integers(1, 20), st.integers(1, 20)), min_size=1, max_size=80),
    max_tokens=st.integers(40, 200),
    batch_size=st.none() | st.integers(1, 9),
)
def test_a_token_budget_bounds_the_padded_size(lengths, max_tokens, batch_size):
    lengths, limits = (
        np.array(lengths),
        build_loader_config(batch_size=batch_size, max_tokens=max_tokens),
    )
    plan = TokenBudget().plan(lengths, 0, 0, limits)
    assert sorted(plan.order) == list(range(len(lengths)))
    for batch in np.split(lengths[plan.order], plan.bounds[1:-1]):
        assert 0 < len(batch) * batch.max(0).sum() <= max_tokens
        assert len(batch) <= (batch_size or max_tokens)


def test_batches_by_length_are_full_hardly_padded_and_not_in_order_of_length():
    lengths = np.random.default_rng(0).integers(1, 41, size=(3001, 1))
    for sampler, limits in [
        (Bucketed(), build_loader_config(batch_size=20, drop_last=True)),
        (TokenBudget(), build_loader_config(batch_size=None, max_tokens=400)),
    ]:
        plan = sampler.plan(lengths, 0, 0, limits)
        batches = np.split(lengths[plan.order], plan.bounds[1:-1])
        assert sum(len(batch) * batch.max() for batch in batches) < 1.03 * lengths.sum()
        assert 150 <= len(batches) < 165
        assert abs(np.corrcoef([batch.max() for batch in batches], range(len(batches)))[0, 1]) < 0.3
        assert not limits.drop_last or set(map(len, batches)) == {20}


@pytest.mark.parametrize(("rows", "sizes"), [(11, [4, 4]), (8, [4, 4]), (3, [3])])
def test_drop_last_drops_a_short_tail_but_never_the_only_batch(rows, sizes):
    steps = joined(global_steps(rows, Random(), build_loader_config(drop_last=True), ranks=1))
    assert list(map(len, steps)) == sizes


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("epoch", [0, 2])
def test_distributed_gives_the_steps_of_torchs_sampler(ranks, epoch):
    shards = []
    for rank in range(ranks):
        sampler = DistributedSampler(range(23), ranks, rank, seed=5)
        sampler.set_epoch(epoch)
        shards.append(list(sampler))
    expected = np.array(shards).T.flatten()[:23]  # less the padding
    plan = Distributed().plan(np.ones((23, 1)), 5, epoch, build_loader_config(batch_size=6))
    assert plan.order.tolist() == expected.tolist()
    assert plan.bounds.tolist() == [0, 6, 12, 18, 23]


@pytest.mark.parametrize("sampler", [*SAMPLERS[:2], Bucketed(), TokenBudget()], ids=repr)
def test_epochs_differ_without_being_told_and_a_rerun_matches(sampler):
    first, again = (
        Loader(Ragged(30), sampler, build_loader_config(max_tokens=20), 0, DistributedContext())
        for _ in range(2)
    )
    epochs = [epoch_of(first), epoch_of(first)]
    assert epochs[0] != epochs[1]
    assert [epoch_of(again), epoch_of(again)] == epochs


def test_neighbouring_seeds_share_no_order_and_no_windows(text_file, cache):
    assert Random().order(30, 1, 0).tolist() != Random().order(30, 0, 1).tolist()
    rows = source(text_file).prepare(BYTES, cache).splits["train"]
    assert rows.keys(1, 0).tolist() != rows.keys(0, 1).tolist()


def test_a_peek_shortens_no_epoch():
    loader, untouched = (
        Loader(Ragged(10), Random(), build_loader_config(), 0, DistributedContext())
        for _ in range(2)
    )
    next(iter(loader))
    for _ in range(2):
        steps = epoch_of(loader)
        assert steps == epoch_of(untouched)
        assert len(steps) == len(loader) == 3
    assert loader.steps_in(2.5) == 8


@pytest.mark.parametrize("batches", range(4))
def test_seeking_gives_the_rest_and_loads_nothing_before_it(batches):
    whole = Loader(Ragged(10), Random(), build_loader_config(), 0, DistributedContext())
    epochs = [epoch_of(whole) for _ in range(3)]
    rows, gathered = Ragged(10), []
    rows.gather = lambda keys: gathered.append(keys) or Ragged(10).gather(keys)
    loader = Loader(rows, Random(), build_loader_config(), 0, DistributedContext())
    loader.seek(1, batches)
    assert len(loader) == 3 - batches
    assert [epoch_of(loader), epoch_of(loader)] == [epochs[1][batches:], epochs[2]]
    assert len(gathered) == 6 - batches


def test_loading_leaves_the_global_generator_alone():
    state = torch.get_rng_state()
    epoch_of(Loader(Ragged(10), Distributed(), build_loader_config(), 0, DistributedContext()))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(
    ("method", "workers", "persistent"),
    [
        ("fork", 1, True),
        ("fork", 3, True),
        ("fork", 3, False),
        ("spawn", 3, True),
        ("spawn", 1, False),
    ],
)
def test_workers_change_no_batch(method, workers, persistent, text_file, cache):
    rows = source(text_file).prepare(BYTES, cache).splits["train"]
    plain = Loader(rows, Random(), build_loader_config(batch_size=64), 0, DistributedContext())
    settings = build_loader_config(
        batch_size=64, num_workers=workers, persistent_workers=persistent
    )
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(method, force=True)
    try:
        loader = Loader(rows, Random(), settings, 0, DistributedContext())
        assert [epoch_of(loader) for _ in range(3)] == [epoch_of(plain) for _ in range(3)]
    finally:
        multiprocessing.set_start_method(before, force=True)


def test_evaluation_batches_are_four_times_larger_by_length_and_whole():
    splits = {"train": Ragged(9), "valid": Ragged(19)}
    loaders = build_loaders(
        splits, Random(), build_loader_config(drop_last=True), 0, DistributedContext()
    )
    order = sorted(range(19), key=lambda row: -(row * 5 % 8))
    assert [share[0].example_indices.tolist() for share in loaders.held_out["valid"]] == [
        order[:16],
        order[16:],
    ]
    assert list(loaders.held_out) == ["valid"]
