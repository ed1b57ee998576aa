"""`data=custom`: a data set that the user's own class or function builds."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from pydantic import PositiveInt, PrivateAttr

from samestep import own_code
from samestep.data import text
from samestep.data.cache import Cache, text_hash
from samestep.data.contracts import SPLITS, Data, Given, in_order, size_note
from samestep.data.corpus import TextCorpus, TrainingText
from samestep.data.custom import splits as making
from samestep.data.custom.generators import Generators
from samestep.data.custom.iterable import OwnStream
from samestep.data.custom.rows import Collate, OwnRows
from samestep.data.files import expand
from samestep.data.fingerprint import digest
from samestep.data.sources.splits import HeldOutKeys, too_few_note
from samestep.data.tokenizer import Tokenizer, Tokenizers, one_tokenizer
from samestep.errors import UserError
from samestep.settings import Encoding, Settings, TokenizerSettings

_OF_HUGGING_FACE = ("datasets.load", "datasets.arrow_dataset", "datasets.dataset_dict")
_ROWS_A_STEP, _EPOCHS, _FEWEST_STEPS = 32, 3, 200


class SplitNames(Settings):
    train: str
    valid: str | None
    test: str | None


class CustomSource(HeldOutKeys):
    """The keys of conf/data/custom.yaml."""

    dataset: dict[str, Any]
    path: str | None
    collate_fn: str | None
    splits: SplitNames
    tokenizer_text: str | None
    encoding: Encoding
    vocab_size: PositiveInt | None

    _given: Given = PrivateAttr(default=Given())

    def with_objects(self, given: Given) -> Self:
        source = self.model_copy()
        source._given = given
        return source

    def prepare(self, tokenizer: TokenizerSettings | Tokenizers, cache: Cache) -> Data:
        ready = self._tokenizer(tokenizer, cache)
        if self.path and Path(self.path).is_file():
            cache.content_hash(Path(self.path))
        datasets, unread = self._datasets(ready)
        splits = {name: self._rows(each, name, ready) for name, each in datasets.items()}
        splits, notes = self._with_held_out(splits, ready)
        train = splits["train"]
        for name, rows in splits.items():
            origin = type(datasets[name]).__name__ if name in datasets else "held out from train"
            if isinstance(rows, OwnRows):
                notes.append(size_note(name, len(rows), "row", origin))
            else:
                notes.append(f"{name:<5} as a stream  {origin}")
        marks = {name: making.fingerprint(rows, name) for name, rows in splits.items()}
        if twin := next((s for s in marks if s != "train" and marks[s] == marks["train"]), None):
            raise UserError(f"The {twin} data set has the rows of train; give each split its own.")
        if unread:
            notes.append(f"Not read: {', '.join(unread)}. data.splits chooses the splits.")
        return Data(
            splits=splits,
            tokenizer=ready,
            task_args=self._task_args(datasets["train"]),
            recipe=_recipe(train),
            fingerprint=digest([marks, sorted(cache.hashes.values())]),
            files=dict(cache.hashes),
            notes=notes,
        )

    def prepare_input(self, path: Path, tokenizer: Tokenizers | None, cache: Cache) -> OwnRows:
        if self.path is None:
            raise UserError("input takes the place of data.path, which this run does not have.")
        ready = one_tokenizer(tokenizer) if tokenizer else None
        built = self._build(str(path), self.splits.test or self.splits.valid or "test", ready)
        if isinstance(built, Mapping):
            built = making.chosen(built, {"test": self.splits.test}).get("test")
        rows = self._rows(built, "test", ready)
        assert isinstance(rows, OwnRows)
        return rows

    def _tokenizer(self, asked: TokenizerSettings | Tokenizers, cache: Cache) -> Tokenizer | None:
        """None if it would have to be fitted, and there is no text for that."""
        if not isinstance(asked, TokenizerSettings):
            return one_tokenizer(asked)
        if self.tokenizer_text:
            files = expand(Path(self.tokenizer_text), "data.tokenizer_text", text.FORMATS)[0]
            fitting = Cache(cache.root)  # a run that continues has its tokenizer, and reads no text
            corpus = TextCorpus.read(files, None, self.encoding, fitting)
            return corpus.training_text().tokenizer(asked, fitting)
        needs_no_text = asked.name or asked.kind == "byte"
        return TrainingText([], [], 0).tokenizer(asked, cache) if needs_no_text else None

    def _datasets(self, tokenizer: Tokenizer | None) -> tuple[dict[str, Any], list[str]]:
        """By split; and the names of those in a dictionary that are not used."""
        path, names, unread = self.path, self.splits.model_dump(), []
        if self._given.datasets:
            found = dict(self._given.datasets)
        elif self._takes_split():
            found = {s: self._build(path, name, tokenizer) for s, name in names.items() if name}
        else:
            found = {"train": self._build(path, "", tokenizer)}
        if isinstance(whole := found["train"], Mapping):
            found = making.chosen(whole, names) | {s: found[s] for s in found if s != "train"}
            unread = [str(k) for k in whole if all(whole[k] is not d for d in found.values())]
        return {s: found[s] for s in SPLITS if found.get(s) is not None or s == "train"}, unread

    def _target(self) -> Any:
        if not (name := self.dataset.get("_target_")):
            raise UserError(
                "data=custom has no data set; add data.dataset._target_=module.Class, "
                "or in Python pass it as train=."
            )
        return own_code.find(name, "data.dataset._target_")

    def _takes_split(self) -> bool:
        """The loaders of Hugging Face's `datasets` give all splits at once, under their names."""
        target = self._target()
        return "split" in own_code.parameters(target) and target.__module__ not in _OF_HUGGING_FACE

    def _build(self, path: str | None, split: str, tokenizer: Tokenizer | None) -> Any:
        target = self._target()
        values = {key: value for key, value in self.dataset.items() if key != "_target_"}
        if self._takes_split() and "split" in values:
            raise UserError(
                "data.dataset.split would give every split the same rows; leave it out."
            )
        values = _wanted(target, split if self._takes_split() else None, tokenizer) | values
        if path is not None:
            if not Path(path).exists() and not any(mark in path for mark in "*?["):
                raise UserError(f"data.path={path} does not exist; check it.")
            names = [n for n in own_code.parameters(target) if n not in ("split", "tokenizer")]
            values["path" if "path" in names or not names else names[0]] = path
        with Generators().seeded(text_hash(split)):
            return own_code.call(target, "data.dataset", **values)

    def _rows(self, dataset: Any, split: str, tokenizer: Tokenizer | None) -> OwnRows | OwnStream:
        return making.wrapped(dataset, split, self._collate(split, tokenizer))

    def _collate(self, split: str, tokenizer: Tokenizer | None) -> Collate | None:
        if self._given.collate_fn or not self.collate_fn:
            return self._given.collate_fn
        target = own_code.find(self.collate_fn, "data.collate_fn")
        wanted = _wanted(target, split, tokenizer)
        if isinstance(target, type):
            return own_code.call(target, "data.collate_fn", **wanted)
        return partial(target, **wanted)

    def _with_held_out(
        self, splits: dict[str, Any], tokenizer: Tokenizer | None
    ) -> tuple[dict[str, Any], list[str]]:
        """A class that is given the split has said which there are, unless a fraction is set."""
        train, names = splits["train"], self.splits.model_dump()
        has_said = isinstance(train, OwnStream) or (
            not self._given.datasets and self._takes_split()
        )
        shares = self.shares_to_hold_out(splits)
        wanted = [s for s, share in shares.items() if share or (names[s] and not has_said)]
        if not wanted:
            return splits, []
        if isinstance(train, OwnStream):
            raise UserError(f"An iterable cannot be split; leave out data.{wanted[0]}_fraction.")
        counts = self.rows_to_hold_out(splits, len(train))
        for split, rows in making.hold_out(train, {s: counts[s] for s in wanted}).items():
            splits[split] = replace(rows, collate=self._collate(split, tokenizer) or rows.collate)
        notes = [too_few_note("rows", s) for s in wanted if s not in splits]
        return in_order(splits), notes

    def _task_args(self, dataset: Any) -> dict[str, Any]:
        args = {"vocab_size": self.vocab_size} if self.vocab_size else {}
        try:  # as a checkpoint will have them
            return json.loads(json.dumps(dict(making.inherited(dataset, "task_args") or {}) | args))
        except (TypeError, ValueError) as error:
            raise UserError(
                f"The data set's task_args are saved as JSON ({error}); use plain values."
            ) from error


def _wanted(
    target: Callable[..., Any], split: str | None, tokenizer: Tokenizer | None
) -> dict[str, Any]:
    """The split and the tokenizer, if `target` has parameters of those names."""
    names = own_code.parameters(target)
    if "tokenizer" in names and tokenizer is None:
        raise UserError(
            f"{target.__name__} takes a tokenizer; name training text to fit one on with "
            "data.tokenizer_text=FILE, or choose tokenizer=byte or tokenizer=pretrained."
        )
    given = {"split": split, "tokenizer": tokenizer}
    return {name: value for name, value in given.items() if name in names and value}


def _recipe(train: OwnRows | OwnStream) -> dict[str, Any]:
    recipe = {
        "model": "tiny",
        "model.dropout": 0.1,
        "optim.weight_decay": 0.1,
        "loader.batch_size": _ROWS_A_STEP,
    }
    if isinstance(train, OwnStream):
        return recipe | {"sampler": "sequential"}
    steps = -(-len(train) // _ROWS_A_STEP)
    return recipe | {"trainer.max_epochs": max(_EPOCHS, _FEWEST_STEPS // steps)}
