"""The data fingerprint, which identifies the prepared data that a run was trained on.

Stored runs resume and evaluate only if their fingerprint can be reproduced, so version 1 is frozen:
no string literal, key or ordering in this file may change, nor may the keys that are passed to
`Cache.entry` for tokenized data. Nothing that is hashed may be derived from the name of a class or
a field, from an error message, or from the cache's storage format.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

FINGERPRINT_VERSION = 1

Column = str | int
FileContents = list[tuple[str, str]]  # the format and the content hash of each file
ReaderKey = tuple[str, bool]

ALIGNED_READER_KEY: ReaderKey = ("Aligned", False)


def digest(value: object) -> str:
    """Return a 128-bit hexadecimal hash of a JSON-serializable value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def build_entry_id(kind: str, key: object) -> str:
    """Return the identity of a cache entry, which is independent of its storage format."""
    return f"{kind}-{digest([1, key])}"


def get_entry_id(entry_directory: Path) -> str:
    """Return the `build_entry_id` result that the name of a cache entry's directory starts with."""
    return "-".join(entry_directory.name.split("-")[:2])


def hash_splits(entry_directories: Mapping[str, Path]) -> str:
    """Return the fingerprint of a dataset, given the cache entry of each tokenized split."""
    return digest({split: get_entry_id(path) for split, path in entry_directories.items()})


def build_labeled_table_key(
    contents: FileContents,
    *,
    encoding: str,
    text_columns: Sequence[Column],
    label_column: Column | None,
    has_header: bool,
    allow_quoting: bool,
    label_aliases: Mapping[str, str],
    keep_blank: bool,
    schema_id: str | None,
) -> dict[str, object]:
    """Return the key of one file of `data=classify` or `data=glue`."""
    return {
        "file": contents,
        "encoding": encoding,
        "texts": text_columns,
        "label": label_column,
        "header": has_header,
        "may_quote": allow_quoting,
        "spellings": label_aliases,
        "keep_blank": keep_blank,
        "if_missing": schema_id,
    }


def build_glue_schema_id(task_directory: str, hub_columns: Sequence[str]) -> str:
    """Return the `schema_id` of a GLUE task. It reads like a message, but is only ever hashed."""
    return f"give it {task_directory}'s own layout, or the columns {', '.join(hub_columns)}"


def build_embedding_table_key(
    contents: FileContents,
    *,
    encoding: str,
    text_columns: Sequence[Column],
    label_column: Column | None,
    condition: tuple[Column, str, str] | None,
    has_header: bool,
) -> dict[str, object]:
    """Return the key of one file of `data=pairs`. `condition` is (column, operator, value)."""
    return {
        "file": contents,
        "encoding": encoding,
        "texts": text_columns,
        "label": label_column,
        "where": condition,
        "header": has_header,
    }


def build_table_reader_key(keep_blank: bool) -> ReaderKey:
    """Return the counterpart of `ALIGNED_READER_KEY` for a table of `data=seq2seq`."""
    return "Table", keep_blank


def build_parallel_corpus_key(
    contents: Sequence[FileContents],
    reader_keys: Sequence[ReaderKey],
    *,
    source_column: Column,
    target_column: Column,
    has_header: bool | None,
    encoding: str,
    has_token_ids: bool,
) -> list[object]:
    """Return the key of a split of `data=seq2seq`, given each reader's files and its key."""
    options = {
        "source": source_column,
        "target": target_column,
        "header": has_header,
        "encoding": encoding,
        "ids": has_token_ids,
    }
    return [contents, reader_keys, options]
