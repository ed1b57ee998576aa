"""`data=lm_window`: running text, or its token ids, cut into windows for a language model."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import PositiveInt

from samestep.data import text, token_ids
from samestep.data.cache import Cache
from samestep.data.contracts import Data, in_order, size_note
from samestep.data.corpus import TextCorpus, TrainingText, ready_made
from samestep.data.files import describe, find_splits, format_of
from samestep.data.fingerprint import hash_splits
from samestep.data.samples.python_docs import sample_file
from samestep.data.sources.running_text import Corpus, RunningText, recipe, tokenised
from samestep.data.sources.splits import HELD_OUT
from samestep.data.token_ids import IdCorpus
from samestep.data.tokenizer import Tokenizer, TokenizerPair, Tokenizers
from samestep.data.windows import RandomWindows, ShiftingTiles, Windows
from samestep.errors import UserError
from samestep.settings import TokenizerSettings
from samestep.terminal import counted

_FORMATS = text.FORMATS + token_ids.FORMATS
_MOST_HELD_OUT = 1_000_000  # characters or ids


class WindowSource(RunningText):
    """The keys of conf/data/lm_window.yaml."""

    windows: Literal["random", "cover"]
    vocab_size: PositiveInt | None
    bin_dtype: Literal["uint8", "uint16", "uint32", "int32", "int64"]

    def prepare(self, tokenizer: TokenizerSettings | Tokenizers, cache: Cache) -> Data:
        files, notes = self._files(cache)
        given, first = ready_made(tokenizer), files["train"][0]
        if given is None and format_of(first) in token_ids.FORMATS and self.vocab_size is None:
            given = token_ids.tokenizer_beside(first)
        corpora = self._corpora(files, given, cache)
        train = corpora["train"]
        if given is None and isinstance(train, TextCorpus):
            given = train.training_text().tokenizer(tokenizer, cache)

        splits = {name: self._windows(name, corpus, given) for name, corpus in corpora.items()}
        tokens, vocab_size = splits["train"].tokens, splits["train"].stream.vocab_size
        if tokens <= self.seq_len:
            raise UserError(
                f"The training text of {describe(train.files)} has {counted(tokens, 'token')}, "
                f"but one window needs {self.seq_len + 1}; add text or lower data.seq_len."
            )
        for name, rows in splits.items():
            origin = describe(corpora[name].files)
            where = origin if name in files else "held out from the end of the training text"
            notes.append(size_note(name, rows.tokens, "token", where, width=13))
        if given and not all(rows.text_bytes for name, rows in splits.items() if name != "train"):
            notes.append("The tokenizer loses text, which flatters the loss: no bits per byte.")
        notes.append(f"Vocabulary of {vocab_size:,}, windows of {self.seq_len}.")
        return Data(
            splits=splits,
            tokenizer=given,
            task_args={"vocab_size": vocab_size, "context": self.seq_len},
            recipe=recipe([splits["train"]]),
            fingerprint=hash_splits(
                {name: rows.stream.path.parent for name, rows in splits.items()}
            ),
            files=dict(cache.hashes),
            notes=notes,
        )

    def prepare_input(self, path: Path, tokenizer: Tokenizers | None, cache: Cache) -> Windows:
        assert not isinstance(tokenizer, TokenizerPair)
        files, source = self._input(path, _FORMATS)
        return self._tiles("input", source._read(files, tokenizer, cache), tokenizer)

    def training_text(self, cache: Cache) -> TrainingText:
        files = self._files(cache)[0]
        if format_of(first := files["train"][0]) in token_ids.FORMATS:
            raise UserError(
                f"{first} holds token ids; name the vocabulary of all sources with "
                "tokenizer=pretrained tokenizer.name=NAME."
            )
        train = self._corpora(files, None, cache)["train"]
        assert isinstance(train, TextCorpus)
        return train.training_text()

    def _corpora(
        self, files: dict[str, list[Path]], tokenizer: Tokenizer | None, cache: Cache
    ) -> dict[str, Corpus]:
        corpora = {split: self._read(paths, tokenizer, cache) for split, paths in files.items()}
        if len({type(corpus) for corpus in corpora.values()}) > 1:
            raise UserError("Some splits are text and some are token ids; give all in one form.")
        return self._hold_out(corpora)

    def _files(self, cache: Cache) -> tuple[dict[str, list[Path]], list[str]]:
        if self.runs_the_sample:
            note = "Using the built-in sample, Python's reference. For your text: data.path=FILE"
            return {"train": [sample_file(cache)]}, [note]
        return find_splits(self.path, self.named, _FORMATS, cache)

    def _read(self, files: list[Path], tokenizer: Tokenizer | None, cache: Cache) -> Corpus:
        ids = [file for file in files if format_of(file) in token_ids.FORMATS]
        if not ids:
            return TextCorpus.read(files, self.text, self.encoding, cache)
        if len(ids) < len(files):
            raise UserError(
                f"{ids[0]} holds token ids but other files hold text; choose one kind with a glob."
            )
        vocab_size = tokenizer.vocab_size if tokenizer else self.vocab_size
        if vocab_size is None:
            raise UserError(
                f"{ids[0]} holds token ids; name their vocabulary with "
                "tokenizer=pretrained tokenizer.name=NAME, or its size with data.vocab_size."
            )
        return IdCorpus.read(files, self.bin_dtype, vocab_size, cache)

    def _hold_out(self, corpora: dict[str, Corpus]) -> dict[str, Corpus]:
        """Take each split that has no files from the end of the training text, test last."""
        corpora, whole = dict(corpora), len(corpora["train"])
        for split, fraction in self.shares_to_hold_out(corpora).items():
            share = whole * fraction if fraction else min(whole * HELD_OUT, _MOST_HELD_OUT)
            train = corpora["train"]
            cut = train.stop - math.ceil(round(share, 6))
            if cut <= 0:
                raise UserError(
                    f"Nothing of {describe(train.files)} is left to train on; "
                    "add text, or lower data.valid_fraction and data.test_fraction."
                )
            corpora["train"], corpora[split] = replace(train, stop=cut), replace(train, start=cut)
        return in_order(corpora)

    def _windows(self, split: str, corpus: Corpus, tokenizer: Tokenizer | None) -> Windows:
        if split != "train":
            return self._tiles(split, corpus, tokenizer)
        kind = RandomWindows if self.windows == "random" else ShiftingTiles
        return kind(tokenised(split, corpus, tokenizer)[0], self.seq_len, None)
