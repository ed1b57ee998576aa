"""The time and the peak memory of a Python process."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone"]


class Measured(NamedTuple):
    seconds: float
    megabytes: float  # with mapped files, and without child processes
    output: str

    @property
    def figures(self) -> Any:
        """What the process printed last, as JSON."""
        return json.loads(self.output.splitlines()[-1])


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def measure(
    folder: Path,
    *arguments: object,
    until: Callable[[], bool] = bool,
    succeeds: bool = True,
    **env: str,
) -> Measured:
    """Run `python arguments` in `folder`, which also holds its caches. The clock stops at `until`.

    The peak is read from /proc, since `getrusage` could give that of this process.
    """
    command, peak, printed = [sys.executable, *map(str, arguments)], 0.0, None
    env |= {"SAMESTEP_CACHE": f"{folder}/cache", "TORCHINDUCTOR_CACHE_DIR": f"{folder}/kernels"}
    paths = [env.get("PYTHONPATH"), str(ROOT), os.getenv("PYTHONPATH")]
    env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    started = time.perf_counter()
    with subprocess.Popen(command, cwd=folder, env=os.environ | env, **pipes) as child:
        while not (printed or until()):
            with suppress(OSError, IndexError):
                status = Path(f"/proc/{child.pid}/status").read_text()
                peak = int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024 / 1e6
            with suppress(subprocess.TimeoutExpired):
                printed = child.communicate(timeout=0.03)
        seconds = time.perf_counter() - started
        output, errors = printed or child.communicate()
    assert (child.returncode == 0) == succeeds, output + errors
    assert succeeds or errors.startswith("Error: "), errors
    return Measured(seconds, peak, output)


def cold(*arguments: object) -> Measured:
    """As `measure`, in an empty folder."""
    with scratch() as folder:
        return measure(folder, *arguments)
