"""From files of pairs to padded batches."""

import gzip
import json
import pickle
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
from factories import BYTES, WORDS, build_loader_config, pair_source, pairs_of
from launching import pairs, write_rows

from samestep.data.samplers import Random, TokenBudget
from samestep.data.samples.numbers import english, german
from samestep.errors import UserError
from samestep.settings import TokenizerSettings

DE_EN, BY_POSITION = {"source": "de", "target": "en"}, {"source": 0, "target": 1}


def write_aligned(prefix, rows, compress=False):
    Path(prefix).parent.mkdir(exist_ok=True)
    for suffix, lines in zip(("de", "en"), zip(*rows, strict=True), strict=False):
        text = "".join(f"{line}\n" for line in lines).encode()
        name = f"{prefix}.{suffix}{'.gz' * compress}"
        Path(name).write_bytes(gzip.compress(text) if compress else text)


def test_odd_line_breaks_and_blank_lines_shift_no_pair(cache):
    odd = [("a\u2028b", "1"), ("c", "2\x853"), ("d\re", "4\x0c5"), ("f\tg", "6")]
    write_aligned("d/train", [odd[0], ("", "lost"), *odd[1:3], ("lost", " "), odd[3]], True)
    held_out = [("", "7 "), ("h", ""), *odd[::-1]]
    write_aligned("d/val", held_out)
    Path("d/val.de").write_bytes(b"\xef\xbb\xbf" + Path("d/val.de").read_bytes()[:-1])
    Path("d/val.en").write_bytes(Path("d/val.en").read_bytes().replace(b"\n", b"\r\n"))
    data = pair_source("d", train="train", valid="val", **DE_EN).prepare(BYTES, cache)
    assert pairs_of(data, "train") == odd
    assert pairs_of(data, "valid") == [(de, en.strip()) for de, en in held_out]
    assert list(map(data.splits["valid"].reference, range(6))) == [en for _, en in held_out]
    assert "2 pairs with an empty side" in "".join(data.notes)


def test_a_file_whose_only_line_end_is_cr_has_its_lines(cache):
    Path("t.de").write_bytes(b"eins\rzwei\r")
    Path("t.en").write_bytes(b"one\ntwo")
    data = pair_source("t", source="de", target="en").prepare(BYTES, cache)
    assert pairs_of(data, "train") == [("eins", "one"), ("zwei", "two")]


def test_unequal_line_counts_are_refused_with_both_files_and_counts(cache):
    write_aligned("train", pairs(1200))
    with open("train.en", "a") as file:
        file.write("\n")
    with pytest.raises(UserError, match=r"train.de has 1,200 lines but \S*train.en has 1,201"):
        pair_source("train", **DE_EN).prepare(BYTES, cache)


def test_a_folder_gives_its_splits_by_name_and_each_file_once(cache):
    rows = pairs(30)
    for compress in (False, True):
        write_aligned("d/train", rows[:20], compress)
    write_aligned("d/dev", rows[20:25])
    write_aligned("d/test", [row[:1] for row in rows[25:]])
    data = pair_source("d", **DE_EN).prepare(BYTES, cache)
    assert [pairs_of(data, split) for split in ("train", "valid")] == [rows[:20], rows[20:25]]
    assert pairs_of(data, "test") == [row[:1] for row in rows[25:]]
    assert "Not read" not in "".join(data.notes)


@pytest.mark.parametrize("other", ["newstest2014", "test_2016_flickr"])
def test_a_folders_test_sets_are_never_trained_on(other, cache):
    write_aligned("d/europarl", pairs(5))
    write_aligned(f"d/{other}", pairs(3, seed=1))
    with pytest.raises(UserError, match=f"{other}.de is named like held-out data"):
        pair_source("d", **DE_EN).prepare(BYTES, cache)
    write_aligned("d/train", pairs(4, seed=2))
    data = pair_source("d", **DE_EN).prepare(BYTES, cache)
    assert pairs_of(data, "train") == pairs(4, seed=2)
    assert "Not read: d/europarl.de and 3 more" in data.notes[0]


@pytest.mark.parametrize("start", ["", "train."])
def test_the_sides_may_be_any_ends_of_names(start, cache):
    Path("d").mkdir()
    write_rows(f"d/{start}DE.txt", [["eins"]])
    write_rows(f"d/{start}en.txt", [["one"]])
    data = pair_source("d", source="de.txt", target="en.txt").prepare(BYTES, cache)
    assert pairs_of(data, "train") == [("eins", "one")]


def test_equal_sources_with_other_targets_are_read_and_an_overlap_is_counted(cache):
    write_aligned("d/train1", [("eins", "one")])
    write_aligned("d/train2", [("eins", "a")])
    write_aligned("d/test", [("zwei", "two"), ("eins", "one")])
    data = pair_source("d", **DE_EN).prepare(BYTES, cache)
    assert pairs_of(data, "train") == [("eins", "one"), ("eins", "a")]
    assert "1 of those has a source that is also trained on." in data.notes


def test_a_column_of_empty_targets_is_not_scored(pair_file, cache):
    write_rows("t.tsv", [("source", "target"), ("eins", ""), ("zwei", " ")])
    data = pair_source(pair_file, test="t.tsv").prepare(BYTES, cache)
    assert pairs_of(data, "test") == [("eins",), ("zwei",)]
    with pytest.raises(UserError, match="Every target"):
        pair_source(pair_file, valid="t.tsv").prepare(BYTES, cache)


@pytest.mark.parametrize(
    ("name", "header", "keys"),
    [("t.csv", [("de",)], DE_EN), ("t.txt", [], DE_EN), ("t.txt", [], BY_POSITION)],
)
def test_a_test_table_may_have_sources_only(name, header, keys, cache):
    write_rows("train.tsv", [("de", "en"), *pairs(30)])
    write_rows(name, [*header, ("eins",), ("zwei",)])
    data = pair_source("train.tsv", test=name, **keys).prepare(BYTES, cache)
    assert pairs_of(data, "test") == [("eins",), ("zwei",)]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"source": None}, "data.source=de data.target=en"),
        ({"train": "trian"}, "no trian.de beside it"),
        ({"train": "train", "target": "fr"}, "no train.fr beside it"),
        ({"train": "train", "valid": "alone"}, "Only data.test may have sources alone"),
        ({"train": "train", "test": "train"}, "in both data.train and data.test"),
        ({"train": "train", "max_length": 3}, "Every pair .* is longer"),
        ({"train": "train", "valid_fraction": 0.99}, "is left to train on"),
        ({"train": "train", "vocab_size": 9}, "line 1 has .* where token ids should be"),
    ],
)
def test_bad_files_and_keys_are_named(keys, message, cache):
    write_aligned("d/train", pairs(20))
    write_aligned("d/alone", [("eins",)])
    with pytest.raises(UserError, match=message):
        pair_source("d", **DE_EN | keys).prepare(BYTES, cache)


def test_overlong_pairs_are_dropped_from_training_and_only_cut_elsewhere(cache):
    rows = [("abcd", "efgh"), ("abcde", "f"), ("g", "hijklm")]
    write_aligned("d/train", rows)
    write_aligned("d/test", rows[::-1])
    data = pair_source("d", max_length=5, **DE_EN).prepare(BYTES, cache)
    assert pairs_of(data, "train") == rows[:1]
    assert pairs_of(data, "test") == [("g", "hijk"), ("abcd", "f"), rows[0]]
    assert data.splits["test"].reference(0) == "hijklm"
    assert "2 longer than 5 tokens" in "".join(data.notes)
    assert "2 rows of test are longer" in "".join(data.notes)


def test_held_out_pairs_share_no_source_with_training_and_do_not_shape_it(cache, tmp_path):
    rows = [(de + " " * copy, f"{en} {copy}") for copy in range(2) for de, en in pairs(100)]
    rows += [("danke", "thanks")] * 200
    data = pair_source(write_rows("a.tsv", rows), **BY_POSITION).prepare(WORDS, cache)
    splits = {name: pairs_of(data, name) for name in data.splits}
    assert list(map(len, splits.values())) == [360, 20, 20]
    assert sorted(chain(*splits.values())) == sorted((de.strip(), en) for de, en in rows)
    sources = [{de for de, _ in split} for split in splits.values()]
    assert sum(map(len, sources)) == len(set.union(*sources))

    edited = [(de, en if de.strip() in sources[0] else "zebra zebra") for de, en in rows]
    again = pair_source(write_rows("b.tsv", edited), **BY_POSITION).prepare(WORDS, cache)
    assert again.tokenizer.files == data.tokenizer.files
    assert pairs_of(again, "train") == splits["train"]
    assert again.fingerprint != data.fingerprint


@pytest.mark.parametrize("vocabulary", ["joint", "separate"])
def test_vocabularies_have_sizes_and_look_ups(vocabulary, pair_file, cache):
    tokenizers = pair_source(pair_file, vocabulary=vocabulary).prepare(WORDS, cache).tokenizer
    source, target = tokenizers.source, tokenizers.target
    assert source.id_to_token(source.token_to_id(" drei")) == " drei"
    assert (target.token_to_id(" drei") is not None) == tokenizers.joint == (vocabulary == "joint")
    assert target.vocab_size == 257 + (16 if tokenizers.joint else 8)


def test_a_batch_is_padded_to_its_longest_row_with_masks_and_positions(cache):
    path = write_rows("t.tsv", [("ab", "c"), ("long source", "long target"), ("d", "efg")])
    rows = pair_source(path, **BY_POSITION).prepare(BYTES, cache).splits["train"]
    batch = pickle.loads(pickle.dumps(rows)).gather(np.array([2, 0]))
    (a, b, c, d, e, f, g), end = b"abcdefg", 256
    assert {name: array.tolist() for name, array in batch.items()} == {
        "source": [[d, end, end], [a, b, end]],
        "source_mask": [[True, True, False], [True, True, True]],
        "source_positions": [[0, 1, 1], [0, 1, 2]],
        "inputs": [[end, e, f, g], [end, c, end, end]],
        "targets": [[e, f, g, end], [c, end, end, end]],
        "target_mask": [[True] * 4, [True, True, False, False]],
        "target_positions": [[0, 1, 2, 3], [0, 1, 1, 1]],
    }


def test_rows_pickle_without_their_tokens(pair_file, cache):
    rows = pair_source(pair_file).prepare(BYTES, cache).splits["train"]
    rows.gather(rows.keys(0, 0))
    assert len(pickle.dumps(rows)) < 1000


@pytest.mark.parametrize("form", ["lists", "brackets", "spaces"])
def test_ready_ids_are_kept_as_they_are(form, cache):
    rows = [([70_000, 0, 5], [1, 2]), ([3], [0])]
    if form == "lists":
        path = Path("t.jsonl")
        path.write_text("\n".join(json.dumps({"a": a, "b": b}) for a, b in rows))
    else:
        spell = str if form == "brackets" else lambda ids: " ".join(map(str, ids))
        path = write_rows("t.tsv", [map(spell, row) for row in rows])
    train = (
        pair_source(path, vocab_size=70_001, **BY_POSITION).prepare(BYTES, cache).splits["train"]
    )
    assert [
        (train.sources[n][:-1].tolist(), train.targets[n][:-1].tolist()) for n in (0, 1)
    ] == rows
    with pytest.raises(UserError, match="line 1 holds the id 70000"):
        pair_source(path, vocab_size=70_000, **BY_POSITION).prepare(BYTES, cache)


def test_ready_ids_take_a_list_of_words_for_each_side(cache):
    write_rows("de.txt", [["<pad>"], ["ja"], ["nein"]])
    write_rows("en.txt", [["no"], ["</s>"], ["yes"]])
    path = write_rows("t.tsv", [("1 2", "2 0 1")])
    words, keys = (
        TokenizerSettings(kind="pretrained", name="en.txt"),
        {"source_tokenizer": "de.txt"},
    )
    with pytest.raises(UserError, match="may be token ids or text"):
        pair_source(path, **keys, **BY_POSITION).prepare(words, cache)
    data = pair_source(path, ids=True, **keys, **BY_POSITION).prepare(words, cache)
    assert pairs_of(data, "train") == [("ja nein", "yes no")]
    ids = pair_source(path, ids=True, **BY_POSITION)
    assert ids.prepare_input(path, data.tokenizer, cache).reference(0) == "yes no"
    with pytest.raises(UserError, match="end token, 1, inside its target"):
        ids.prepare_input(write_rows("padded.tsv", [("1", "2 1 0")]), data.tokenizer, cache)
    with pytest.raises(UserError, match="name their vocabulary"):
        pair_source(path, ids=True, **BY_POSITION).prepare(BYTES, cache)


@pytest.mark.parametrize(
    ("target", "tokenizer", "monitor"),
    [
        ("Кошка сидит на ковре.", "13a", "bleu"),
        ("猫坐在垫子上。", "zh", "bleu"),
        ("猫が座布団に座っている。", "char", "bleu"),
        ("แมวนั่งบนเสื่อ", "char", "bleu"),
        ("2027-01-02", "13a", "chrf"),
    ],
)
def test_the_target_decides_how_it_is_scored(target, tokenizer, monitor, cache):
    path = write_rows("t.tsv", [("A cat.", target)])
    found = pair_source(path, **BY_POSITION).prepare(BYTES, cache).task_args
    assert (found["script_tokenizer"], found["monitor"]) == (tokenizer, monitor)


def test_the_sample_spells_numbers():
    assert german(321_017) == "dreihundert einundzwanzig tausend siebzehn"
    assert english(321_017) == "three hundred twenty-one thousand seventeen"


def test_multi30k_is_read_whole_and_a_token_budget_leaves_little_padding(real_data, cache):
    names = {"train": "train", "valid": "val", "test": "test_2016_flickr"}
    source = pair_source(real_data / "multi30k", **names, **DE_EN)
    data = source.prepare(TokenizerSettings(kind="bpe"), cache)
    assert list(map(len, data.splits.values())) == [29_000, 1014, 1000]
    lengths = data.splits["train"].lengths(np.arange(29_000))

    def padding(sampler, limits):
        plan = sampler.plan(lengths, 0, 0, limits)
        batches = np.split(lengths[plan.order], plan.bounds[1:-1])
        return 1 - lengths.sum() / sum(len(batch) * batch.max(0).sum() for batch in batches)

    budget = build_loader_config(batch_size=None, max_tokens=data.recipe["loader.max_tokens"])
    assert (
        padding(TokenBudget(), budget)
        < 0.1
        < 0.4
        < padding(Random(), build_loader_config(batch_size=64))
    )
