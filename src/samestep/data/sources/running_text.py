"""What `data=lm_window` and `data=lm_stream` share: their held-out windows, and a recipe."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import PositiveInt, model_validator

from samestep.data import tables
from samestep.data.cache import Cache
from samestep.data.contracts import Data
from samestep.data.corpus import TextCorpus
from samestep.data.files import describe, expand
from samestep.data.sources.splits import SplitKeys
from samestep.data.store import TokenFile
from samestep.data.stream import Stream
from samestep.data.token_ids import IdCorpus
from samestep.data.tokenizer import Tokenizer
from samestep.data.windows import TiledWindows, Windows
from samestep.errors import UserError
from samestep.settings import ColumnKey, Encoding

Corpus = TextCorpus | IdCorpus

_RECIPES = [
    # below this many training tokens: model, tokens a step, epochs, dropout, weight decay
    (200_000, "tiny", 1024, 7, 0.1, 0.25),
    (1_500_000, "tiny", 2048, 6, 0.1, 0.25),
    (20_000_000, "small", 4096, 3, 0.0, 0.1),
    (math.inf, "base", 8192, 1, 0.0, 0.03),
]


class RunningText(SplitKeys):
    seq_len: PositiveInt
    text: ColumnKey
    encoding: Encoding

    @model_validator(mode="after")
    def _columns_need_files(self) -> Self:
        if self.text is not None and not (self.path or self.train):
            raise ValueError("data.text names a column, but no file is named; add data.path")
        return self

    def together(self, parts: Sequence[Data]) -> tuple[dict[str, Any], dict[str, Any]]:
        trained = [part for part in parts if "train" in part.splits]
        widest = max(trained, key=lambda part: part.task_args["context"])
        return widest.task_args, recipe([part.splits["train"] for part in trained])

    def held_out_rows(self, path: Path | None, cache: Cache) -> list[int]:
        return []

    def without(self, rows: Sequence[int]) -> Self:
        return self

    def _input(self, path: Path, formats: tuple[str, ...]) -> tuple[list[Path], Self]:
        """Its files, and how to read them. They may be plain, though the run read a column."""
        files = expand(path, "input", formats)[0]
        plain = not any(map(tables.has_records, files))
        return files, self.model_copy(update={"text": None}) if plain else self

    def _tiles(self, split: str, corpus: Corpus, tokenizer: Tokenizer | None) -> TiledWindows:
        stream, size = tokenised(split, corpus, tokenizer)
        return TiledWindows(stream, self.seq_len, size or None)


def tokenised(split: str, corpus: Corpus, tokenizer: Tokenizer | None) -> tuple[TokenFile, int]:
    if isinstance(corpus, IdCorpus):
        stream, size = corpus.tokenise(tokenizer, count_bytes=split != "train")
    elif tokenizer is None:
        raise UserError(f"{describe(corpus.files)} is text, but this run knows only token ids.")
    else:
        stream, size = corpus.tokenise(tokenizer, count_bytes=split != "train")
    if len(stream.ids) == 1:
        raise UserError(f"The tokenizer finds no token in the {split} text; use another one.")
    return stream, size


def recipe(sources: Sequence[Windows | Stream]) -> dict[str, Any]:
    tokens, seq_len = sum(s.tokens for s in sources), max(s.seq_len for s in sources)
    _, model, step, epochs, dropout, decay = next(row for row in _RECIPES if tokens < row[0])
    streams = [isinstance(source, Stream) for source in sources]
    return {
        "model": model,
        "model.dropout": dropout,
        "optim.weight_decay": decay,
        "sampler": "sequential" if all(streams) else "random",
        "loader.max_tokens": max(step, seq_len),
        "loader.batch_size": max(1, step // seq_len),
        "trainer.max_epochs": None if any(streams) else epochs,
    }
