"""What `data=classify` and `data=glue` share: from labelled files to rows, and a recipe."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import Field

from samestep.data import tables
from samestep.data.cache import Cache
from samestep.data.contracts import Data, cut_note
from samestep.data.files import describe, expand
from samestep.data.fingerprint import hash_splits
from samestep.data.labelled import Labelled
from samestep.data.labelled_corpus import LabelledCorpus
from samestep.data.labelled_files import Example, LabelledTable, Part, plain_records, table_or_lines
from samestep.data.tokenizer import Tokenizer, Tokenizers, one_tokenizer
from samestep.errors import UserError
from samestep.settings import Encoding, Settings, TokenizerSettings
from samestep.terminal import plural

_VOCABULARY = 16_384  # a word that is seen twice can already tell a class
_RECIPES = [
    # below this many training tokens: layers, width, epochs, dropout, learning rate
    (500_000, 1, 64, 4, 0.3, 0.004),
    (5_000_000, 1, 64, 2, 0.2, 0.001),
    (50_000_000, 2, 128, 2, 0.2, 0.001),
    (math.inf, 4, 256, 2, 0.1, 0.001),
]
_ROWS_A_STEP, _FEWEST_STEPS = 32, 200
_LONG = 128  # tokens, from which padding costs more than batches of like length do


class LabelledSource(Settings):
    path: str | None
    encoding: Encoding
    max_length: int = Field(ge=2)
    padding: Literal["longest", "max_length"]

    @property
    def classes(self) -> Sequence[str] | None:
        """Of a run's stored configuration; None for regression."""
        raise NotImplementedError

    def table(self, file: Path, labelled: bool) -> LabelledTable:
        raise NotImplementedError

    def prepare_input(self, path: Path, tokenizer: Tokenizers | None, cache: Cache) -> Labelled:
        files = expand(path, "input", tables.IN_A_FOLDER)[0]
        corpus = self._read([self.table(file, labelled=True) for file in files], cache)
        corpus.values(self.classes)
        return self._rows(corpus, one_tokenizer(tokenizer), self.classes, training=False)[0]

    def read_input(self, path: Path) -> Iterator[Example]:
        return table_or_lines(self.table(path, labelled=False))

    @property
    def texts_in_a_row(self) -> int:
        raise NotImplementedError

    def prepare_texts(
        self, path: Path, tokenizer: Tokenizers | None, cache: Cache
    ) -> tuple[Labelled, int]:
        corpus = LabelledCorpus.read([plain_records(path, self.texts_in_a_row)], cache)
        return self._rows(corpus, one_tokenizer(tokenizer), None, training=False)

    def _corpora(self, files: dict[str, list[Path]], cache: Cache) -> dict[str, LabelledCorpus]:
        return {
            split: self._read([self._table_of(split, file) for file in found], cache)
            for split, found in files.items()
        }

    def _table_of(self, split: str, file: Path) -> LabelledTable:
        """Only a split that is neither trained nor validated on may lack its labels."""
        table = self.table(file, labelled=True)
        if split.startswith(("train", "valid")) or table.fits():
            return table
        return self.table(file, labelled=False)

    def _read(self, parts: Sequence[Part], cache: Cache) -> LabelledCorpus:
        corpus = LabelledCorpus.read(parts, cache, classifies=True)
        if not corpus.facts["characters"]:
            raise UserError(f"There is no text in {describe(corpus.files)}; check that file.")
        return corpus

    def _data(
        self,
        corpora: dict[str, LabelledCorpus],
        asked: TokenizerSettings | Tokenizers,
        classes: Sequence[str] | None,
        scoring: dict[str, Any],
        notes: list[str],
    ) -> Data:
        train = corpora["train"]
        for name, corpus in corpora.items():
            if any(corpus.labels) or name.startswith(("train", "valid")):
                corpus.values(classes)  # a bad label is refused before any slow work
        tokenizer = train.training_text().tokenizer(asked, train.cache, _VOCABULARY)
        notes = [*notes, train.describe_first()]
        splits, too_long = {}, {}
        for name, corpus in corpora.items():
            splits[name], cut = self._rows(corpus, tokenizer, classes, training=name == "train")
            too_long[name] = cut / max(1, len(corpus))
            notes += corpus.describe_as(name, train, unlabelled=not splits[name].has_labels)
            if classes and splits[name].has_labels:
                absent = len(classes) - len(np.unique(splits[name].labels))
                have = plural(absent, "has", "have")
                notes += [f"{absent:,} of the classes {have} no row in {name}."] if absent else []
            notes += [cut_note(cut, name, self.max_length)] if cut else []
        values = splits["train"].labels
        notes.append(f"{_describe(values, classes)} Vocabulary of {tokenizer.vocab_size:,}.")
        scale = None if classes else [float(values.mean()), float(values.std()) or 1.0]
        return Data(
            splits=splits,
            tokenizer=tokenizer,
            task_args={"classes": classes and list(classes), "scale": scale, **scoring},
            recipe=_recipe(splits["train"]),
            fingerprint=hash_splits({name: rows.folder for name, rows in splits.items()}),
            files=dict(train.cache.hashes),
            notes=notes,
            too_long=too_long,
        )

    def _rows(
        self,
        corpus: LabelledCorpus,
        tokenizer: Tokenizer,
        classes: Sequence[str] | None,
        training: bool,
    ) -> tuple[Labelled, int]:
        rows, cut = corpus.tokenise(tokenizer, classes, self.max_length, training)
        pad_to = self.max_length if self.padding == "max_length" else None
        return replace(rows, pad_to=pad_to, label_type=np.int64 if classes else np.float32), cut


def _describe(values: np.ndarray, classes: Sequence[str] | None) -> str:
    if not classes:
        return f"Regression on scores from {values.min():g} to {values.max():g}."
    counts = np.bincount(values.astype(np.int64), minlength=len(classes))
    commonest = np.argsort(-counts)[:6].tolist()
    shares = [f"{classes[i]!r} {counts[i] / len(values):.1%}" for i in commonest]
    return f"{len(classes):,} classes: {', '.join(shares)}{', ...' if len(classes) > 6 else '.'}"


def _recipe(train: Labelled) -> dict[str, Any]:
    sizes = train.ids.lengths(train.keys(0, 0))
    _, layers, width, epochs, dropout, rate = next(row for row in _RECIPES if sizes.sum() < row[0])
    return {
        "model.layers": layers,
        "model.width": width,
        "model.dropout": dropout,
        # Quick blocks would learn the rows by heart before the embeddings had learnt the words.
        "optim.lr": rate,
        "optim.embedding_lr_ratio": 45,
        "optim.head_lr_ratio": 1,
        "optim.weight_decay": 0.1,
        "sampler": "bucketed" if np.quantile(sizes, 1 - 1 / _ROWS_A_STEP) > _LONG else "random",
        "loader.batch_size": _ROWS_A_STEP,
        "loader.max_tokens": max(
            int(_ROWS_A_STEP * sizes.mean()), train.pad_to or int(sizes.max())
        ),
        "trainer.max_epochs": max(epochs, _FEWEST_STEPS // math.ceil(len(sizes) / _ROWS_A_STEP)),
    }
