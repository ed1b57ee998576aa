"""`data=pairs`: pairs, triplets, scored pairs or labelled texts, to learn embeddings from."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from pydantic import Field, model_validator

from samestep.data import tables, tuple_corpus
from samestep.data.cache import Cache
from samestep.data.contracts import Data, cut_note, in_order
from samestep.data.corpus import TrainingText
from samestep.data.duplicates import most_rows_of_a_text
from samestep.data.files import describe, expand
from samestep.data.fingerprint import hash_splits
from samestep.data.labelled_corpus import LabelledCorpus
from samestep.data.labelled_files import Example, LabelledTable, plain_records, table_or_lines
from samestep.data.samples.paraphrases import sample_file
from samestep.data.sources.paired import PairedSource
from samestep.data.sources.splits import too_few_note
from samestep.data.tokenizer import Tokenizers, one_tokenizer
from samestep.data.tuple_files import Condition, TupleTable
from samestep.data.tuples import Loss, Tuples
from samestep.errors import UserError
from samestep.settings import ColumnKey, Encoding, TokenizerSettings
from samestep.terminal import counted

_COLUMNS: dict[Loss, str] = {
    "in_batch": "data.text_pair and no data.label",
    "cosent": "data.text_pair, data.label and no data.negative",
    "cosine": "data.text_pair, data.label and no data.negative",
    "labels": "data.label and only one text",
}
_RECIPES = [
    # below this many training tokens: layers, width, epochs, dropout
    (2_000_000, 1, 256, 4, 0.1),
    (50_000_000, 2, 256, 3, 0.1),
    (math.inf, 4, 256, 1, 0.0),
]
_ROWS_A_STEP, _FEWEST_STEPS = 64, 100


class TupleSource(PairedSource):
    """The keys of conf/data/pairs.yaml."""

    text: ColumnKey
    text_pair: ColumnKey
    negative: ColumnKey
    label: ColumnKey
    where: str | None
    loss: Loss | None
    score_span: tuple[float, float] | None
    header: bool | None
    encoding: Encoding
    max_length: int = Field(ge=3)

    texts_in_a_row: ClassVar[int] = 1  # that is to be embedded

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        named = {self.text, self.text_pair, self.negative, self.label, self.where} != {None}
        if named and not (self.path or self.train):
            raise ValueError("A column is named, but no file is; add data.path")
        table = self._table(Path())
        columns = [*table.texts, *([] if table.label is None else [table.label])]
        if len({str(name).casefold() for name in columns}) < len(columns):
            raise ValueError("data.text, data.text_pair, data.negative and data.label must differ")
        if self.score_span and self.score_span[0] >= self.score_span[1]:
            raise ValueError("data.score_span is [lowest, highest]")
        shape = len(table.texts), table.label is not None
        fitting = {"in_batch": [(2, False), (3, False)], "labels": [(1, True)]}
        if shape not in fitting.get(self._loss, [(2, True)]):
            raise ValueError(
                f"data.loss={self._loss} takes {_COLUMNS[self._loss]}; change the columns or the "
                "loss, and to keep the rows of one label, use data.where=COLUMN=VALUE"
            )
        return self

    @property
    def _loss(self) -> Loss:
        if self.loss or self.label is None:
            return self.loss or "in_batch"
        return "labels" if self.text_pair is None and self.negative is None else "cosent"

    def _table(self, file: Path) -> TupleTable:
        texts = ["text" if self.text is None else self.text]
        if self.text_pair is not None or self._loss != "labels":
            texts.append("text_pair" if self.text_pair is None else self.text_pair)
        texts += [] if self.negative is None else [self.negative]
        label = "label" if self.label is None and self._loss != "in_batch" else self.label
        where = None if self.where is None else Condition.parse(self.where)
        others = [column for column in (label, where and where.column) if column is not None]
        header = tables.has_header(self.header, [*texts, *others])
        return TupleTable(file, self.encoding, tuple(texts), label, where, header)

    def prepare(self, tokenizer: TokenizerSettings | Tokenizers, cache: Cache) -> Data:
        corpora, notes = self._corpora(cache)
        train = corpora["train"]
        tokenizer = train.training_text().tokenizer(tokenizer, cache)
        splits, too_long, span = {}, {}, self._span(train)
        for name, corpus in corpora.items():
            rows, cut = tuple_corpus.tokenise(corpus, tokenizer, self.max_length, self._loss)
            names = () if rows.has_scores else corpus.labels
            splits[name] = replace(rows, span=span, label_names=names)
            too_long[name] = cut / len(rows.ids)
            notes += corpus.describe_as(name, train)
            notes += [cut_note(cut, name, self.max_length, "text")] if cut else []
        notes.append(f"The loss is {self._loss}. Vocabulary of {tokenizer.vocab_size:,}.")
        fingerprint = hash_splits({name: rows.folder for name, rows in splits.items()})
        data = Data(splits, tokenizer, {}, {}, fingerprint, dict(cache.hashes), notes, too_long)
        task_args, recipe = self.together([data])
        recipe["data.score_span"] = list(span) if self._loss == "cosine" else None
        return replace(data, task_args=task_args, recipe=recipe)

    def training_text(self, cache: Cache) -> TrainingText:
        return self._splits(cache)["train"].training_text()

    def together(self, parts: Sequence[Data]) -> tuple[dict[str, Any], dict[str, Any]]:
        train, valid = ([p.splits[s] for p in parts if s in p.splits] for s in ("train", "valid"))
        monitor = "spearman" if any(rows.has_scores for rows in valid) else "mrr"
        return {"monitor": monitor}, _recipe(train)

    def _splits(self, cache: Cache) -> dict[str, LabelledCorpus]:
        return self._corpora(cache)[0]

    def _input(self, path: Path, cache: Cache) -> LabelledCorpus:
        return self._read(expand(path, "input", tables.IN_A_FOLDER)[0], cache, [])

    def prepare_input(self, path: Path, tokenizer: Tokenizers | None, cache: Cache) -> Tuples:
        corpus = self._input(path, cache)
        how = one_tokenizer(tokenizer), self.max_length, self._loss
        return replace(tuple_corpus.tokenise(corpus, *how)[0], span=self._span(corpus))

    def read_input(self, path: Path) -> Iterator[Example]:
        own = self._table(path)
        return table_or_lines(LabelledTable(path, self.encoding, own.texts[:1], None, own.header))

    def prepare_texts(
        self, path: Path, tokenizer: Tokenizers | None, cache: Cache
    ) -> tuple[Tuples, int]:
        corpus = LabelledCorpus.read([plain_records(path, 1)], cache)
        return tuple_corpus.tokenise(corpus, one_tokenizer(tokenizer), self.max_length, None)

    def _corpora(self, cache: Cache) -> tuple[dict[str, LabelledCorpus], list[str]]:
        files, notes = self._files(cache)
        have = set(files)
        if "test" in have and self.test is None and not self._table(files["test"][0]).fits():
            notes.append(f"Not read, since it lacks a column: {describe(files.pop('test'))}.")
            have -= {"test"} if self.test_fraction else set()
        corpora = {split: self._read(found, cache, notes) for split, found in files.items()}
        train = corpora["train"]
        notes.append(train.describe_first())
        if self._loss != "in_batch" and len(train.labels) < 2:
            raise UserError(f"{describe(train.files)} has one label; data.label needs two or more.")

        for split, count in self.rows_to_hold_out(have, len(train)).items():
            held = self._to_hold_out(train, count, split)
            if 1 < held.sum() <= max(2 * count, len(train) // 2):
                corpora[split] = replace(train, chosen=held)
                train = corpora["train"] = replace(train, chosen=train.chosen & ~held)
            else:
                notes.append(too_few_note("unrelated rows", split))
        corpora["train"] = self._allowed(train, notes)
        return in_order(corpora), notes

    def _to_hold_out(self, train: LabelledCorpus, count: int, split: str) -> np.ndarray:
        classes = train.labels if self._loss == "labels" else None
        # With under two rows of each label, a text would find no other. Small labels can go whole.
        if classes and count < 2 * len(classes) and 2 * len(train) / len(classes) <= count:
            train, classes = tuple_corpus.by_label(train), None
        return train.hold_out(count, classes, split)[1].chosen

    def _files(self, cache: Cache) -> tuple[dict[str, list[Path]], list[str]]:
        if self.runs_the_sample:
            note = (
                "Using the built-in sample, sentences and their paraphrases. "
                "For your table: data.path=FILE data.text=COLUMN data.text_pair=COLUMN"
            )
            return {"train": [sample_file(cache, self._loss)]}, [note]
        return self.find_tables(cache)

    def _read(self, files: list[Path], cache: Cache, notes: list[str]) -> LabelledCorpus:
        corpus, faults = tuple_corpus.read(list(map(self._table, files)), cache)
        notes += [
            f"Left out for {why}: {counted(n, 'row')} of {describe(files)}"
            for why, n in faults.items()
        ]
        if self._loss != "in_batch":  # a bad label is refused before any slow work
            try:
                corpus.values(corpus.labels if self._loss == "labels" else None)
            except UserError as error:
                if "" in corpus.labels:
                    raise UserError(f"{corpus.place_of('')} has no label; mend it.") from error
                raise UserError(
                    f"{error} To learn from the pairs of one label, "
                    "use data.where=COLUMN=VALUE in place of data.label."
                ) from error
        return corpus

    def _span(self, corpus: LabelledCorpus) -> tuple[float, float]:
        """Scores that can be cosines are taken as they are. Others are scaled to lie in 0 to 1."""
        scores = list(map(float, corpus.labels)) if self._loss == "cosine" else [0.0]
        low, high = min(scores), max(scores)
        return self.score_span or ((low, high) if low < high and max(-low, high) > 1 else (0, 1))


def _sampler(rows: Tuples) -> str:
    if rows.loss != "in_batch":
        return "group_by_label" if rows.loss == "labels" else "random"
    # Keeping the rows of a very common text apart would leave a batch few negatives.
    batches = most_rows_of_a_text(rows.text_numbers(rows.keys(0, 0)))
    return "no_duplicates" if batches <= 4 * math.ceil(len(rows) / _ROWS_A_STEP) else "random"


def _recipe(sources: Sequence[Tuples]) -> dict[str, Any]:
    tokens = sum(len(rows.ids.values.ids) for rows in sources)
    steps = sum(math.ceil(len(rows) / _ROWS_A_STEP) for rows in sources)
    longest = max(int(rows.lengths(rows.keys(0, 0)).sum(1).max()) for rows in sources)
    _, layers, width, epochs, dropout = next(row for row in _RECIPES if tokens < row[0])
    return {
        "model.layers": layers,
        "model.width": width,
        "model.dropout": dropout,
        "optim.lr": 0.001,
        "optim.embedding_lr_ratio": 30,
        "optim.weight_decay": 0.1,
        "sampler": _sampler(sources[0]),
        "loader.batch_size": _ROWS_A_STEP,
        "loader.max_tokens": max(tokens // steps, longest),
        "trainer.max_epochs": max(epochs, _FEWEST_STEPS // steps),
    }
