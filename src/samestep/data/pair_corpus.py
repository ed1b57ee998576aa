"""Some of the pairs in some files, and their way through the cache to rows of tokens."""

import hashlib
from array import array
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain, compress
from pathlib import Path

import numpy as np

from samestep.data import groups
from samestep.data.bars import with_bar
from samestep.data.cache import Cache, Facts, text_hash
from samestep.data.corpus import TrainingText, as_read
from samestep.data.files import describe
from samestep.data.pair_files import Layout, Pair, Part, Text, key_of
from samestep.data.pairs import Pairs
from samestep.data.store import Ragged, TokenFile
from samestep.data.tokenizer import Tokenizer, TokenizerPair, end_of, id_count
from samestep.errors import UserError


@dataclass(frozen=True)
class PairCorpus:
    parts: list[Part]
    layout: Layout
    cache: Cache
    hashes: np.ndarray  # of each pair's source; 0 where a side is empty
    chosen: np.ndarray  # whether each pair belongs
    facts: Facts
    copy: Path  # of all pairs

    @classmethod
    def read(cls, parts: list[Part], layout: Layout, cache: Cache) -> PairCorpus:
        """All of the pairs. Indexing them also finds any fault in the files, before other work."""

        def index(folder: Path) -> Facts:
            hashes, characters, first, has_ids, has_targets = array("Q"), 0, None, False, False
            read = chain.from_iterable(part.read(layout) for part in parts)
            pairs = groups.copied(read, Pair.size, folder / "copy.jsonl")
            for _, source, target in with_bar(pairs, "Reading", None):
                first = first or [source, target]
                has_ids = has_ids or isinstance(source, list) or isinstance(target, list)
                has_targets = has_targets or bool(_bare(target))
                characters += len(source) + len(target or "")
                is_whole = _bare(source) and _bare(target)
                hashes.append(text_hash(str(_bare(source))) if is_whole else 0)
            np.save(folder / "hashes.npy", np.frombuffer(hashes, np.uint64))
            facts = {"characters": characters, "first": first or ["", None]}
            return facts | {"has_ids": has_ids, "has_targets": has_targets}

        folder, facts = cache.entry("index", key_of(parts, layout, cache), index)
        hashes = np.load(folder / "hashes.npy")
        chosen = np.ones(len(hashes), bool)
        return cls(parts, layout, cache, hashes, chosen, facts, folder / "copy.jsonl")

    def __len__(self) -> int:
        return int(self.chosen.sum())

    @property
    def files(self) -> list[Path]:
        return [file for part in self.parts for file in part.files]

    @property
    def first(self) -> list[Text | None]:
        """The source and the target of the files' first pair."""
        return self.facts["first"]

    @property
    def own_hashes(self) -> np.ndarray:
        return self.hashes[self.chosen]

    @property
    def key(self) -> list[object]:
        chosen = hashlib.sha256(np.packbits(self.chosen).data).hexdigest()
        return [key_of(self.parts, self.layout, self.cache), chosen]

    def pairs(self) -> Iterator[Pair]:
        return map(Pair._make, compress(groups.read_copy(self.copy), self.chosen))

    def without_empty(self) -> PairCorpus:
        return replace(self, chosen=self.chosen & (self.hashes > 0))

    def sources_in(self, other: PairCorpus) -> int:
        """How many of these pairs have a source that `other` has too."""
        return int(np.isin(self.without_empty().own_hashes, other.own_hashes).sum())

    def hold_out(self, count: int) -> tuple[PairCorpus, PairCorpus]:
        """The rest, and up to `count` pairs. Equal sources stay together, whatever their order."""
        hashes, sizes = np.unique(self.own_hashes, return_counts=True)
        fits = sizes <= max(count, int(sizes.min()))
        taken = max(1, int(sizes[fits].cumsum().searchsorted(count, side="right")))
        held = self.chosen & np.isin(self.hashes, hashes[fits][:taken])
        return replace(self, chosen=self.chosen & ~held), replace(self, chosen=held)

    def training_text(self, sides: Sequence[str]) -> TrainingText:
        """Of "source", "target" or both."""
        if self.facts["has_ids"]:
            raise UserError(
                f"{describe(self.files)} holds token ids; name their vocabulary with "
                "tokenizer=pretrained tokenizer.name=NAME, or its size with data.vocab_size."
            )
        texts = (as_read(getattr(pair, side)) for pair in self.pairs() for side in sides)
        size = self.facts["characters"] * len(sides) // 2
        return TrainingText([self.key, sides], texts, size)

    def tokenise(
        self, tokenizers: TokenizerPair, max_length: int, training: bool, prefix: str | None
    ) -> tuple[Pairs, int]:
        """The rows, and how many pairs were too long: left out of `training`, or else cut."""
        has_targets = self.facts["has_targets"]
        sides = [tokenizers.source, tokenizers.target][: 1 + has_targets]
        start = tokenizers.source.encode([prefix.strip()])[0] if prefix else None

        def rows_in(folder: Path) -> Pairs:
            sizes = {"sources": id_count(tokenizers.source), "targets": id_count(tokenizers.target)}
            source, target = (Ragged(TokenFile(folder / name, sizes[name])) for name in sizes)
            references = Ragged(TokenFile(folder / "references", 256))
            if not has_targets:
                return Pairs(source, None, None)
            return Pairs(source, target, None if training else references)

        def encode(some: list[Pair]) -> list[list[np.ndarray]]:
            return [_encode(some, side, sides[side]) for side in range(len(sides))]

        def build(folder: Path) -> Facts:
            pairs, overlong = with_bar(self.pairs(), "Tokenising", len(self)), 0
            with ExitStack() as files:
                columns = [
                    column for column in vars(rows_in(folder)).values() if column is not None
                ]
                appends = [files.enter_context(column.writing()) for column in columns]
                for some, encoded in groups.tokenised(pairs, Pair.size, encode):
                    if start is not None:
                        encoded[0] = [np.append(start, i) if len(i) else i for i in encoded[0]]
                    fits = np.max([list(map(len, side)) for side in encoded], axis=0) < max_length
                    overlong += int((~fits).sum())
                    for append, side, tokenizer in zip(appends, encoded, sides, strict=False):
                        end = np.array([end_of(tokenizer)])
                        kept = compress(side, fits) if training else side
                        append([np.concatenate([ids[: max_length - 1], end]) for ids in kept])
                    if len(appends) == 3:
                        appends[2]([_reference(pair.target, tokenizers.target) for pair in some])
            return {"overlong": overlong}

        key = [self.key, [side.json for side in sides], max_length, training]
        folder, facts = self.cache.entry("pairs", [*key, prefix] if prefix else key, build)
        return rows_in(folder), facts["overlong"]


def _encode(pairs: list[Pair], side: int, tokenizer: Tokenizer) -> list[np.ndarray]:
    values = [pair.target if side else pair.source for pair in pairs]
    rows = tokenizer.encode([as_read(value) if isinstance(value, str) else "" for value in values])
    for number, ids in enumerate(values):
        if isinstance(ids, list):
            if strays := [found for found in ids if not 0 <= found < tokenizer.vocab_size]:
                raise UserError(
                    f"{pairs[number].place} holds the id {strays[0]}, which is not in its "
                    "vocabulary; check the vocabulary, and take out any padding."
                )
            ids = _without_end(ids, tokenizer)
            if side and tokenizer.end_id in ids:
                raise UserError(
                    f"{pairs[number].place} has the end token, {tokenizer.end_id}, inside its "
                    "target; take it out, with any padding after it."
                )
            rows[number] = np.array(ids, dtype=np.int64)
    return rows


def _without_end(ids: list[int], tokenizer: Tokenizer) -> list[int]:
    """Ids that were made elsewhere often have it already."""
    return ids[:-1] if ids and ids[-1] == tokenizer.end_id else ids


def _reference(target: Text | None, tokenizer: Tokenizer) -> np.ndarray:
    if not isinstance(target, str):
        target = tokenizer.decode(_without_end(target or [], tokenizer))
    return np.frombuffer(f"{target}\n".encode(), np.uint8)


def _bare(text: Text | None) -> Text | None:
    return text.strip() if isinstance(text, str) else text
