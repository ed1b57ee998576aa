"""The random generators that a data set may draw from: the three global ones, and its own."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

_APART = 0x9E3779B1  # numpy and torch would draw the same numbers from one seed


class _Generator(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]
    seed: Callable[[int], object]


class Generators:
    def __init__(self, *owners: object) -> None:
        """With those that are attributes of `owners`, or of a data set that one of them wraps."""
        self._owners, self._held = owners, list(_attributes(owners))
        found = [random, np.random, torch.default_generator, *self._held]
        self._all = [each for each in map(_handle, found) if each]

    def __len__(self) -> int:
        return len(self._all)

    def lacks_some(self) -> bool:
        """Whether an owner has made a generator since."""
        held = set(map(id, self._held))
        return any(id(each) not in held and _handle(each) for each in _attributes(self._owners))

    def seed(self, seed: int, numbers: Iterable[int] | None = None) -> None:
        for number in range(len(self)) if numbers is None else numbers:
            self._all[number].seed((seed + number * _APART) % 2**32)

    @contextmanager
    def borrowed(self) -> Iterator[Callable[[], set[int]]]:
        """Leaves them as they were. Gives a function that says which have been used so far."""
        before = [each.get() for each in self._all]
        try:
            yield lambda: {n for n, g in enumerate(self._all) if not _same(g.get(), before[n])}
        finally:
            for each, state in zip(self._all, before, strict=True):
                each.set(state)

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        with self.borrowed():
            self.seed(seed)
            yield


def _attributes(owners: Iterable[object]) -> Iterator[object]:
    for owner in owners:
        owner = getattr(owner, "__self__", owner)  # of a method
        for name, value in getattr(owner, "__dict__", {}).items():
            if name in ("dataset", "datasets"):  # as in torch's `Subset` and `ConcatDataset`
                yield from _attributes(value if name == "datasets" else [value])
            elif value is not random and value is not np.random:
                yield value


def _handle(it: Any) -> _Generator | None:
    if it is random or type(it) is random.Random:
        return _Generator(it.getstate, it.setstate, it.seed)
    if it is np.random or isinstance(it, np.random.RandomState):
        return _Generator(it.get_state, it.set_state, it.seed)
    if isinstance(it, torch.Generator):
        return _Generator(it.get_state, it.set_state, it.manual_seed)
    if isinstance(it, np.random.Generator):
        bits = it.bit_generator
        put = partial(setattr, bits, "state")
        return _Generator(lambda: bits.state, put, lambda seed: put(type(bits)(seed).state))
    return None


def _same(state: Any, other: Any) -> bool:
    if isinstance(state, torch.Tensor | np.ndarray):
        return np.array_equal(state, other)
    if isinstance(state, dict):
        return all(_same(value, other[name]) for name, value in state.items())
    if isinstance(state, tuple) and isinstance(state[0], str):  # numpy's, with an array in it
        return all(map(_same, state, other, strict=True))
    return bool(state == other)
