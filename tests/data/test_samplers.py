"""The samplers that look at texts and labels. test_loader.py has the others."""

import math
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from factories import build_loader_config
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from samestep.data import duplicates
from samestep.data.samplers import GroupByLabel, NoDuplicates
from samestep.errors import UserError


def batches(sampler, rows, size, seed=0, epoch=0, **limits):
    plan = sampler.plan(np.array(rows), seed, epoch, build_loader_config(batch_size=size, **limits))
    return [plan.order[start:stop].tolist() for start, stop in pairwise(plan.bounds)]


def assert_free_of_duplicates(found, texts, size):
    assert sorted(row for batch in found for row in batch) == list(range(len(texts)))
    for batch in found:
        seen = [text for row in batch for text in set(texts[row])]
        assert len(seen) == len(set(seen))
        assert 0 < len(batch) <= size


@settings(max_examples=150)
@given(st.integers(1, 90), st.integers(1, 3), st.integers(1, 120), st.integers(1, 12))
def test_each_row_comes_once_and_never_beside_one_that_shares_a_text(rows, columns, kinds, size):
    texts = np.random.default_rng(rows).integers(kinds, size=(rows, columns)).tolist()
    assert_free_of_duplicates(batches(NoDuplicates(), texts, size), texts, size)


def test_batches_stay_full_where_the_texts_allow_it():
    rows = np.arange(3000)
    texts = np.stack([np.where(rows % 100, rows // 3, 0), (rows + 7) // 2], axis=1).tolist()
    found = batches(NoDuplicates(), texts, 64)
    assert_free_of_duplicates(found, texts, 64)
    assert list(map(len, found)) == [64] * 46 + [56]
    assert set(map(len, batches(NoDuplicates(), texts, 64, drop_last=True))) == {64}


@pytest.mark.parametrize("kinds", [1, 5])
def test_the_work_on_few_texts_grows_no_faster_than_the_rows(kinds, monkeypatch):
    offers, original = Counter(), duplicates.islice

    def counted(sweep, tries):
        for offer in original(sweep, tries):
            offers[rows] += 1
            yield offer

    monkeypatch.setattr(duplicates, "islice", counted)
    for rows in (2000, 8000):
        texts = [[row % kinds, kinds + row] for row in range(rows)]
        found = batches(NoDuplicates(), texts, 16)
        assert_free_of_duplicates(found, texts, 16)
        assert len(found) < 1.1 * rows / kinds
    assert offers[8000] <= 5 * offers[2000]


@settings(max_examples=300)
@given(st.lists(st.integers(1, 30), min_size=2, max_size=8), st.integers(4, 13), st.booleans())
def test_a_batch_has_two_labels_and_two_rows_of_each(sizes, size, drop_last):
    assume(sorted(sizes)[-2] >= 2)
    classes = np.repeat(np.arange(len(sizes)) * 3, sizes)
    found = batches(GroupByLabel(), classes, size, drop_last=drop_last)
    rows = [row for batch in found for row in batch]
    assert len(rows) == len(set(rows)) > 0
    for batch in found:
        counts = Counter(classes[batch])
        assert len(batch) <= size
        assert len(counts) >= 2
        assert min(counts.values()) >= 2


def test_grouping_uses_every_row_of_even_labels_and_refuses_what_it_cannot_group():
    found = batches(GroupByLabel(), np.repeat([0, 1, 2], [60, 30, 10]), 16)
    assert len(found) == math.ceil(100 / 16)
    assert sorted(np.concatenate(found)) == list(range(100))
    with pytest.raises(UserError, match="two labels that have two rows"):
        batches(GroupByLabel(), [0, 0, 0, 1, 2], 4)
    with pytest.raises(UserError, match="4 or more"):
        batches(GroupByLabel(), [0, 0, 1, 1], 3)


@pytest.mark.parametrize(
    ("sampler", "rows"),
    [(NoDuplicates(), np.arange(80).reshape(40, 2) // 3), (GroupByLabel(), np.arange(40) % 4)],
)
def test_the_order_follows_the_seed_and_the_epoch_and_not_their_sum(sampler, rows):
    plans = [batches(sampler, rows, 8, *place) for place in [(0, 0), (0, 0), (0, 1), (1, 0)]]
    assert plans[0] == plans[1] != plans[2] != plans[3] != plans[0]
