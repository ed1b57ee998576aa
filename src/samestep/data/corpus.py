"""A stretch of running text, and its way through the cache to a stream of tokens."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from samestep.data import groups, text, vocabularies
from samestep.data.bars import with_character_bar
from samestep.data.cache import Cache, Facts
from samestep.data.files import contents, describe
from samestep.data.store import TokenFile
from samestep.data.tokenizer import Tokenizer, Tokenizers, one_tokenizer
from samestep.errors import UserError
from samestep.settings import TokenizerSettings

_FIT_ON = 30_000_000  # characters; a tokenizer learns from this much, drawn evenly from the text
_MOST_WORD_BYTES = 7_000_000
_MOST_OF_A_TEXT = 1_000_000  # characters


class TrainingText(NamedTuple):
    """What a tokenizer is fitted to. `texts` are read only if `key` is new."""

    key: object
    texts: Iterable[str]
    characters: int

    @classmethod
    def joined(cls, parts: Sequence[TrainingText]) -> TrainingText:
        texts = chain.from_iterable(part.texts for part in parts)
        return cls([part.key for part in parts], texts, sum(part.characters for part in parts))

    def tokenizer(
        self, asked: TokenizerSettings | Tokenizers, cache: Cache, vocab_size: int | None = None
    ) -> Tokenizer:
        """An earlier run's, a named one, or else one that is fitted, by default to this size."""
        if tokenizer := ready_made(asked):
            return tokenizer
        assert isinstance(asked, TokenizerSettings)
        return self.fit(asked.kind, asked.vocab_size or vocab_size, cache)

    def fit(self, kind: str, vocab_size: int | None, cache: Cache) -> Tokenizer:
        def build(folder: Path) -> Facts:
            pieces = filter(
                None, with_character_bar(self.texts, "Fitting the tokenizer", self.characters)
            )
            every = math.ceil(self.characters / _FIT_ON)
            chosen = (piece for number, piece in enumerate(pieces) if number % every == 0)
            texts = _thinned(list(chosen)) if kind in ("bpe", "word") else chosen
            vocabularies.fit(kind, texts, vocab_size).save(folder)
            return {}

        return Tokenizer.load(cache.entry("tokenizer", [self.key, kind, vocab_size], build)[0])


@dataclass(frozen=True)
class TextCorpus:
    """Characters `start` to `stop` of the text in `files`."""

    files: list[Path]
    column: str | int | None
    encoding: str
    cache: Cache
    start: int = 0
    stop: int = 0

    @classmethod
    def read(
        cls, files: list[Path], column: str | int | None, encoding: str, cache: Cache
    ) -> TextCorpus:
        """All of the text. Measuring it also finds any fault in the files, before other work."""
        corpus = cls(files, column, encoding, cache)

        def measure(_: Path) -> Facts:
            characters, blank = 0, True
            for piece in with_character_bar(
                text.read_pieces(files, column, encoding), "Reading", None
            ):
                characters += len(piece)
                blank = blank and not piece.strip()
            if blank:
                raise UserError(
                    f"There is no text in {describe(files)}; name a file that has some."
                )
            return {"characters": characters}

        return replace(corpus, stop=cache.entry("size", corpus.key, measure)[1]["characters"])

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def key(self) -> list[object]:
        return [contents(self.files, self.cache), self.column, self.encoding, self.start, self.stop]

    def pieces(self) -> Iterator[str]:
        whole = text.read_pieces(self.files, self.column, self.encoding)
        return text.between(whole, self.start, self.stop)

    def training_text(self) -> TrainingText:
        return TrainingText(self.key, self.pieces(), len(self))

    def tokenise(self, tokenizer: Tokenizer, count_bytes: bool) -> tuple[TokenFile, int]:
        """The stream, primer first, and the size of its text in UTF-8 bytes, or else 0.

        Text that the tokenizer loses costs the model nothing, so then the size is 0 too.
        """

        def build(folder: Path) -> Facts:
            sizes: list[int | None] = []

            def chunks() -> Iterator[np.ndarray]:
                yield np.array([tokenizer.primer_id])
                pieces = with_character_bar(self.pieces(), "Tokenising", len(self))
                for piece, ids in encode_pieces(((piece, piece) for piece in pieces), tokenizer):
                    if count_bytes and piece != text.END:
                        sizes.append(_size_if_kept(piece, ids, tokenizer))
                    yield ids

            TokenFile(folder / "ids", tokenizer.vocab_size).write(chunks())
            return {"bytes": 0 if None in sizes else sum(filter(None, sizes))}

        folder, facts = self.cache.entry("tokens", [self.key, tokenizer.json, count_bytes], build)
        return TokenFile(folder / "ids", tokenizer.vocab_size), facts["bytes"]


def ready_made(asked: TokenizerSettings | Tokenizers) -> Tokenizer | None:
    """An earlier run's tokenizer or a named one. None if it is still to be fitted."""
    if not isinstance(asked, TokenizerSettings):
        return one_tokenizer(asked)
    return Tokenizer.load(asked.name) if asked.name else None


def encode_pieces[T](
    pieces: Iterable[tuple[T, str]], tokenizer: Tokenizer
) -> Iterator[tuple[T, np.ndarray]]:
    """The ids of each piece, beside what came with it. Many are encoded at once."""
    end = np.array([tokenizer.primer_id if tokenizer.end_id is None else tokenizer.end_id])

    def encode(group: list[tuple[T, str]]) -> list[np.ndarray]:
        return tokenizer.encode([piece for _, piece in group])

    for group, encoded in groups.tokenised(pieces, lambda tagged: len(tagged[1]), encode):
        for (tag, piece), ids in zip(group, encoded, strict=True):
            yield tag, end if piece == text.END else ids


def as_read(row_text: str) -> str:
    """What a tokenizer is given of a row's text. More would only cost memory, and then be cut."""
    return row_text.strip()[:_MOST_OF_A_TEXT]


def _thinned(texts: list[str]) -> list[str]:
    """Fitting takes 100 bytes for each byte of different words. Without spaces, all differ."""
    size = sum(len(word.encode()) for word in set(chain.from_iterable(map(str.split, texts))))
    return texts[:: math.ceil(size / _MOST_WORD_BYTES) or 1]


def _size_if_kept(piece: str, ids: np.ndarray, tokenizer: Tokenizer) -> int | None:
    return len(piece.encode()) if tokenizer.decode(ids.tolist()).strip() == piece.strip() else None
