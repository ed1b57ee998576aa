import json
from pathlib import Path

import pytest
from factories import BYTES, WORDS, tuple_source, tuples_of
from launching import pairs, write_rows
from pydantic import ValidationError

from samestep.errors import UserError

WHOLE = {"valid_fraction": 0, "test_fraction": 0}
JUDGED = [
    ("text", "text_pair", "kind", "score"),
    ("a", "b", "Entailment ", "4.5"),
    ("c", "d", "neutral", "4"),
    ("e", " ", "entailment", "5"),
    ("f", "g", "contradiction", "1"),
]


@pytest.mark.parametrize(
    ("where", "kept", "left_out"),
    [
        ("kind=ENTAILMENT", "a", 2),
        ("2=neutral|contradiction", "cf", 2),
        ("kind != neutral", "af", 1),
        ("score>=4", "ac", 1),
        ("score<=1", "f", 3),
    ],
)
def test_a_filter_keeps_some_rows_and_counts_the_others(where, kept, left_out, cache):
    data = tuple_source(write_rows("t.tsv", JUDGED), where=where, **WHOLE).prepare(BYTES, cache)
    assert "".join(first for first, _ in tuples_of(data, "train")) == kept
    rows = "1 row" if left_out == 1 else f"{left_out} rows"
    assert f"Left out for data.where: {rows} of t.tsv" in data.notes
    assert ("empty text: 1 row of" in str(data.notes)) == (len(kept) + left_out == 3)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"where": "kind=yes"}, r"its column has \['Entailment ', 'neutral'"),
        ({"where": "kind>=1"}, "line 2 has 'Entailment ' where data.where needs a number"),
        ({"where": "entailment"}, "is not a condition"),
        ({"where": "sort=x"}, "no column 'sort'; set data.where"),
        ({"text_pair": "text_pair", "label": "kind"}, "not a number.*use data.where"),
        ({"loss": "in_batch", "label": "kind"}, "takes data.text_pair and no data.label"),
        ({"text_pair": "Text"}, "must differ"),
    ],
)
def test_keys_that_do_not_fit_the_table_are_refused(keys, cause, cache):
    with pytest.raises((UserError, ValidationError), match=cause):
        tuple_source(write_rows("t.tsv", JUDGED), **keys).prepare(BYTES, cache)


def test_a_first_text_stays_in_one_split_in_either_column(cache):
    found = pairs(60)
    rows = [*found, *((de, f"{en}!") for de, en in found), *((en, de) for de, en in found[:30])]
    file = write_rows("t.tsv", [("text", "text_pair"), *rows])
    data = tuple_source(file, valid_fraction=0.2, test_fraction=0.2).prepare(WORDS, cache)
    texts = {split: {t for row in tuples_of(data, split) for t in row} for split in data.splits}
    assert sum(map(len, data.splits.values())) == 150
    assert min(map(len, data.splits.values())) >= 30
    assert sum(map(len, texts.values())) == len(set.union(*texts.values()))


@pytest.mark.parametrize("labels", [4, 100])
def test_a_held_out_text_has_another_of_its_label_to_find(labels, cache):
    lines = [json.dumps({"text": f"text {n}", "label": n % labels}) for n in range(200)]
    Path("t.jsonl").write_text("\n".join(lines))
    valid = tuple_source("t.jsonl", label="label").prepare(BYTES, cache).splits["valid"]
    classes = valid.labels.tolist()
    assert len(classes) == 10
    assert len(set(classes)) > 1
    assert min(map(classes.count, classes)) >= 2


def test_texts_with_the_same_tokens_have_one_number(cache):
    rows = [("text", "text_pair"), ("ab", "ba"), (" ba", "abc"), ("abcd", "ab")]
    data = tuple_source(write_rows("t.tsv", rows), max_length=4, **WHOLE).prepare(BYTES, cache)
    train = data.splits["train"]
    (ab, ba), (ba_again, abc), (cut, ab_again) = train.text_numbers(train.keys(0, 0))
    assert (ab, ba, abc) == (ab_again, ba_again, cut)
    assert len({ab, ba, abc}) == 3


def test_sts_b_is_read_whole_and_its_hidden_test_scores_are_not_missed(real_data, cache):
    columns = {"text": "sentence1", "text_pair": "sentence2", "label": "score", "loss": "cosine"}
    data = tuple_source(real_data / "glue/STS-B", **columns).prepare(BYTES, cache)
    assert {name: len(rows) for name, rows in data.splits.items()} == {"train": 5749, "valid": 1500}
    scores = data.splits["train"].targets(slice(None))["cosine"]
    assert (scores.min(), scores.max()) == (0, 1)
