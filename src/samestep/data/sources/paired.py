"""What sources of pairs share in a mixture: one must not train on what another holds out."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import PrivateAttr

from samestep.data.cache import Cache, Facts, text_hash
from samestep.data.files import describe
from samestep.data.labelled_corpus import LabelledCorpus
from samestep.data.pair_corpus import PairCorpus
from samestep.data.sources.splits import SplitKeys
from samestep.errors import UserError
from samestep.terminal import counted, plural


class PairedSource(SplitKeys):
    _barred: Sequence[int] = PrivateAttr(default=())

    def _splits(self, cache: Cache) -> Mapping[str, Any]:
        """The corpus of each."""
        raise NotImplementedError

    def _input(self, path: Path, cache: Cache) -> Any:
        """The corpus of all of `path`."""
        raise NotImplementedError

    def held_out_rows(self, path: Path | None, cache: Cache) -> list[int]:
        splits = {"input": self._input(path, cache)} if path else self._splits(cache)
        held_out = (corpus for name, corpus in splits.items() if name != "train")
        return [row for corpus in held_out for row in _hashes(corpus).tolist()]

    def without(self, rows: Sequence[int]) -> Self:
        source = self.model_copy()
        source._barred = rows
        return source

    def _allowed[C: (LabelledCorpus, PairCorpus)](self, train: C, notes: list[str]) -> C:
        if not self._barred:
            return train
        barred, chosen = (
            np.isin(_hashes(train), np.array(self._barred, np.uint64)),
            train.chosen.copy(),
        )
        if barred.all():
            raise UserError(f"Other sources hold out every row of {describe(train.files)}.")
        if count := int(barred.sum()):
            them, rows = plural(count, "it", "them"), counted(count, "row")
            notes.append(f"Left out, since another source holds {them} out: {rows}")
        chosen[train.chosen] = ~barred
        return replace(train, chosen=chosen)


def _hashes(corpus: LabelledCorpus | PairCorpus) -> np.ndarray:
    """Of each row's first two texts, whatever their order, case and spacing."""

    def build(folder: Path) -> Facts:
        rows: Iterable[Sequence[object]]
        if isinstance(corpus, PairCorpus):
            rows = ((pair.source, pair.target) for pair in corpus.pairs())
        else:
            rows = (example.texts[:2] for example in corpus.examples())
        plain = (sorted(str(text).casefold().split() for text in row) for row in rows)
        found = array("Q", (text_hash(str(row)) for row in plain))
        np.save(folder / "rows.npy", np.frombuffer(found, np.uint64))
        return {}

    return np.load(corpus.cache.entry("index", ["unordered", corpus.key], build)[0] / "rows.npy")
