"""Make splits of what the user's code returned, or say why that cannot be done."""

from collections.abc import Mapping, Sized
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from samestep.data.contracts import SPLITS
from samestep.data.custom.collate import padded
from samestep.data.custom.generators import Generators
from samestep.data.custom.hashing import value_hash
from samestep.data.custom.iterable import OwnStream, state_of
from samestep.data.custom.rows import Collate, OwnRows, collated
from samestep.errors import UserError

_OTHER_NAMES = {"valid": ("validation", "val", "dev", "eval")}
_SAMPLED, _COLLATED = 100, 4  # rows of each split: for the fingerprint, and to try `collate`
_NEIGHBOURS, _SHARED = 20, 6  # pairs of rows that are compared, and values that make an overlap
_MOST_KEPT = 1_000_000  # rows of a held-out iterable
_OVERLAP = (
    "The rows overlap, as windows of one text do, so held-out rows would be trained on; "
    "give the data set a `split` parameter, or pass valid= and set data.splits.test=null."
)


def chosen(datasets: Mapping[str, Any], names: Mapping[str, str | None]) -> dict[str, Any]:
    """Of a dictionary such as a `DatasetDict`. A split that has its own name may be absent."""
    if any(isinstance(each, IterableDataset) for each in datasets.values()):
        raise UserError(
            "The data is a dictionary of iterables; name a class or function that takes `split`, "
            "and returns the iterable for that one."
        )
    found = {}
    for split, name in names.items():
        others = _OTHER_NAMES.get(split, ()) if name == split else ()
        if key := next((key for key in (name, *others) if key in datasets), None):
            found[split] = datasets[key]
        elif name not in (split, None) or split == "train":
            raise UserError(
                f"The data has no split {name!r}; set data.splits.{split} to one of "
                f"{', '.join(map(str, datasets))}."
            )
    return found


def wrapped(dataset: Any, split: str, collate: Collate | None) -> OwnRows | OwnStream:
    collate = collate or inherited(dataset, "collate_fn") or padded
    if isinstance(dataset, IterableDataset):
        stream = OwnStream(dataset, collate, state_of(dataset))
        if split == "train":
            return stream
        if len(dataset := _first_rows(stream, _MOST_KEPT + 1, SPLITS.index(split))) > _MOST_KEPT:
            raise UserError(
                f"The {split} iterable has over {_MOST_KEPT:,} rows; let it end sooner."
            )
    indexed = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    if not indexed or isinstance(dataset, str | bytes | Mapping) or hasattr(dataset, "iloc"):
        raise UserError(
            f"The {split} data has the type {type(dataset).__name__}; give a Dataset with __len__ "
            "and __getitem__, an IterableDataset, or a Hugging Face Dataset or DatasetDict."
        )
    if not len(dataset):
        advice = "check it" if split == "train" else "return None for a split that is not there"
        raise UserError(f"The {split} data set has no rows; {advice}.")
    return OwnRows(dataset, collate, split, np.arange(len(dataset)))


def inherited(dataset: Any, name: str) -> Any:
    """Its own attribute, or that of the one that it wraps, as torch's `Subset` does."""
    inner = getattr(dataset, "dataset", None)
    return getattr(dataset, name, None) or (None if inner is None else inherited(inner, name))


def hold_out(train: OwnRows, counts: Mapping[str, int]) -> dict[str, OwnRows]:
    """The rest, and about so many rows for each split. Equal rows stay together."""
    if _slides(train):
        raise UserError(_OVERLAP)
    _, groups, sizes = np.unique(train.hashes(), return_inverse=True, return_counts=True)
    if len(sizes) == 1 < len(train):  # each row is a window at a random place
        raise UserError(_OVERLAP)
    free, splits = np.ones(len(sizes), bool), {}
    for split, count in counts.items():
        fitting = np.flatnonzero(free & (sizes <= count))
        taken = fitting[sizes[fitting].cumsum() <= count]
        if 0 < len(taken) < free.sum():
            free[taken] = False
            splits[split] = replace(
                train, split=split, indices=np.flatnonzero(np.isin(groups, taken))
            )
    return splits | {"train": replace(train, indices=np.flatnonzero(free[groups]))}


def _slides(rows: OwnRows) -> bool:
    """Whether most rows begin with the end of the row before them."""
    keys = rows.keys(0, 0)
    starts = np.unique(np.linspace(0, max(0, len(rows) - 2), _NEIGHBOURS).astype(int))
    twos = ([_first_sequence(row) for row in rows.fetch(keys[at : at + 2])] for at in starts)
    return 2 * sum(_continues(*two) for two in twos if len(two) == 2) > len(starts)


def _continues(first: list[Any], second: list[Any]) -> bool:
    shifts = range(1, len(first) - _SHARED + 1)
    return any(first[at] in second[:1] and first[at:] == second[: len(first) - at] for at in shifts)


def _first_sequence(row: Any) -> list[Any]:
    if isinstance(row, Mapping | tuple):
        fields = map(_first_sequence, row.values() if isinstance(row, Mapping) else row)
        return next(filter(None, fields), [])
    values = row.tolist() if hasattr(row, "tolist") else row
    is_plain = isinstance(values, list) and all(isinstance(v, int | float) for v in values)
    return values if is_plain and len(set(values)) > 2 else []


def fingerprint(rows: OwnRows | OwnStream, split: str) -> int:
    """Of its size and some of its rows. They are read twice, to see that they can be repeated."""

    def sample(count: int = _SAMPLED) -> list[Any]:
        if isinstance(rows, OwnStream):
            return [len(found := _first_rows(rows, count, 0)), found]
        places = np.unique(np.linspace(0, len(rows) - 1, count).astype(int))
        return [rows.indices, rows.fetch(rows.keys(0, 0)[places])]

    if (first := value_hash(sample())) != value_hash(sample()):
        raise UserError(
            f"The {split} data set gives other rows each time that it is read, so no step could be "
            "repeated; draw from random, numpy.random, torch or a generator that is an attribute "
            "of it, and in an iterable, start anew in __iter__ and take the pass from set_epoch."
        )
    if not sample(1)[1]:
        raise UserError(f"The {split} data set has no rows; check it.")
    if len({value_hash(collated(rows.collate, sample(_COLLATED)[1], 0)) for _ in range(2)}) > 1:
        raise UserError(
            f"The {split} collate_fn makes another batch of the same rows each time; let it draw "
            "from random, numpy.random, torch or a generator that is an attribute of it."
        )
    return first


def _first_rows(stream: OwnStream, count: int, seed: int) -> list[Any]:
    with Generators(stream.dataset).seeded(seed):
        return list(islice(stream.start(0, stream.first_state), count))
