"""Progress bars. They show on a terminal, by default once the work has taken a second."""

import threading
from collections.abc import Iterable, Iterator
from typing import Any

from tqdm import tqdm


class Bar(tqdm):  # type: ignore[type-arg]
    _lock = threading.RLock()  # tqdm's own is shared between processes, and starts one to track it

    def __init__(self, *arguments: Any, **options: Any) -> None:
        options = {"delay": 1, "leave": False, "disable": None} | options
        super().__init__(*arguments, **options)


def with_bar[T](rows: Iterable[T], label: str, total: int | None) -> Iterator[T]:
    yield from Bar(rows, label, total, unit="row", unit_scale=True)


def with_character_bar(pieces: Iterable[str], label: str, total: int | None) -> Iterator[str]:
    with Bar(desc=label, total=total, unit="char", unit_scale=True) as bar:
        for piece in pieces:
            bar.update(len(piece))
            yield piece
