"""The memory and the speed of reading a stream through, at two sizes."""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import yaml

from benchmarks import runs
from benchmarks.loader import loading
from benchmarks.measure import ROOT, cold
from benchmarks.runs import verdict
from samestep import config, process
from samestep.data.cache import Cache
from samestep.data.loader import Loader
from samestep.data.samplers import Sequential
from samestep.distributed.context import DistributedContext
from samestep.settings import TokenizerSettings

SHARDS, MEGABYTES = 4, (200, 2000)


def main() -> None:
    """The shards grow, not their number, so a reader that held one would show."""
    lines = runs.data_file("wikitext-2/test.txt").read_text(encoding="utf-8").splitlines()
    records = [f"{json.dumps({'text': line})}\n" for line in lines if line.strip()]
    random, peaks = np.random.default_rng(0), []
    for megabytes in MEGABYTES:
        with tempfile.TemporaryDirectory() as folder:
            for number in range(SHARDS):
                with Path(folder, f"part-{number}.jsonl").open("w") as file:
                    while file.tell() < megabytes * 10**6 / SHARDS:
                        file.writelines(records[i] for i in random.integers(len(records), size=999))
            done = cold("-m", __name__, folder)
        found = done.figures
        peaks.append(done.megabytes)
        print(
            f"  {megabytes:>5,} MB  {found['tokens']:>12,} tokens in {found['seconds']:5.0f} s, "
            f"after {found['start']:.1f} s to start  peak {done.megabytes:.0f} MB",
        )
    print(
        f"    {peaks[1] / peaks[0]:.2f}x the memory; 1.05x: {verdict(peaks[1] < 1.05 * peaks[0])}"
    )


def _read_through(folder: str) -> dict[str, float]:
    """One pass of the training loader, with no model."""
    process.set_up()
    started = time.perf_counter()
    keys = yaml.safe_load((ROOT / "conf/data/lm_stream.yaml").read_bytes())
    source = config.instantiate({"data": keys | {"path": f"{folder}/*.jsonl"}}, "data")
    data = source.prepare(TokenizerSettings(kind="bpe"), Cache(Path(folder, "cache")))
    settings = loading(batch_size=64)
    ready = time.perf_counter()
    loader = Loader(data.splits["train"], Sequential(), settings, 0, DistributedContext())
    tokens = sum(micro.tensors["targets"].numel() for (micro,) in loader)
    seconds = time.perf_counter() - ready
    return {"tokens": tokens, "seconds": seconds, "start": ready - started}


if __name__ == "__main__":
    print(json.dumps(_read_through(sys.argv[1])))
