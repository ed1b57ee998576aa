"""What a `data=` option gives to the rest of the framework."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

import numpy as np

from samestep.data.cache import Cache
from samestep.data.corpus import TrainingText
from samestep.data.labelled_files import Example
from samestep.data.tokenizer import Tokenizers
from samestep.settings import TokenizerSettings
from samestep.terminal import counted, plural

SPLITS = ("train", "valid", "test")


class Rows(Protocol):
    """One split, with random access. It is sent to loader workers, so it must pickle small.

    For the samplers that read them, it may also have `text_numbers(keys)` and `classes(keys)`.
    """

    def keys(self, seed: int, epoch: int) -> np.ndarray:
        """One entry for each row of this epoch, which says where `gather` finds that row."""

    def lengths(self, keys: np.ndarray) -> np.ndarray:
        """The tokens of those rows, (rows, sides). A batch pads each side to its own longest."""

    def gather(self, keys: np.ndarray) -> Any:
        """The batch for some entries of `keys`, as named arrays of shape (batch, ...)."""


@dataclass(frozen=True)
class Data:
    """A source's files, tokenised and split."""

    # The `Rows` of "train", and of whichever of "valid", "test" and others exist. "train" may be a
    # `Stream` or a `Mixture` instead. The others of a mixture are named as in "valid/news".
    splits: Mapping[str, Any]
    tokenizer: Tokenizers | None  # None for token ids whose text is unknown
    task_args: dict[str, Any]  # what the task is built from; saved with every checkpoint
    recipe: dict[str, Any]  # values for the keys that the configuration leaves null
    fingerprint: str  # changes when any split does
    files: Mapping[Path, str]  # the hash of each file read, to say which one changed
    notes: list[str]  # what was read, for the log
    # By split, the share of rows or texts that are longer than `data.max_length`.
    too_long: Mapping[str, float] = field(default_factory=dict)


class Given(NamedTuple):
    """Objects that a Python program hands to `data=custom`, in place of their names."""

    datasets: Mapping[str, Any] | None = None  # by split
    collate_fn: Callable[[list[Any]], Any] | None = None


class Source(Protocol):
    """The `_target_` of a file in conf/data. It is built from that file's keys."""

    def prepare(self, tokenizer: TokenizerSettings | Tokenizers, cache: Cache) -> Data:
        """Read the files, with a tokenizer to fit or with the finished one of an earlier run."""

    def prepare_input(self, path: Path, tokenizer: Tokenizers | None, cache: Cache) -> Rows:
        """All of `path` as one held-out split."""


@runtime_checkable
class PredictionSource(Protocol):
    """A `Source` whose task makes a prediction for each row."""

    encoding: str
    max_length: int

    @property
    def texts_in_a_row(self) -> int: ...

    def read_input(self, path: Path) -> Iterator[Example]:
        """A row with no target for each line or record."""

    def prepare_texts(
        self, path: Path, tokenizer: Tokenizers | None, cache: Cache
    ) -> tuple[Rows, int]:
        """From JSON Lines with `text` and perhaps `text_pair`; and how many rows were cut."""


@runtime_checkable
class MixableSource(Source, Protocol):
    """A `Source` that can share its tokenizer and its model with others of its task."""

    def training_text(self, cache: Cache) -> TrainingText: ...

    def together(self, parts: Sequence[Data]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The `task_args` and the `recipe` for all of these."""

    def held_out_rows(self, path: Path | None, cache: Cache) -> list[int]:
        """A hash of each row of `path`, or else of its held-out splits. Running text has none."""

    def without(self, rows: Sequence[int]) -> Self:
        """The source that does not train on the rows with these hashes."""


def in_order[T](splits: Mapping[str, T]) -> dict[str, T]:
    return {name: splits[name] for name in SPLITS if name in splits}


def by_split[T](named: Mapping[str, T]) -> dict[str, dict[str, T]]:
    """What belongs to the held-out splits, by split and source. Outside a mixture that is ""."""
    splits: dict[str, dict[str, T]] = {}
    for name, value in named.items():
        split, _, source = name.partition("/")
        if split != "train":
            splits.setdefault(split, {})[source] = value
    return splits


def size_note(split: str, count: int, kind: str, where: str, width: int = 11) -> str:
    """A split's line in the log. `kind` is what was counted, in the singular."""
    return f"{split:<5} {count:>{width},} {plural(count, kind)}  {where}"


def cut_note(count: int, where: str, max_length: int, kind: str = "row") -> str:
    return (
        f"{counted(count, kind)} of {where} {plural(count, 'is', 'are')} longer than "
        f"data.max_length, so the model reads only {max_length} of "
        f"{plural(count, 'its', 'their')} tokens."
    )
