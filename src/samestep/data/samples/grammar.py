"""Sentences of a small grammar, half of them with a fault that no single word gives away."""

import random
from collections.abc import Sequence
from pathlib import Path

from samestep.data.cache import Cache

_SENTENCES, _HELD_OUT = 6000, 300
_NOUNS = ["cat", "dog", "king", "farmer", "bird", "teacher", "horse", "sailor", "doctor", "girl"]
_ADJECTIVES = ["old", "small", "quiet", "clever", "tired", "proud"]
_VERBS = ["see", "like", "follow", "greet", "help", "hear", "call", "paint"]
_FAULTS = ["none", "none", "agreement", "word order"]


def _sentences() -> list[tuple[str, str]]:
    """All different, each with its fault."""
    draw = random.Random(0).random  # the one method whose draws are the same in every Python

    def pick(options: Sequence[str]) -> str:
        return options[int(draw() * len(options))]

    def phrase(ending: str, backwards: bool) -> str:
        words = [pick(_ADJECTIVES), pick(_NOUNS) + ending]
        return " ".join(["the", *(reversed(words) if backwards else words)])

    found: dict[str, str] = {}
    while len(found) < _SENTENCES:
        fault, plural, first = pick(_FAULTS), draw() < 0.5, draw() < 0.5
        subject = phrase("s" * plural, fault == "word order" and first)
        verb = pick(_VERBS) + "s" * (plural == (fault == "agreement"))
        thing = phrase("s" * (draw() < 0.5), fault == "word order" and not first)
        found[f"{subject} {verb} {thing}.".capitalize()] = fault
    return list(found.items())


def faults_file(cache: Cache) -> Path:
    rows = [f"{text},{fault}\n" for text, fault in _sentences()]
    return cache.sample({"faults.csv": "".join(["text,label\n", *rows])}) / "faults.csv"


def cola_folder(cache: Cache) -> Path:
    sentences = _sentences()
    rows = [f"sample\t{int(fault == 'none')}\t\t{text}\n" for text, fault in sentences[_HELD_OUT:]]
    hidden = [f"{number}\t{text}\n" for number, (text, _) in enumerate(sentences[:_HELD_OUT])]
    files = {"train.tsv": rows[_HELD_OUT:], "dev.tsv": rows[:_HELD_OUT]}
    files["test.tsv"] = ["index\tsentence\n", *hidden]
    return cache.sample({name: "".join(lines) for name, lines in files.items()})
