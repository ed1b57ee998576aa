import json
import pickle
from functools import cache

import pytest
import tokenizers
from factories import source
from hypothesis import example, given
from hypothesis import strategies as st
from launching import sentences

from samestep.data import text
from samestep.data.tokenizer import END_OF_TEXT, Tokenizer
from samestep.data.vocabularies import fit
from samestep.errors import UserError
from samestep.settings import TokenizerSettings

KINDS = ["byte", "char", "word", "bpe"]


@cache
def fitted(kind):
    return fit(kind, [sentences(100), "naïve café, café 猫"], 400)


@pytest.mark.parametrize("kind", KINDS)
@given(st.text())
@example("猫 犬 🙂 \u2028\x85  é\u0301 हिन्दी\n\n")
@example("<0x80>")
@example(END_OF_TEXT)
def test_any_text_comes_back_unchanged_and_is_never_a_control_token(kind, sample):
    tokenizer = fitted(kind)
    (ids,) = tokenizer.encode([sample])
    assert tokenizer.decode(ids.tolist()) == sample
    assert tokenizer.end_id not in ids


@pytest.mark.parametrize("kind", KINDS)
@given(st.text(st.characters(codec="utf-8", max_codepoint=300) | st.just("猫")))
def test_the_saved_file_gives_the_same_ids_in_the_library(kind, sample):
    library = tokenizers.Tokenizer.from_str(fitted(kind).json)
    assert fitted(kind).encode([sample])[0].tolist() == library.encode(sample).ids


@pytest.mark.parametrize(
    ("kind", "counts"), [("byte", [13, 3, 3]), ("char", [12, 1, 3]), ("word", [3, 1, 3])]
)
def test_each_kind_has_its_own_unit_and_spells_what_it_never_saw(kind, counts):
    assert list(map(len, fitted(kind).encode(["The cat café", "猫", "犬"]))) == counts


@pytest.mark.parametrize("kind", ["word", "bpe"])
def test_the_vocabulary_is_bounded_and_repeatable(kind):
    first, again = (fit(kind, [sentences(100)], 265) for _ in range(2))
    assert first.vocab_size == 265
    assert first.json == again.json


@pytest.mark.parametrize("kind", ["word", "bpe"])
def test_tokenising_in_pieces_equals_tokenising_whole(kind, text_file, cache, monkeypatch):
    monkeypatch.setattr(text, "PIECE", 100)
    whole = source(text_file, valid_fraction=0, test_fraction=0)
    data = whole.prepare(TokenizerSettings(kind=kind), cache)
    expected = tokenizers.Tokenizer.from_str(data.tokenizer.json).encode(text_file.read_text()).ids
    assert data.splits["train"].stream.ids[1:].tolist() == expected


def test_a_loaded_tokenizer_neither_cuts_nor_pads(tmp_path):
    library = tokenizers.Tokenizer.from_str(fitted("byte").json)
    library.enable_truncation(2)
    library.enable_padding(length=50)
    library.save(str(tmp_path / "other.json"))
    assert len(Tokenizer.load(tmp_path / "other.json").encode(["hello"])[0]) == 5


def test_a_missing_tokenizer_file_is_named():
    with pytest.raises(UserError, match=r"nowhere\.json.*tokenizer\.name"):
        Tokenizer.load("nowhere.json")


@pytest.mark.parametrize("lossy", [False, True])
def test_a_tokenizer_that_loses_text_is_pointed_out(lossy, text_file, cache):
    library = tokenizers.Tokenizer.from_str(fitted("bpe").json)
    if lossy:
        library.normalizer = tokenizers.normalizers.Lowercase()
    data = source(text_file).prepare(Tokenizer(library), cache)
    assert any("flatters" in note for note in data.notes) == lossy
    assert (data.splits["test"].text_bytes is None) == lossy


def test_a_loaded_bpe_neither_drops_merges_at_random_nor_letters_that_it_lacks(tmp_path):
    model = tokenizers.models.BPE({"a": 0, "b": 1, "ab": 2}, [("a", "b")], dropout=0.5)
    tokenizers.Tokenizer(model).save(str(tmp_path / "tokenizer.json"))
    loaded = Tokenizer.load(tmp_path)
    for each in (loaded, pickle.loads(pickle.dumps(loaded))):
        assert each.encode("ab" * 50).tolist() == [2] * 50
        with pytest.raises(UserError, match="token for unknown words"):
            each.encode("abc")


@pytest.mark.parametrize(
    "change",
    [
        {"normalizer": {"type": "Precompiled", "precompiled_charsmap": None}},  # makes Rust panic
        {"model": {"type": "BPE", "vocab": {}, "merges": []}, "added_tokens": []},
    ],
)
def test_a_broken_tokenizer_file_is_named(change, tmp_path):
    whole = json.loads(fit("byte", [], None).json)
    (tmp_path / "tokenizer.json").write_text(json.dumps(whole | change))
    with pytest.raises(UserError, match="No tokenizer could be loaded"):
        Tokenizer.load(tmp_path)
