"""What `data=pairs` adds to a `LabelledCorpus`: which rows belong together, and their tokens."""

from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
lazy from scipy.sparse import coo_array, csgraph

from samestep.data import groups
from samestep.data.bars import with_bar
from samestep.data.cache import Cache, Facts, text_hash
from samestep.data.files import describe
from samestep.data.labelled_corpus import LabelledCorpus, framed, key_of
from samestep.data.labelled_files import Example
from samestep.data.tokenizer import Tokenizer, id_count
from samestep.data.tuple_files import FILTERED, TupleTable
from samestep.data.tuples import Loss, Tuples
from samestep.errors import UserError

_VALUES_SHOWN = 10


def read(parts: Sequence[TupleTable], cache: Cache) -> tuple[LabelledCorpus, dict[str, int]]:
    """The rows that are kept, and how many are left out for each cause.

    Rows share a hash, and so a split, if the first text of one is among the first two of another.
    """

    def survey(folder: Path) -> Facts:
        hashes, faults = array("Q"), Counter[str]()
        values: dict[str, None] = {}
        rows = chain.from_iterable(part.judged() for part in parts)
        for example, fault, value in with_bar(rows, "Reading", None):
            if fault:
                faults[fault] += 1
            else:
                first_two = (example.texts * 2)[:2]
                hashes.extend(text_hash(" ".join(text.casefold().split())) for text in first_two)
            if len(values) < _VALUES_SHOWN:
                values[value[:40]] = None
        files = describe([part.file for part in parts])
        if not hashes and faults[FILTERED]:
            raise UserError(f"No row of {files} meets data.where; its column has {list(values)}.")
        if not hashes:
            raise UserError(f"There is no row with all its texts in {files}; check the columns.")
        np.save(folder / "groups.npy", _groups(np.frombuffer(hashes, np.uint64).reshape(-1, 2)))
        return dict(faults)

    folder, faults = cache.entry("index", ["groups", key_of(parts, cache)], survey)
    return replace(LabelledCorpus.read(parts, cache), hashes=np.load(folder / "groups.npy")), faults


def _groups(hashes: np.ndarray) -> np.ndarray:
    """For each row, the lowest hash of the first texts that it is linked to."""
    firsts, own = np.unique(hashes[:, 0], return_inverse=True)
    if not (linked := np.isin(hashes[:, 1], firsts) & (hashes[:, 1] != hashes[:, 0])).any():
        return hashes[:, 0]
    ends = own[linked], firsts.searchsorted(hashes[linked, 1])
    graph = coo_array((np.ones(linked.sum()), ends), shape=(len(firsts),) * 2)
    components = csgraph.connected_components(graph, directed=False)[1]
    return firsts[np.unique(components, return_index=True)[1]][components[own]]


def by_label(corpus: LabelledCorpus) -> LabelledCorpus:
    """For holding out whole labels: its rows share a hash if they share a label, and have none."""
    hashes = np.array(list(map(text_hash, corpus.labels)), np.uint64)[corpus.codes]
    return replace(corpus, hashes=hashes, facts=corpus.facts | {"labels": [""]})


def tokenise(
    corpus: LabelledCorpus, tokenizer: Tokenizer, max_length: int, loss: Loss | None
) -> tuple[Tuples, int]:
    """The rows, and how many of their texts were cut to `max_length`."""
    columns = len(corpus.facts["first"][0])

    def encode(some: list[Example]) -> list[tuple[np.ndarray, int, bool]]:
        return list(framed([[text] for row in some for text in row.texts], tokenizer, max_length))

    def build(folder: Path) -> Facts:
        rows, cut = Tuples(folder, id_count(tokenizer), columns, loss), 0
        if loss not in (None, "in_batch"):
            np.save(
                folder / "labels.npy", corpus.values(None if rows.has_scores else corpus.labels)
            )
        examples = with_bar(corpus.examples(), "Tokenising", len(corpus))
        with rows.ids.writing() as add:
            for _, made in groups.tokenised(examples, Example.size, encode):
                ids, _starts, overlong = zip(*made, strict=True)
                add(ids)
                cut += sum(overlong)
        np.save(folder / "numbers.npy", np.unique(rows.ids.hashes(), return_inverse=True)[1])
        return {"cut": cut}

    folder, facts = corpus.cache.entry(
        "texts", [corpus.key, tokenizer.json, max_length, loss], build
    )
    return Tuples(folder, id_count(tokenizer), columns, loss), facts["cut"]
