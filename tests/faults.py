"""Make something happen at a chosen point of a run.

As a script it is train.py with a fault. FAULT="step 5 SIGKILL" signals the process before its fifth
step, on the rank FAULT_RANK (the last by default), and only once for each working directory.
"""

import itertools
import os
import signal
import sys
import time
from pathlib import Path

from samestep.cli import main
from samestep.data.store import TokenFile
from samestep.runs import atomic_io
from samestep.tasks.lm import LanguageModel
from samestep.training.step import TrainingEngine

STEP, EVALUATION = (TrainingEngine, "train_step"), (LanguageModel, "eval")
FLUSH = (atomic_io, "_fsync_path")  # before a file is replaced, and again after
POINTS = {"step": STEP, "flush": FLUSH, "cache": (TokenFile, "write")}


def inject_before_call(owner, name, action, call=None, patch=setattr):
    original, calls = getattr(owner, name), itertools.count(1)

    def patched(*arguments, **options):
        if call in (next(calls), None):
            action()
        return original(*arguments, **options)

    patch(owner, name, patched)


def send(name):
    return lambda: signal.raise_signal(signal.Signals[name])


def _signal_torchrun(name):
    os.kill(os.getppid(), signal.Signals[name])
    time.sleep(0.5)  # for torchrun to pass it on


if __name__ == "__main__":
    point, call, name, *to_parent = os.environ["FAULT"].split()
    last_rank = str(int(os.getenv("WORLD_SIZE", "1")) - 1)

    def inject_fault():
        if not (mark := Path(f"struck {os.environ['FAULT']}")).exists():
            mark.touch()
            _signal_torchrun(name) if to_parent else send(name)()

    if os.getenv("RANK", "0") == os.getenv("FAULT_RANK", last_rank):
        inject_before_call(*POINTS[point], inject_fault, call=int(call))
    main(["train", *sys.argv[1:]])
