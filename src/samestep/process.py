"""The process around a command: a quick start, steady memory, and a clear end on failure."""

import ctypes
import errno
import gc
import io
import os
import platform
import re
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from samestep.errors import CollectiveError, UserError

_SECONDS_FOR_RANK_0 = 3
_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory")  # torch, on a GPU and a CPU
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_PR_SET_PDEATHSIG = 1  # from prctl.h

_is_a_command = False  # and not a call from a program whose own garbage must still be collected


def rank() -> int:
    """As torchrun set it. `DistributedContext` says the same, but only once torch is loaded."""
    return int(os.getenv("RANK", "0"))


def world_size() -> int:
    return int(os.getenv("WORLD_SIZE", "1"))


@contextmanager
def importing() -> Iterator[None]:
    """Keep the garbage collector from walking over a large import, and in a command, for good."""
    first, was_on = "torch" not in sys.modules, gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        # Triton would report its frozen objects as leaks at exit.
        if _is_a_command and first and "triton" not in sys.modules:
            gc.freeze()
        if was_on:
            gc.enable()


def set_up() -> None:
    global _is_a_command
    _is_a_command = True
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a sample may hold what the terminal cannot show
    tune()


def tune() -> None:
    keep_freed_memory()
    keep_few_kernels()
    stop_with_torchrun()


def stop_with_torchrun() -> None:
    """Its ranks have their own sessions, so they would outlive it and keep the run's folder."""
    if sys.platform == "linux" and "TORCHELASTIC_RUN_ID" in os.environ:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def keep_freed_memory() -> None:
    """Stop glibc from returning each step's tensors to the system, to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 1 << 25)  # the most it takes
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def keep_few_kernels() -> None:
    """oneDNN builds a bfloat16 product for each shape. Padded batches would pile up a gigabyte."""
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # its own, and torch's
        os.environ.setdefault(cache, "128")


def sentence(error: Exception) -> str | None:
    """What went wrong, if it is something that the user can mend."""
    from_torch = str(error) if isinstance(error, RuntimeError) else ""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"{error.filename or 'A file'} could not be written ({error.strerror}); make room."
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(from_torch):
        return (
            "Out of memory; raise loader.micro_batches, or choose a smaller model or shorter rows."
        )
    return None


def summary_of(error: Exception) -> str:
    return sentence(error) or f"{type(error).__name__}: {error}"


def show(error: Exception) -> None:
    """One sentence for what the user can mend, and a traceback for anything else."""
    if message := sentence(error):
        who = f" on rank {rank()}" if rank() and not isinstance(error, CollectiveError) else ""
        print(f"Error{who}: {message}", file=sys.stderr)
    else:
        traceback.print_exception(error)


def fail(error: Exception) -> NoReturn:
    if rank():
        # Rank 0 has most likely met the same fault. Then it speaks alone, and torchrun ends this.
        time.sleep(_SECONDS_FOR_RANK_0)
    show(error)
    if world_size() == 1:
        sys.exit(1)
    sys.stdout.flush()
    os._exit(1)  # an orderly exit can wait for the other ranks
