"""Sentences that say the same in other words. Two paraphrases share no word that matters."""

import random
from pathlib import Path

from samestep.data.cache import Cache

_ROWS = 1500  # of 1,764 meanings
_MEANINGS = [
    [pair.split("/") for pair in slot.split()]
    for slot in (
        "big/large small/little quick/fast quiet/silent happy/glad sad/unhappy clever/smart",
        "doctor/physician child/kid sailor/seaman king/monarch pupil/student cook/chef",
        "buys/purchases finds/discovers hides/conceals fixes/repairs takes/grabs wants/desires",
        "car/automobile boat/vessel gift/present sofa/couch picture/image stone/rock hat/cap",
    )
]


def sample_file(cache: Cache, loss: str) -> Path:
    """Pairs; or pairs with the number of meanings that they share; or texts with who acts."""
    draw = random.Random(0).random  # the one method whose draws are the same in every Python

    def meaning() -> list[int]:
        return [int(draw() * len(slot)) for slot in _MEANINGS]

    def sentence(meant: list[int], sides: list[bool]) -> str:
        words = (slot[m][side] for slot, m, side in zip(_MEANINGS, meant, sides, strict=True))
        return "The {} {} {} the {}.".format(*words)

    rows: dict[tuple[int, ...], str] = {}
    while len(rows) < _ROWS:
        meant, sides, share = meaning(), [draw() < 0.5 for _ in _MEANINGS], draw()
        other, label = meant, _MEANINGS[1][meant[1]][0]
        if loss in ("cosent", "cosine"):
            other = [m if draw() < share else new for m, new in zip(meant, meaning(), strict=True)]
            label = str(sum(a == b for a, b in zip(meant, other, strict=True)))
        texts = sentence(meant, sides), sentence(other, [not side for side in sides])
        rows[tuple(meant)] = ",".join([*texts, label])
    table = "\n".join(["text,text_pair,label", *rows.values(), ""])
    return cache.sample({"paraphrases.csv": table}) / "paraphrases.csv"
