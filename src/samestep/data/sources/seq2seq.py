"""`data=seq2seq`: pairs of texts, for a model that writes the one from the other."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from samestep.data.cache import Cache
from samestep.data.contracts import Data, cut_note, in_order, size_note
from samestep.data.corpus import TrainingText
from samestep.data.files import describe
from samestep.data.fingerprint import hash_splits
from samestep.data.labelled_files import Example
from samestep.data.pair_corpus import PairCorpus
from samestep.data.pair_files import (
    IDS,
    Layout,
    Part,
    Table,
    find_input,
    find_pairs,
    find_sources,
)
from samestep.data.pairs import Pairs
from samestep.data.samples.numbers import sample_file
from samestep.data.sources.paired import PairedSource
from samestep.data.sources.seq2seq_defaults import recipe, shared_args, task_args
from samestep.data.sources.splits import too_few_note
from samestep.data.tokenizer import Tokenizer, TokenizerPair, Tokenizers, both_tokenizers
from samestep.errors import UserError
from samestep.settings import ColumnKey, Encoding, TokenizerSettings
from samestep.terminal import counted, plural

_MOST_HELD_OUT = 2000  # pairs


class PairSource(PairedSource):
    """The keys of conf/data/seq2seq.yaml."""

    source: ColumnKey
    target: ColumnKey
    prefix: str | None = None
    header: bool | None
    encoding: Encoding
    max_length: int = Field(ge=2)
    vocabulary: Literal["joint", "separate"]
    source_tokenizer: str | None
    ids: bool | None
    vocab_size: PositiveInt | None

    texts_in_a_row: ClassVar[int] = 1  # that is to be translated

    @model_validator(mode="after")
    def _sides_need_files(self) -> Self:
        if not (self.path or self.train) and (self.source, self.target) != (None, None):
            raise ValueError("data.source or data.target is set, but no file is; add data.path")
        if str(self._layout.source).casefold() == str(self._layout.target).casefold():
            raise ValueError(f"data.source and data.target are both {self.source}; change one")
        return self

    @property
    def _layout(self) -> Layout:
        source = "source" if self.source is None else self.source
        target = "target" if self.target is None else self.target
        ids = self.vocab_size is not None if self.ids is None else self.ids
        return Layout(source, target, self.header, self.encoding, ids)

    def prepare(self, tokenizer: TokenizerSettings | Tokenizers, cache: Cache) -> Data:
        corpora, named, empty, notes = self._corpora(cache)
        tokenizers = self._tokenizers(tokenizer, corpora["train"])

        splits, overlong = {}, {}
        for name, corpus in corpora.items():
            splits[name], overlong[name] = self._rows(corpus, tokenizers, training=name == "train")
            where = describe(corpus.files) if name in named else "held out from the training pairs"
            kind = "source" if splits[name].targets is None else "pair"
            notes.append(size_note(name, len(splits[name]), kind, where))
            if name != "train" and (seen := corpus.sources_in(corpora["train"])):
                have = plural(seen, "has", "have")
                notes.append(f"{seen:,} of those {have} a source that is also trained on.")
        too_long = {name: count / len(corpora[name]) for name, count in overlong.items()}
        train, dropped = splits["train"], overlong.pop("train")
        if not len(train):
            raise UserError(
                f"Every pair of {describe(corpora['train'].files)} is longer than "
                f"data.max_length={self.max_length}; raise that."
            )
        notes.append(
            f"Dropped from training: {counted(empty, 'pair')} with an empty side, and "
            f"{dropped:,} longer than {self.max_length} tokens."
        )
        notes += [
            cut_note(count, name, self.max_length) for name, count in overlong.items() if count
        ]
        notes.append(_describe(tokenizers))
        return Data(
            splits=splits,
            tokenizer=tokenizers,
            task_args=task_args(train, tokenizers.target, self.max_length),
            recipe=recipe([train]),
            fingerprint=hash_splits(
                {name: _get_entry_directory(rows) for name, rows in splits.items()}
            ),
            files=dict(cache.hashes),
            notes=notes,
            too_long=too_long,
        )

    def training_text(self, cache: Cache) -> TrainingText:
        return self._splits(cache)["train"].training_text(("source", "target"))

    def together(self, parts: Sequence[Data]) -> tuple[dict[str, Any], dict[str, Any]]:
        parts = [part for part in parts if "train" in part.splits]
        train = [part.splits["train"] for part in parts]
        return shared_args([part.task_args for part in parts]), recipe(train)

    def _splits(self, cache: Cache) -> dict[str, PairCorpus]:
        return self._corpora(cache)[0]

    def _input(self, path: Path, cache: Cache) -> PairCorpus:
        return self._read(find_input(path, self._layout), cache, may_lack_targets=False)

    def prepare_input(self, path: Path, tokenizer: Tokenizers | None, cache: Cache) -> Pairs:
        return self._rows(self._input(path, cache), both_tokenizers(tokenizer), training=False)[0]

    def read_input(self, path: Path) -> Iterator[Example]:
        pairs: Iterator[Any] = find_sources(path, self._layout).read(self._layout)  # perhaps ids
        return (Example(place, [source], "") for place, source, _ in pairs)

    def prepare_texts(
        self, path: Path, tokenizer: Tokenizers | None, cache: Cache
    ) -> tuple[Pairs, int]:
        layout = replace(self._layout, source="text", header=None, encoding="utf-8")
        corpus = PairCorpus.read([find_sources(path, layout)], layout, cache)
        return self._rows(corpus, both_tokenizers(tokenizer), training=False)

    def _rows(
        self, corpus: PairCorpus, tokenizers: TokenizerPair, training: bool
    ) -> tuple[Pairs, int]:
        return corpus.tokenise(tokenizers, self.max_length, training, self.prefix)

    def _corpora(self, cache: Cache) -> tuple[dict[str, PairCorpus], set[str], int, list[str]]:
        """Also the splits that have files, the training pairs with an empty side, and notes."""
        parts, notes = self._parts(cache)
        corpora = {
            split: self._read(found, cache, split == "test") for split, found in parts.items()
        }
        whole, filled = corpora["train"], corpora["train"].without_empty()
        sides = (repr(side[:80]) for side in whole.first if side is not None)
        notes.append(f"The first pair: {' -> '.join(sides)}")
        corpora = self._hold_out(corpora | {"train": filled}, notes)
        corpora["train"] = self._allowed(corpora["train"], notes)
        return corpora, set(parts), len(whole) - len(filled), notes

    def _parts(self, cache: Cache) -> tuple[dict[str, list[Part]], list[str]]:
        if self.runs_the_sample:
            note = (
                "Using the built-in sample, numbers in German and English. "
                "For your pairs: data.path=PATH data.source=de data.target=en"
            )
            return {"train": [Table(sample_file(cache))]}, [note]
        return find_pairs(self.path, self.named, self._layout, cache)

    def _read(self, parts: list[Part], cache: Cache, may_lack_targets: bool) -> PairCorpus:
        corpus = PairCorpus.read(parts, self._layout, cache)
        if not len(corpus):
            raise UserError(f"There are no pairs in {describe(corpus.files)}; name other files.")
        if not (corpus.facts["has_targets"] or may_lack_targets):
            raise UserError(
                f"Every target of {describe(corpus.files)} is empty; check data.target."
            )
        return corpus

    def _hold_out(self, corpora: dict[str, PairCorpus], notes: list[str]) -> dict[str, PairCorpus]:
        """Take each split that has no files from the training pairs."""
        train = corpora["train"]
        whole = len(train)
        for split, count in self.rows_to_hold_out(corpora, whole, _MOST_HELD_OUT).items():
            if count and len(train):
                train, corpora[split] = train.hold_out(count)
            else:
                notes.append(too_few_note("pairs", split))
        if not len(train):
            cause = (
                "lower data.valid_fraction and data.test_fraction" if whole else "fill both sides"
            )
            raise UserError(f"No pair of {describe(train.files)} is left to train on; {cause}.")
        return in_order(corpora | {"train": train})

    def _tokenizers(
        self, asked: TokenizerSettings | Tokenizers, train: PairCorpus
    ) -> TokenizerPair:
        if not isinstance(asked, TokenizerSettings):
            return TokenizerPair.of(asked)

        def for_sides(*sides: str) -> Tokenizer:
            if asked.name:
                self._refuse_what_may_be_ids(train)
                return Tokenizer.load(asked.name)
            if self.vocab_size:
                return Tokenizer.of_words(list(map(str, range(self.vocab_size))))
            return train.training_text(sides).fit(asked.kind, asked.vocab_size, train.cache)

        if self.source_tokenizer:
            return TokenizerPair(Tokenizer.load(self.source_tokenizer), for_sides("target"))
        if self.vocabulary == "separate":
            return TokenizerPair(for_sides("source"), for_sides("target"))
        return TokenizerPair.of(for_sides("source", "target"))

    def _refuse_what_may_be_ids(self, train: PairCorpus) -> None:
        texts = [side for side in train.first if isinstance(side, str) and side.strip()]
        if self.ids is None and len(texts) == 2 and all(map(IDS.fullmatch, texts)):
            raise UserError(
                f"{describe(train.files)} begins with {texts[0][:40]!r}, which may be token ids or "
                "text; say which with data.ids=true or data.ids=false."
            )


def _get_entry_directory(rows: Pairs) -> Path:
    return rows.sources.values.path.parent


def _describe(tokenizers: TokenizerPair) -> str:
    source, target = tokenizers.source.vocab_size, tokenizers.target.vocab_size
    if tokenizers.joint:
        return f"Joint vocabulary of {target:,}."
    return f"Vocabularies of {source:,} for the source and {target:,} for the target."
