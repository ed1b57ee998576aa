"""Every reader, on files as people save them: the rows of a clean one, or a named cause."""

import csv
import gzip
import io
import json
import re
import unicodedata
from pathlib import Path

import pytest
from factories import (
    BYTES,
    glue_source,
    pair_source,
    source,
    stream_source,
    table_source,
    tuple_source,
)

from samestep.data import decoding, delimited, labelled_corpus, text
from samestep.data.cache import Cache
from samestep.data.tokenizer import one_tokenizer
from samestep.errors import UserError

TEXTS = ["NA", "null", "007", 'He said "no"', "a, b; c", "two\nlines", "café – €5", "=1+1", "1.50"]
ROWS = [[each, ["thé", "jus"][number % 2]] for number, each in enumerate(TEXTS)]
HEADER = ["text", "label"]
WHOLE = {"valid_fraction": 0, "test_fraction": 0}


def written(rows, separator=",", end="\n", **how):
    csv.writer(file := io.StringIO(), delimiter=separator, lineterminator=end, **how).writerows(
        rows
    )
    return file.getvalue()


def decoded(data, ragged):
    return [
        one_tokenizer(data.tokenizer).decode(ragged[row].tolist()) for row in range(len(ragged))
    ]


def by_classify(path, cache, columns=HEADER, **keys):
    keys |= {"text": columns[0], "label": columns[1]}
    data = table_source(path, **WHOLE | keys).prepare(BYTES, Cache(cache.root))
    rows, classes = data.splits["train"], data.task_args["classes"]
    return [[t, classes[int(n)]] for t, n in zip(decoded(data, rows.ids), rows.labels, strict=True)]


def by_pairs(path, cache, columns=HEADER, **keys):
    keys |= {"text": columns[0], "text_pair": columns[1]}
    data = tuple_source(path, **WHOLE | keys).prepare(BYTES, Cache(cache.root))
    texts = decoded(data, data.splits["train"].ids)
    return [texts[at : at + 2] for at in range(0, len(texts), 2)]


def by_seq2seq(path, cache, columns=HEADER, **keys):
    keys |= {"source": columns[0], "target": columns[1]}
    data = pair_source(path, **WHOLE | keys).prepare(BYTES, Cache(cache.root))
    rows = data.splits["train"]
    return list(
        map(list, zip(decoded(data, rows.sources), decoded(data, rows.targets), strict=True))
    )


READERS = pytest.mark.parametrize("read", [by_classify, by_pairs, by_seq2seq])
CLEAN = written([HEADER, *ROWS])
LINES = "".join(
    json.dumps(dict(zip(HEADER, r, strict=True)), ensure_ascii=False) + "\n" for r in ROWS
)
TABLES = {
    "clean.csv": CLEAN,
    "bom.csv": f"\ufeff{CLEAN}",
    "crlf.csv": written([HEADER, *ROWS], end="\r\n"),
    "mixed.csv": written([HEADER, *ROWS[:4]], end="\r\n") + written(ROWS[4:]),
    "no end.csv": CLEAN.rstrip(),
    "blank.csv": f"\n{written([HEADER, *ROWS[:4]])}\n,\n  \n{written(ROWS[4:])},\n\n",
    "semicolons.csv": written([HEADER, *ROWS], ";"),
    "hint.csv": "sep=;\n" + written([HEADER, *ROWS], ";"),
    "tabs.csv": written([HEADER, *ROWS], "\t"),
    "commas.tsv": CLEAN,
    "commas.txt": CLEAN,
    "semicolons.dat": written([HEADER, *ROWS], ";"),
    "tabs.txt": written([HEADER, *ROWS], "\t"),
    "all quoted.csv": written([HEADER, *ROWS], quoting=csv.QUOTE_ALL),
    "names.csv": written([[" TEXT", "Label "], *ROWS]),
    "columns.csv": written([["", "label", "x", "text", ""], *([0, b, "", a, ""] for a, b in ROWS)]),
    "spaces.csv": written([HEADER, *([a, f" {b} "] for a, b in ROWS)]),
    "title.csv": f"Tickets, by week\n\n{CLEAN}",
    "Données [1] (猫).CSV": CLEAN,
    "packed.CSV.GZ": CLEAN,
    "clean.jsonl": LINES,
    "windows.JSONL": "\ufeff" + LINES.replace("\n", "\r\n\r\n").rstrip(),
    "names.jsonl": LINES.replace('"text"', '"n": 1, " Text"'),
}


def save(name, content, encoding="utf-8"):
    raw = content.encode(encoding) if isinstance(content, str) else content
    Path(name).parent.mkdir(exist_ok=True, parents=True)
    Path(name).write_bytes(gzip.compress(raw) if name.lower().endswith(".gz") else raw)
    return name


@READERS
@pytest.mark.parametrize("name", TABLES)
def test_a_table_reads_like_a_clean_one(name, read, cache):
    assert read(save(name, TABLES[name]), cache) == ROWS


@READERS
def test_stray_quotes_beside_tabs_are_text_and_a_table_without_header_keeps_its_first_row(
    read, cache
):
    rows = [['"Well', "a"], ["5' 11\"", "b"], ['so," he', "a"], ['"', "b"]]
    assert read(save("t.tsv", "".join(f"{a}\t{b}\n" for a, b in rows)), cache, (0, 1)) == rows
    assert read(save("t.csv", written(ROWS)), cache, (0, 1)) == ROWS


def test_a_label_in_another_unicode_form_is_the_same_class(cache):
    other = [[a, unicodedata.normalize("NFD", b)] for a, b in ROWS[4:]]
    assert by_classify(save("t.csv", written([HEADER, *ROWS[:4], *other])), cache) == ROWS


PROSE = "Un café – €5.\n\nThe end, at last.\n" * 3


def by_aligned(codec, cache, **keys):
    for side in ("de", "en"):
        save(f"a.{side}", PROSE, codec)
    return by_seq2seq("a", cache, ("de", "en"), **keys)


def by_windows(codec, cache, **keys):
    data = source(save("t.txt", PROSE, codec), **WHOLE | keys).prepare(BYTES, Cache(cache.root))
    return data.splits["train"].stream.ids.tolist()


def by_stream(codec, cache, **keys):
    data = stream_source(save("t.jsonl.gz", LINES, codec), **keys).prepare(BYTES, Cache(cache.root))
    return list(data.splits["train"].pieces(0))


def by_glue(codec, cache, **keys):
    for split, mark in (("train", "!"), ("dev", "?")):
        rows = "".join(f"café – €{n}{mark}\t{n % 2}\n" for n in range(4))
        save(f"glue/SST-2/{split}.tsv", f"sentence\tlabel\n{rows}", codec)
    data = glue_source("glue", task="sst2", **keys).prepare(BYTES, Cache(cache.root))
    return decoded(data, data.splits["train"].ids)


def of_file(read, name):
    return lambda code, cache, **keys: read(save(name, TABLES[name], code), cache, **keys)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
@pytest.mark.parametrize(
    "read",
    [
        *(by_aligned, by_windows, by_stream, by_glue),
        of_file(by_classify, "semicolons.csv"),
        of_file(by_pairs, "tabs.txt"),
        of_file(by_seq2seq, "clean.jsonl"),
    ],
)
def test_another_encoding_is_refused_until_it_is_named(read, encoding, cache):
    clean = read("utf-8", cache)
    assert read("utf-8-sig", cache) == clean
    with pytest.raises(UserError, match=r"data\.encoding"):
        read(encoding, cache)
    assert read(encoding, cache, encoding=encoding) == clean


@pytest.mark.parametrize("change", ["\r\n", "\r", None])
def test_line_ends_change_no_running_text_and_no_aligned_pair(change, cache, monkeypatch):
    clean = by_windows("utf-8", cache), by_aligned("utf-8", cache)
    changed = PROSE.replace("\n", change) if change else PROSE.replace("\n", "\r\n", 2)
    monkeypatch.setitem(globals(), "PROSE", changed)
    assert (by_windows("utf-8", cache), by_aligned("utf-8", cache)) == clean


@READERS
@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "body,label\na,b\n", "no column 'text'; set .* to one of \\['body', 'label'\\]"),
        ("t.csv", "text,label\na,b\nc,d,e\nf,g\n", "line 3 has 3 columns"),
        ("t.csv", 'text,label\na,b\n"c,d\nf,g\n', "line 3 has a quote"),
        ("t.csv", "", "no text|no row|no pair"),
        ("t.csv", "text,label\n", "no text|no row|no pair"),
        ("t.csv", bytes(range(256)) * 9, "not utf-8 text|NUL"),
        ("t.xlsx", b"PK\x03\x04\x14\x00\x06\x00\x08\x00\x00\x00!\x00\xb5U", "save it as CSV"),
        ("t.csv.zst", b"\x28\xb5\x2f\xfd\x00", "whole copy"),
        ("t.parquet", b"PAR1\x15\x00", "as Parquet"),
        ("t.jsonl", LINES[:-9], "line 9 is not a JSON object"),
        ("t.json", '[\n{"text": "a", "label": "b"}\n]', "line 1 is not a JSON object"),
        ("t.jsonl", "[" * 100_000, "line 1 is not a JSON object"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_broken_table_is_refused_by_name(name, content, message, read, cache):
    with pytest.raises(UserError, match=message) as refused:
        read(save(name, content), cache)
    assert name in str(refused.value)


@pytest.mark.parametrize("packing", ["gzip", "bz2", "lzma", "compression.zstd"])
@pytest.mark.parametrize("kind", [source, stream_source, table_source, pair_source])
def test_an_archive_that_was_cut_short_is_refused(kind, packing, cache):
    whole = pytest.importorskip(packing).compress(
        written([[*HEADER, "source", "target"]] * 99).encode()
    )
    suffix = {"gzip": "gz", "lzma": "xz"}.get(packing, packing[-4:].removesuffix("d"))
    Path(name := f"t.csv.{suffix}").write_bytes(whole[:-5])
    with pytest.raises(UserError, match=f"{name} cannot be read .* whole copy"):
        kind(name).prepare(BYTES, Cache(cache.root))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["a", "", "b"], "line 3 has no label"),
        (["a", "a", "a"], "only the label 'a'"),
        (["Spam", "ham", "spam"], "line 4 has the label 'spam', and .*line 2 has 'Spam'"),
        (["1,5", "2,25", "3,0"], "line 2 .* decimal point"),
    ],
)
def test_labels_that_cannot_be_learnt_are_refused(labels, message, cache):
    with pytest.raises(UserError, match=message):
        by_classify(save("t.csv", written([HEADER, *enumerate(labels)], ";")), cache)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.tsv", "text\tlabel\n" + "x" * 2000),
        ("t.jsonl", "\n" + "x" * 2000),
        ("t.csv", 'text,label\n"' + "a,b\n" * 999),
    ],
)
def test_a_record_past_the_limit_is_refused_and_running_text_has_none(
    name, content, cache, monkeypatch
):
    for module in (decoding, delimited):
        monkeypatch.setattr(module, "LONGEST_RECORD", 999)
    with pytest.raises(
        UserError, match=r"line 2 has (over 999 characters|a quote .* limit \(999\))"
    ):
        by_classify(save(name, content), cache)
    csv.field_size_limit(131072)
    one_line = save("line.txt", "x" * 9 * text.PIECE)
    assert max(map(len, text.read_pieces([Path(one_line)], None, "utf-8"))) <= 2 * text.PIECE


def test_too_many_classes_are_refused_before_the_rest_is_read(cache, monkeypatch):
    monkeypatch.setattr(labelled_corpus, "MOST_CLASSES", 5)
    rows = written([HEADER, *([n, f"c{n}"] for n in range(6000))])
    with pytest.raises(UserError, match=re.escape("line 7 has the label 'c5', and there are over")):
        by_classify(save("t.csv", f'{rows}"broken'), cache)
    scores = written([HEADER, *([n, n / 7] for n in range(300))])
    assert (
        table_source(save("s.csv", scores)).prepare(BYTES, Cache(cache.root)).task_args["classes"]
        is None
    )
