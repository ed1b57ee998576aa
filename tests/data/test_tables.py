"""Tables as people save them."""

import csv
import gzip
import json
from decimal import Decimal
from pathlib import Path

import duckdb
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from samestep.data.tables import read_table
from samestep.errors import UserError

ROWS = [["Grüß Gott, Tom", 'Say "hi"; Tom'], ["007", "NA"], ["Ja", "Yes, yes"]]
NAMES, POSITIONS = {"data.source": "de", "data.target": "en"}, {"data.source": 0, "data.target": 1}


def read(path, columns=NAMES, header=False):
    records = read_table(path, columns, "utf-8-sig", header or columns == NAMES)
    return [values for _, values in records]


def saved(path, rows, above="", below="", **dialect):
    with open(path, "w", encoding="utf-8", newline="") as file:
        file.write(above)
        csv.writer(file, **dialect).writerows(rows)
        file.write(below)
    return path


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("name", ["t.csv", "T.TSV"])
@pytest.mark.parametrize("separator", ",;\t|")
def test_any_separator_title_case_and_empty_row_gives_the_same(separator, name, quoting, tmp_path):
    dialect = {"delimiter": separator, "quoting": quoting}
    rows = [["id", " DE", "En "], *([str(n), *row] for n, row in enumerate(ROWS))]
    rows.insert(2, ["", "", ""])
    path = saved(tmp_path / name, rows, "\ufeffOur phrases\r\n\r\n", "\r\n", **dialect)
    assert read(path) == ROWS
    assert read(path, {"data.source": 1, "data.target": 2}, header=True) == ROWS
    assert read(saved(path, ROWS, **dialect), POSITIONS) == ROWS


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(*[st.text('ab ,;"\n\r\u2028é').map("x".__add__)] * 2), max_size=6))
def test_what_a_csv_writer_wrote_comes_back(tmp_path, rows):
    for name, separator in (("t.csv", ","), ("t.tsv", "\t")):
        path = saved(tmp_path / name, [("de", "en"), *rows], delimiter=separator)
        assert read(path) == list(map(list, rows))


@pytest.mark.parametrize(
    "rows",
    [
        [['"Halt', "Stop"], ["a", "b"], ['Ende"', "End"]],
        [['"Ja."', '"Yes."'], ["Nein.", "No."]],
        [['"Ja", sagte er.', 'He said "yes".'], ["a\rb\u2028c", "d\x85e"]],
    ],
)
def test_quotes_in_a_plain_tab_separated_file_are_text(rows, tmp_path):
    path = tmp_path / "deu.txt"
    path.write_bytes("".join(f"{a}\t{b}\tCC-BY\n" for a, b in rows).encode())
    assert read(path, POSITIONS) == rows


def test_the_rows_of_glue_do_not_merge(real_data):
    counts = {"MRPC/dev": 408, "STS-B/train": 5749, "RTE/test": 3000}
    for name, count in counts.items():
        assert len(read(real_data / f"glue/{name}.tsv", POSITIONS, header=True)) == count


@pytest.mark.parametrize("nested", [False, True])
def test_json_lines_and_parquet_by_name_or_position(nested, tmp_path):
    records = [{"de": de, "en": en} for de, en in ROWS]
    records = [{"id": 1, "translation": record} for record in records] if nested else records
    lines, parquet = tmp_path / "t.jsonl.gz", tmp_path / "t.parquet"
    lines.write_bytes(gzip.compress("\n\n".join(map(json.dumps, records)).encode()))
    duckdb.read_json(str(lines)).write_parquet(str(parquet))
    other = {key: f"translation.{name}" for key, name in NAMES.items()} if nested else POSITIONS
    for path in (lines, parquet):
        assert read(path) == read(path, other) == ROWS


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        ("Title\nde,fr\na,b\n", NAMES, r"no column 'en'; set data.target to one of \['de', 'fr'\]"),
        ("de,en,en\na,b,c\n", NAMES, "2 columns called 'en'"),
        ("de,en\na,b\nJa, ja,Yes\n", NAMES, "line 3 has 3 columns, not 2"),
        ("a,b\nJa, ja,Yes\n", POSITIONS, "line 2 has 3 columns, not 2"),
        ("a\tb\nc\td\nJa\tja\tYes\n", POSITIONS, "line 3 has 3 columns, not 2"),
        ("Hallo, Welt\nEins\n", {"data.source": 0}, "line 2 has 1 column, not 2"),
        ("de,en\na,b\nc\n", NAMES, "line 3 has 1 of the 2 columns"),
        ("Title\na,b\n", POSITIONS, "line 1 .* if it is a title"),
        ('de,en\n"a,b\nc,d\n', NAMES, "line 2 has a quote that does not close"),
        ("a\nb\n", POSITIONS, "has no column 1"),
    ],
)
def test_a_fault_is_named_with_its_place(text, columns, message, tmp_path):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        read(tmp_path / "t.csv", columns)


@pytest.mark.parametrize(
    ("name", "columns", "expected"),
    [
        ("text=raw/t.parquet", {"text": ["a", "b"]}, ["a", "b"]),
        ("t.parquet", {"Text": ["wrong"], "text": ["a"]}, ["a"]),
        ("t.parquet", {"outer": [None, {"text": "a"}], "n": [1, 2]}, [None, "a"]),
        ("t.parquet", {"text": ["é".encode()]}, ["é"]),
        ("t.parquet", {"text": [Decimal("0E-10"), Decimal(1)]}, ["0.0000000000", "1.0000000000"]),
        (
            "t.parquet",
            {"m": pa.array([[("text", "a")], []], pa.map_(pa.utf8(), pa.utf8()))},
            ["a", None],
        ),
    ],
)
def test_parquet_gives_the_files_own_values(name, columns, expected):
    Path(name).parent.mkdir(exist_ok=True)
    parquet.write_table(pa.table(columns), name)
    rows = read_table(Path(name), {"data.text": "text"}, "utf-8", True)
    assert [value for _, (value,) in rows] == expected
