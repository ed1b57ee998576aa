"""`data=classify`: anyone's table of texts and their classes or scores."""

from dataclasses import replace
from pathlib import Path
from typing import Self

from pydantic import model_validator

from samestep.data import labels, tables
from samestep.data.cache import Cache
from samestep.data.contracts import Data, in_order
from samestep.data.files import describe
from samestep.data.labelled_corpus import LabelledCorpus
from samestep.data.labelled_files import LabelledTable, label_name
from samestep.data.samples.grammar import faults_file
from samestep.data.sources.labelled import LabelledSource
from samestep.data.sources.splits import SplitKeys, too_few_note
from samestep.data.tokenizer import Tokenizers
from samestep.errors import UserError
from samestep.settings import ColumnKey, TokenizerSettings

_OF_CLASSES = {"metrics": ["f1", "accuracy", "matthews"], "f1_of": None}
_OF_SCORES = {"metrics": ["spearman", "pearson", "rmse"], "f1_of": None}


class TableSource(LabelledSource, SplitKeys):
    """The keys of conf/data/classify.yaml."""

    text: ColumnKey
    text_pair: ColumnKey
    label: ColumnKey
    header: bool | None
    regression: bool | None
    labels: list[str | bool | int | float] | None

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if not (self.path or self.train) and {self.text, self.text_pair, self.label} != {None}:
            raise ValueError("A column is named, but no file is; add data.path")
        if (self.valid_fraction or 0) + (self.test_fraction or 0) >= 1:
            raise ValueError("data.valid_fraction and data.test_fraction leave nothing to train on")
        if self.classes and (self.regression or len(set(self.classes)) < len(self.classes)):
            raise ValueError("data.labels lists each class once, and regression has none")
        return self

    @property
    def classes(self) -> list[str] | None:
        return list(map(label_name, self.labels)) if self.labels else None

    @property
    def texts_in_a_row(self) -> int:
        return 1 if self.text_pair is None else 2

    def table(self, file: Path, labelled: bool) -> LabelledTable:
        text = "text" if self.text is None else self.text
        label = "label" if self.label is None else self.label
        texts = (text,) if self.text_pair is None else (text, self.text_pair)
        if labelled and len({str(name).casefold() for name in (*texts, label)}) <= len(texts):
            raise UserError("data.text, data.text_pair and data.label must be different columns.")
        header = tables.has_header(self.header, [*texts, label])
        return LabelledTable(file, self.encoding, texts, label if labelled else None, header)

    def prepare(self, tokenizer: TokenizerSettings | Tokenizers, cache: Cache) -> Data:
        files, notes = self._files(cache)
        corpora = self._corpora(files, cache)
        classes = self._classes_of(corpora["train"])
        if (test := corpora.get("test")) and test.labels == ["-1"] and "-1" not in (classes or ()):
            # The hub's way of hiding labels.
            corpora["test"] = self._read([self.table(f, labelled=False) for f in test.files], cache)

        wanted = self.rows_to_hold_out(corpora, len(corpora["train"]))
        for split, count in wanted.items():
            rest, held = corpora["train"].hold_out(count, classes, split)
            if count and len(held):
                corpora["train"], corpora[split] = rest, held
            else:
                notes.append(too_few_note("rows", split))

        scoring = _OF_CLASSES if classes else _OF_SCORES
        data = self._data(in_order(corpora), tokenizer, classes, scoring, notes)
        told = {"data.regression": classes is None, "data.labels": classes}
        return replace(data, recipe=data.recipe | told)

    def _files(self, cache: Cache) -> tuple[dict[str, list[Path]], list[str]]:
        if self.runs_the_sample:
            note = (
                "Using the built-in sample, sentences and their faults of grammar. "
                "For your table: data.path=FILE data.text=COLUMN data.label=COLUMN"
            )
            return {"train": [faults_file(cache)]}, [note]
        return self.find_tables(cache)

    def _classes_of(self, train: LabelledCorpus) -> list[str] | None:
        found = list(filter(None, train.labels))
        if len(found) < 2:
            has = f"only the label {found[0]!r}" if found else "no labels"
            raise UserError(f"{describe(train.files)} has {has}; data.label needs two or more.")
        guessed = self.header is None and not self.table(Path(), labelled=True).header
        if guessed and train.has_lone_first_label():
            raise UserError(
                f"Only the first row of {describe(train.files)} has the label {found[0]!r}; "
                "add data.header=true if that row is a header, or else data.header=false."
            )
        if self.classes or self.regression:
            return self.classes
        if self.regression is None and labels.is_regression(found, train.place_of):
            return None
        return labels.classes_of(found, train.place_of)
