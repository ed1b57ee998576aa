"""`samestep train`, and then its peak of GPU memory in bytes."""

import sys

from samestep.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
    import torch

    print(torch.cuda.max_memory_reserved())
