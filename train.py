"""`samestep train`, with this checkout's conf/. Try `python train.py --help`."""

import sys
from pathlib import Path

from samestep.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]], conf_dir=Path(__file__).resolve().parent / "conf")
