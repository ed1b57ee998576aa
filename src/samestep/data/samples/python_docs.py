"""Real English that is on every machine: the language reference that `help()` shows."""

import json
from pathlib import Path
from pydoc_data.topics import topics

from samestep.data.cache import Cache


def _paragraphs() -> list[str]:
    # Topics share whole sections, and a repeat would put training text into the held-out splits.
    paragraphs = (part.strip("\n") for topic in topics.values() for part in topic.split("\n\n"))
    return list(dict.fromkeys(filter(None, paragraphs)))


def sample_shards(cache: Cache) -> list[Path]:
    """JSON Lines, with a few paragraphs in each record."""
    paragraphs = _paragraphs()
    documents = ("\n\n".join(paragraphs[at : at + 8]) for at in range(0, len(paragraphs), 8))
    lines = [f"{json.dumps({'text': document})}\n" for document in documents]
    shards = {f"part-{number}.jsonl": "".join(lines[number::4]) for number in range(4)}
    return [cache.sample(shards) / name for name in shards]


def sample_file(cache: Cache) -> Path:
    text = "\n\n".join(_paragraphs()) + "\n"
    return cache.sample({"python-reference.txt": text}) / "python-reference.txt"
