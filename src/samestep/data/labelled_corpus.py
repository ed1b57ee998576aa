"""Some of the rows of some labelled files, and their way through the cache to tokens."""

import json
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress
from pathlib import Path

import numpy as np

from samestep.data import groups
from samestep.data.bars import with_bar
from samestep.data.cache import Cache, Facts, text_hash
from samestep.data.corpus import TrainingText, as_read
from samestep.data.files import describe
from samestep.data.fingerprint import digest
from samestep.data.labelled import Labelled
from samestep.data.labelled_files import Example, Part
from samestep.data.labels import MOST_CLASSES, number, too_many_classes, values_of
from samestep.data.tokenizer import Tokenizer, end_of, id_count
from samestep.errors import UserError
from samestep.terminal import plural

_LEVELS = 10  # of a score, for holding out


@dataclass(frozen=True)
class LabelledCorpus:
    parts: Sequence[Part]
    cache: Cache
    hashes: np.ndarray  # of each row's texts
    codes: np.ndarray  # of each row's label, as a place in `labels`
    chosen: np.ndarray  # whether each row belongs
    facts: Facts
    copy: Path  # of all rows

    @classmethod
    def read(cls, parts: Sequence[Part], cache: Cache, classifies: bool = False) -> LabelledCorpus:
        """All of the rows. Indexing them also finds any fault in the files, before other work."""

        def index(folder: Path) -> Facts:
            labels: dict[str, int] = {}
            rows, characters, first = array("Q"), 0, None
            examples = groups.copied(_examples(parts), Example.size, folder / "copy.jsonl")
            for place, texts, label in with_bar(examples, "Reading", None):
                first, bare = first or [texts, label], [text.strip() for text in texts]
                characters += sum(map(len, bare))
                rows.extend((text_hash(str(bare)), labels.setdefault(label, len(labels))))
                if classifies and len(labels) > MOST_CLASSES and label and number(label) is None:
                    raise too_many_classes(f"{place} has the label {label[:40]!r}, and there")
            np.save(folder / "rows.npy", np.frombuffer(rows, np.uint64).reshape(-1, 2))
            return {"characters": characters, "first": first, "labels": list(labels)}

        folder, facts = cache.entry("index", key_of(parts, cache), index)
        hashes, codes = np.load(folder / "rows.npy").T
        codes, chosen = codes.astype(np.int64), np.ones(len(codes), bool)
        return cls(parts, cache, hashes, codes, chosen, facts, folder / "copy.jsonl")

    def __len__(self) -> int:
        return int(self.chosen.sum())

    @property
    def files(self) -> list[Path]:
        return [part.file for part in self.parts]

    @property
    def labels(self) -> list[str]:
        """The different labels of the files, "" among them if any row has none."""
        return self.facts["labels"]

    @property
    def key(self) -> list[object]:
        return [key_of(self.parts, self.cache), digest(np.packbits(self.chosen).tobytes().hex())]

    def examples(self) -> Iterator[Example]:
        return map(Example._make, compress(groups.read_copy(self.copy), self.chosen))

    def place_of(self, label: str) -> str:
        return next(example.place for example in _examples(self.parts) if example.label == label)

    def describe_first(self) -> str:
        texts, label = self.facts["first"]
        shown = " and ".join(repr(text[:80]) for text in texts)
        return f"The first row: {shown}{f' -> {label!r}' if label else ''}"

    def describe_as(self, split: str, train: LabelledCorpus, unlabelled: bool = False) -> list[str]:
        """For the log: these rows, and how many of them have texts that `train` has too."""
        own = split == "train" or self.files != train.files
        where = describe(self.files) if own else "held out from the training rows"
        kind = plural(len(self), "row") + " without labels" * unlabelled
        lines = [f"{split:<5} {len(self):>11,} {kind}  {where}"]
        seen = int(np.isin(self.hashes[self.chosen], train.hashes[train.chosen]).sum())
        if split != "train" and seen:
            have = plural(seen, "has", "have")
            lines.append(f"{seen:,} of those {have} text that is also trained on.")
        return lines

    def values(self, classes: Sequence[str] | None) -> np.ndarray:
        """Of these rows' labels; see `values_of`."""
        if "" in self.labels:
            raise UserError(
                f"{self.place_of('')} has no label; give it one or remove it. "
                "Only a test split may lack labels, and then all of them."
            )
        return np.array(values_of(self.labels, classes, self.place_of))[self.codes[self.chosen]]

    def hold_out(
        self, count: int, classes: Sequence[str] | None, split: str
    ) -> tuple[LabelledCorpus, LabelledCorpus]:
        """The rest, and about `count` rows taken evenly from all classes, or all levels of a score.

        Rows with equal texts stay together, and each class keeps a row. Test takes the lowest
        hashes of each class and valid the highest, so a table that grows keeps nearly its splits.
        """
        hashes = self.hashes[self.chosen]
        strata = self.values(classes) if any(self.labels) else np.zeros(len(hashes))
        if not classes:
            strata = np.digitize(strata, np.quantile(strata, np.arange(1, _LEVELS) / _LEVELS))
        order = np.lexsort([hashes if split == "test" else ~hashes, strata])
        strata, hashes = strata[order], hashes[order]
        _, starts, members = np.unique(strata, return_index=True, return_counts=True)
        # How far into its class each row is. A phase gives a small class its fair chance.
        phases = np.repeat(hashes[starts] % 1024 + 0.5, members) / 1024
        depths = (np.arange(len(order)) - starts.repeat(members) + phases) / members.repeat(members)
        kept = hashes[starts + members - 1] if classes else hashes[depths.argmax()]
        texts, firsts, sizes = np.unique(hashes, return_index=True, return_counts=True)
        free = np.flatnonzero(~np.isin(texts, kept) & (sizes <= max(count, int(sizes.min()))))
        free = free[np.argsort(depths[firsts[free]], kind="stable")]
        taken = free[sizes[free].cumsum() - sizes[free] < count]
        held = self.chosen & np.isin(self.hashes, texts[taken])
        return replace(self, chosen=self.chosen & ~held), replace(self, chosen=held)

    def has_lone_first_label(self) -> bool:
        """Whether the first row's label, and no other, is found only once."""
        counts = np.bincount(self.codes)
        return bool(len(counts) > 2 and counts[0] == 1 and counts[1:].min() > 2)

    def training_text(self) -> TrainingText:
        texts = (as_read(text) for example in self.examples() for text in example.texts)
        return TrainingText(self.key, texts, self.facts["characters"])

    def tokenise(
        self, tokenizer: Tokenizer, classes: Sequence[str] | None, max_length: int, training: bool
    ) -> tuple[Labelled, int]:
        """The rows, and how many of them were cut to `max_length`."""
        has_labels = any(self.labels)

        def encode(some: list[Example]) -> list[tuple[np.ndarray, int, bool]]:
            return list(framed([example.texts for example in some], tokenizer, max_length))

        def build(folder: Path) -> Facts:
            rows = Labelled(folder, id_count(tokenizer), has_labels, None)
            if has_labels:
                np.save(folder / "labels.npy", self.values(classes))
            examples, starts, cut = with_bar(self.examples(), "Tokenising", len(self)), [], 0
            with rows.ids.writing() as add_ids, rows.records.writing() as add_records:
                for some, made in groups.tokenised(examples, Example.size, encode):
                    ids, seconds, overlong = zip(*made, strict=True)
                    add_ids(ids)
                    starts.append(np.array(seconds, np.int32))
                    cut += sum(overlong)
                    if not training:
                        records = (json.dumps(example.texts).encode() for example in some)
                        add_records([np.frombuffer(record, np.uint8) for record in records])
            np.save(folder / "second_starts.npy", np.concatenate([np.zeros(0, np.int32), *starts]))
            return {"cut": cut}

        key = [self.key, tokenizer.json, classes, max_length, training]
        folder, facts = self.cache.entry("labelled", key, build)
        return Labelled(folder, id_count(tokenizer), has_labels, None), facts["cut"]


def marks_of(tokenizer: Tokenizer, texts: int) -> list[list[int]]:
    """The ids before, between and after so many texts: its own, or else an end after each."""
    return tokenizer.marks_around(texts) or [[], *[[end_of(tokenizer)]] * texts]


def framed(
    rows: list[list[str]], tokenizer: Tokenizer, max_length: int
) -> Iterator[tuple[np.ndarray, int, bool]]:
    """Each row's ids between the tokenizer's marks, its second text's start, and if it was cut."""
    count = len(rows[0])
    marks = marks_of(tokenizer, count)
    before, *afters = (np.array(ids, np.int64) for ids in marks)
    if (room := max_length - sum(map(len, marks))) < count:
        raise UserError(f"data.max_length={max_length} leaves no room for text; raise it.")
    sides = [tokenizer.encode([as_read(texts[side]) for texts in rows]) for side in range(count)]
    for texts in zip(*sides, strict=True):
        lengths = list(map(len, texts))
        kept = _longest_first(lengths, room)
        pieces = [before]
        for ids, length, after in zip(texts, kept, afters, strict=True):
            pieces += [ids[:length], after]
        yield np.concatenate(pieces), len(before) + kept[0] + len(afters[0]), kept != lengths


def _longest_first(lengths: list[int], room: int) -> list[int]:
    """The tokens that each text keeps. The longer one is cut first, as BERT's tokenizers do."""
    if sum(lengths) <= room or len(lengths) == 1:
        return [min(length, room) for length in lengths]
    shorter = min(*lengths, room // 2)
    return [shorter, room - shorter] if lengths[0] <= lengths[1] else [room - shorter, shorter]


def _examples(parts: Sequence[Part]) -> Iterator[Example]:
    return chain.from_iterable(part.read() for part in parts)


def key_of(parts: Sequence[Part], cache: Cache) -> list[object]:
    return [part.build_cache_key(cache) for part in parts]
