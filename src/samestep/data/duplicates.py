"""Move rows between batches until no two rows of a batch share a text.

`texts`, (rows, columns), has a small number for each text. After a shuffle few rows clash, so all
are checked at once, and only those few are moved one by one.
"""

from functools import cache
from itertools import count, islice

import numpy as np

_TRIES = 64  # batches that a row is offered to; the bound keeps the time linear


def most_rows_of_a_text(texts: np.ndarray) -> int:
    """A row that has a text twice counts once."""
    counted = [
        column[(texts[:, :number] != column[:, None]).all(1)]
        for number, column in enumerate(texts.T)
    ]
    return int(np.bincount(np.concatenate(counted)).max())


def separate(
    rows: np.ndarray, bounds: np.ndarray, texts: np.ndarray, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The rows after trading places, and which of them still clash with others of their batch."""
    rows, sizes = rows.copy(), np.diff(bounds)
    batch_of = np.arange(len(sizes)).repeat(sizes)
    clashes = _clashes(texts[rows], batch_of, bounds)
    starts, counts = bounds.tolist(), sizes.tolist()

    @cache
    def held_by(batch: int) -> set[int]:
        places = slice(starts[batch], starts[batch + 1])
        return set(texts[rows[places][~clashes[places]]].ravel().tolist())

    # One sweep over the batches serves all rows, so it finds the last gaps for a common text too.
    offers = (
        (batch, starts[batch] + int(draw * counts[batch]))
        for _ in count()
        for batch, draw in enumerate(random.random(len(counts)).tolist())
    )
    for place in np.flatnonzero(clashes).tolist():
        home, mine = held_by(int(batch_of[place])), set(texts[rows[place]].tolist())
        if mine.isdisjoint(home):  # its rival has left since
            home |= mine
            clashes[place] = False
            continue
        for batch, other in islice(offers, _TRIES):
            theirs = set(texts[rows[other]].tolist())
            if clashes[other] or not theirs.isdisjoint(home):
                continue
            if (away := held_by(batch)).isdisjoint(mine - theirs):
                away -= theirs
                away |= mine
                home |= theirs
                rows[place], rows[other], clashes[place] = rows[other], rows[place], False
                break
    return rows, clashes


def _clashes(texts: np.ndarray, batch_of: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Whether an earlier row of the same batch has one of each row's texts."""
    slots, width, kinds = (
        np.arange(len(texts)) - bounds[batch_of],
        np.diff(bounds).max(),
        texts.max() + 1,
    )
    # One number for (batch, text, slot), since numbers sort much faster than indices do.
    entries = np.sort(((batch_of[:, None] * kinds + texts) * width + slots[:, None]).ravel())
    groups = entries // width
    later = entries[1:][(groups[1:] == groups[:-1]) & (entries[1:] != entries[:-1])]
    clashes = np.zeros(len(texts), bool)
    clashes[bounds[later // width // kinds] + later % width] = True
    return clashes
