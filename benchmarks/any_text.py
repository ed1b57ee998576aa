"""With only data.path given: bits a byte on the test split, against bzip2."""

import bz2
import math
import os
from pathlib import Path

from benchmarks import runs


def main() -> None:
    others = [Path(name) for name in os.getenv("SAMESTEP_TEXTS", "").split(os.pathsep) if name]
    for path in others or [runs.shakespeare(), runs.data_file("wikitext-2/valid.txt")]:
        text = path.read_text(encoding="utf-8")
        cut = len(text) - math.ceil(len(text) / 20)
        whole, before = text.encode(), text[:cut].encode()
        # bzip2 is given the better of two figures: the whole file's, and what the test text adds.
        size, size_before = len(bz2.compress(whole)), len(bz2.compress(before))
        bzip2 = 8 * min(size / len(whole), (size - size_before) / (len(whole) - len(before)))
        result = runs.samestep(path.absolute())
        bits = result.summary["test"]["bits_per_byte"]
        print(
            f"  {path.parent.name}/{path.name}, {len(whole) / 1e6:.2f} MB: {bits:.3f} in "
            f"{result.seconds:.0f} s, bzip2 {bzip2:.3f}: {runs.verdict(bits < bzip2)}"
        )
