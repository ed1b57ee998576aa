import bz2
import gzip
import json
import lzma
import pickle
from collections import Counter

import duckdb
import numpy as np
import pytest
from factories import BYTES, source, text_of
from hypothesis import given
from hypothesis import strategies as st
from launching import sentences

from samestep.data import text
from samestep.data.cache import Cache
from samestep.data.store import TokenFile
from samestep.data.windows import RandomWindows, ShiftingTiles, TiledWindows
from samestep.errors import UserError
from samestep.settings import TokenizerSettings

TEXT = sentences(30) + "Café “NA” 007\n"
WHOLE = {"valid_fraction": 0, "test_fraction": 0}
DOCUMENTS = ["one document", "NA", 'two "quoted"\nlines', "007"]


def counting(folder, tokens):
    """A stream in which each token is its own position."""
    stream = TokenFile(folder / "ids", tokens + 1)
    stream.write([np.arange(tokens + 1)])
    return stream


def documents(data):
    ids = data.splits["train"].stream.ids[1:]
    parts = np.split(ids, np.flatnonzero(ids == data.tokenizer.end_id))
    return [data.tokenizer.decode(part.tolist()) for part in parts]


@given(seq_len=st.integers(1, 9), extra=st.integers(1, 60), epoch=st.integers(0, 3))
def test_a_random_window_is_a_slice_shifted_by_one(seq_len, extra, epoch, tmp_path_factory):
    tokens = seq_len + extra
    rows = RandomWindows(counting(tmp_path_factory.mktemp("ids"), tokens), seq_len, None)
    batch = rows.gather(rows.keys(0, epoch))
    assert batch["inputs"].shape == (tokens // seq_len, seq_len)
    assert (batch["inputs"] == batch["inputs"][:, :1] + np.arange(seq_len)).all()
    assert (batch["targets"] == batch["inputs"] + 1).all()
    assert batch["inputs"].min() >= 1  # never the primer


def test_every_offset_is_equally_likely(tmp_path):
    rows = RandomWindows(counting(tmp_path, 27), 8, None)
    counts = Counter(np.concatenate([rows.keys(0, epoch) for epoch in range(1900)]).tolist())
    assert sorted(counts) == list(range(1, 20))
    assert 240 < min(counts.values()) < max(counts.values()) < 360


@pytest.mark.parametrize("tiles", [TiledWindows, ShiftingTiles])
@given(seq_len=st.integers(1, 9), tokens=st.integers(1, 60), epoch=st.integers(0, 3))
def test_tiles_make_every_token_a_target_once(tiles, seq_len, tokens, epoch, tmp_path_factory):
    rows = tiles(counting(tmp_path_factory.mktemp("ids"), tokens), seq_len, None)
    batch = rows.gather(rows.keys(0, epoch))
    real = np.arange(batch["targets"].shape[1]) < batch["lengths"][:, None]
    assert batch["targets"][real].tolist() == list(range(1, tokens + 1))
    assert batch["inputs"][real].tolist() == list(range(tokens))
    assert 1 <= batch["lengths"].min() <= batch["lengths"].max() <= seq_len


def test_cover_cuts_each_epoch_elsewhere(text_file, cache):
    rows = source(text_file, windows="cover").prepare(BYTES, cache).splits["train"]
    assert len({rows.keys(0, epoch)[1, 0] for epoch in range(10)}) > 3


def test_held_out_text_comes_from_the_end(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(text, "PIECE", 32)
    whole = ("é" + TEXT * 2)[:1000]
    (tmp_path / "a.txt").write_text(whole, encoding="utf-8")
    data = source(tmp_path / "a.txt", valid_fraction=0.07).prepare(BYTES, cache)
    assert [text_of(data, split) for split in data.splits] == [
        whole[:880],
        whole[880:950],
        whole[950:],
    ]
    assert data.splits["valid"].text_bytes == len(whole[880:950].encode())


@pytest.mark.parametrize("kind", ["char", "word", "bpe"])
def test_editing_held_out_text_changes_no_training_batch(kind, text_file, cache):
    before = source(text_file).prepare(TokenizerSettings(kind=kind), cache)
    text_file.write_text(text_file.read_text()[:-300] + "жук " * 75, encoding="utf-8")
    after = source(text_file).prepare(TokenizerSettings(kind=kind), Cache(cache.root))
    assert "жук" in text_of(after, "valid")
    assert after.tokenizer.json == before.tokenizer.json
    batches = [d.splits["train"].gather(d.splits["train"].keys(0, 0)) for d in (before, after)]
    np.testing.assert_equal(*batches)


@pytest.mark.parametrize(
    ("name", "content", "encoding"),
    [
        ("bom.txt", TEXT.encode("utf-8-sig"), "utf-8"),
        ("crlf.TXT", TEXT.replace("\n", "\r\n").encode(), "UTF8"),
        ("a [1] (copy).txt", TEXT.encode(), "utf-8"),
        ("windows.txt", TEXT.encode("cp1252"), "cp1252"),
        ("wide.txt", TEXT.encode("utf-16"), "utf-16"),
        ("text.txt.GZ", gzip.compress(TEXT.encode()), "utf-8"),
        ("text.bz2", bz2.compress(TEXT.encode()), "utf-8"),
        ("text.xz", lzma.compress(TEXT.encode()), "utf-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_text_as_people_save_it_reads_like_a_clean_one(name, content, encoding, tmp_path, cache):
    (tmp_path / name).write_bytes(content)
    data = source(tmp_path / name, encoding=encoding, **WHOLE).prepare(BYTES, cache)
    assert text_of(data, "train") == TEXT


@pytest.mark.parametrize("column", [None, "TEXT", 1])
@pytest.mark.parametrize("name", ["rows [1].jsonl", "rows [1].parquet"])
def test_records_are_documents_with_an_end_token_between(name, column, tmp_path, cache):
    lines = [json.dumps({"id": i, "Text ": document}) for i, document in enumerate(DOCUMENTS)]
    (tmp_path / "rows [1].jsonl").write_text("\n\n".join(lines))
    table = duckdb.sql('select 0 as id, unnest($1) as "Text "', params=[DOCUMENTS])
    table.write_parquet(str(tmp_path / "rows [1].parquet"))
    assert (
        documents(source(tmp_path / name, text=column, **WHOLE).prepare(BYTES, cache)) == DOCUMENTS
    )


@pytest.mark.parametrize("pattern", ["", "**/*.txt"])
def test_a_folder_or_glob_gives_its_files_in_order(pattern, tmp_path, cache):
    folder = tmp_path / "books [old]"
    (folder / "z").mkdir(parents=True)
    names = ["a.txt", "b.txt", "z/a.txt", "z/b.txt", "README.md", ".hidden.txt", "cover.png"]
    for name, content in zip(names, DOCUMENTS + ["other"] * 3, strict=True):
        (folder / name).write_text(content)
    data = source(folder / pattern, **WHOLE).prepare(BYTES, cache)
    assert documents(data) == DOCUMENTS
    assert any("Not read" in note for note in data.notes) == (not pattern)


@pytest.mark.parametrize(
    ("names", "keys"),
    [
        (["train.txt", "val.txt", "test.txt"], {}),
        (["wiki.train.tokens", "wiki.valid.tokens", "wiki.test.tokens"], {}),
        (["wiki.train", "wiki.valid", "wiki.test"], {"pattern": "wiki.*"}),
        (["train/a.txt", "valid/b.txt", "test/c.txt"], {"pattern": "**/*.txt"}),
        (["train_data.txt", "valid_data.txt", "test_data.txt"], {}),
        (["corpus.txt", "valid.txt", "test.txt"], {}),
        (["Train/1.txt", "dev/1.txt", "test/1.txt"], {}),
        (["train-00000-of-00001.txt", "validation-00000.txt", "test_1.txt"], {}),
        (["a.txt", "b.txt", "c.txt"], {"valid": "b.txt", "test": "c.txt"}),
        (["a.txt", "b.txt", "c.txt"], {"train": "a.*", "valid": "b.txt", "test": "c.txt"}),
        (["train.txt", "b.txt", "test.txt"], {"valid": "b.txt"}),
    ],
)
def test_files_of_a_held_out_split_are_never_trained_on(names, keys, tmp_path, cache):
    texts = [sentences(5, seed) for seed in range(3)]
    for name, content in zip(names, texts, strict=True):
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / name).write_text(content)
    data = source(tmp_path / "data" / keys.pop("pattern", ""), **keys).prepare(BYTES, cache)
    assert [text_of(data, split) for split in ("train", "valid", "test")] == texts


def test_titles_are_not_splits_and_a_copy_is_read_once(tmp_path, cache):
    (tmp_path / "books").mkdir()
    names = ["acid-test.txt", "latest.txt", "novel.txt", "the-night-train.txt", "z-copy.txt"]
    for name, content in zip(names, DOCUMENTS + DOCUMENTS[:1], strict=True):
        (tmp_path / "books" / name).write_text(content)
    data = source(tmp_path / "books", **WHOLE).prepare(BYTES, cache)
    assert (list(data.splits), documents(data)) == (["train"], DOCUMENTS)
    assert "acid-test.txt" in data.notes[0]


def test_one_file_cannot_be_two_splits(text_file, cache):
    with pytest.raises(UserError, match=r"both data\.train and data\.valid"):
        source(train=str(text_file), valid=str(text_file)).prepare(BYTES, cache)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("empty.txt", b"", "no text"),
        ("blank.txt", b" \n\n" * 50, "no text"),
        ("short.txt", b"too short", "one window needs 9.*data.seq_len"),
        ("latin.txt", TEXT.encode("cp1252"), "not utf-8.*data.encoding"),
        ("wide.txt", "plain".encode("utf-16-le"), "NUL.*utf-16"),
        ("cut.txt.gz", gzip.compress(TEXT.encode())[:-30], "cannot be read"),
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', "line 2 is not a JSON object"),
        ("a.jsonl", b'{"body": "a"}', r"no column 'text'.*\['body'\]"),
        ("a.jsonl", b'{"text": "a"}\n{"text": null}', "line 2 has nothing"),
        ("a.jsonl", b'{"text": "\\ud800"}', "line 1.*surrogate"),
        ("a.parquet", b"not Parquet", "cannot be read as Parquet"),
        ("a.bin", b"\1\0" * 50, "name their vocabulary"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_by_name(name, content, message, tmp_path, cache):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}.*{message}|{message}.*{name}"):
        source(tmp_path / name).prepare(BYTES, cache)


def test_ids_above_65535_round_trip(tmp_path, cache):
    ids = np.arange(69_901, 70_001)
    np.save(tmp_path / "ids.npy", ids)
    data = source(tmp_path / "ids.npy", vocab_size=70_001).prepare(BYTES, cache)
    assert (
        np.concatenate([rows.stream.ids[1:] for rows in data.splits.values()]).tolist()
        == ids.tolist()
    )
    assert data.tokenizer is None
    with pytest.raises(UserError, match="id 70000, outside a vocabulary of 70000"):
        source(tmp_path / "ids.npy", vocab_size=70_000).prepare(BYTES, cache)


def test_a_nanogpt_folder_is_read_with_its_characters(tmp_path, cache):
    folder, characters = tmp_path / "char", sorted(set(TEXT))
    folder.mkdir()
    (folder / "input.txt").write_text(TEXT, encoding="utf-8")
    ids = np.array([characters.index(character) for character in TEXT], dtype=np.uint16)
    ids[:-40].tofile(folder / "train.bin")
    ids[-40:].tofile(folder / "val.bin")
    (folder / "meta.pkl").write_bytes(pickle.dumps({"itos": dict(enumerate(characters))}))
    data = source(folder, test_fraction=0).prepare(BYTES, cache)
    assert (text_of(data, "train"), text_of(data, "valid")) == (TEXT[:-40], TEXT[-40:])
    assert data.splits["valid"].text_bytes == len(TEXT[-40:].encode())

    (folder / "meta.pkl").write_bytes(pickle.dumps({"itos": print}))
    with pytest.raises(UserError, match=r"calls builtins\.print"):
        source(folder).prepare(BYTES, cache)


def test_the_sample_repeats_no_paragraph_in_a_held_out_split(cache):
    data = source().prepare(BYTES, cache)
    paragraphs = "".join(text_of(data, split) for split in data.splits).split("\n\n")
    assert len(set(paragraphs)) == len(paragraphs) > 1000
    assert "data.path" in data.notes[0]


def test_shakespeare_splits_as_nanogpt_splits_it(real_data, cache):
    path = real_data / "tinyshakespeare/input.txt"
    data = source(path, valid_fraction=0.1, test_fraction=0).prepare(BYTES, cache)
    assert {name: rows.tokens for name, rows in data.splits.items()} == {
        "train": 1_003_854,
        "valid": 111_540,
    }
