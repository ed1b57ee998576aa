"""Work on a long run of texts in groups of bounded size, and keep every core busy with them."""

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import Any

CHARACTERS, _MOST_ITEMS = 1_000_000, 5000  # that are tokenised at once
_AT_ONCE = 2  # groups. While one is in Python's hands, the tokenizer's threads have the other


def grouped[T](
    items: Iterable[T], size: Callable[[T], int], enough: int, most_items: int
) -> Iterator[list[T]]:
    group, total = [], 0
    for item in items:
        group.append(item)
        total += size(item)
        if total >= enough or len(group) == most_items:
            yield group
            group, total = [], 0
    if group:
        yield group


def tokenised[T, U](
    items: Iterable[T], size: Callable[[T], int], encode: Callable[[list[T]], U]
) -> Iterator[tuple[list[T], U]]:
    """Each group, in order, and what `encode` makes of it. The next ones are read meanwhile."""
    begun: deque[tuple[list[T], Future[U]]] = deque()
    with ThreadPoolExecutor(_AT_ONCE) as threads:
        for group in grouped(items, size, CHARACTERS, _MOST_ITEMS):
            begun.append((group, threads.submit(encode, group)))
            if len(begun) > _AT_ONCE:
                first, coming = begun.popleft()
                yield first, coming.result()
        yield from ((group, coming.result()) for group, coming in begun)


def copied[T](rows: Iterable[T], size: Callable[[T], int], copy: Path) -> Iterator[T]:
    """The rows, which it also writes down. `read_copy` is several times as fast as their files."""
    with copy.open("w") as file:
        for group in grouped(rows, size, CHARACTERS, _MOST_ITEMS):
            print(json.dumps(group), file=file)
            yield from group


def read_copy(copy: Path) -> Iterator[list[Any]]:
    with copy.open() as file:
        yield from chain.from_iterable(map(json.loads, file))
