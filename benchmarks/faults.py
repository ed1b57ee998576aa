"""Kill runs at random moments and fill their disk. Each must end as the undisturbed run does."""

import random
import resource
import shutil
import signal
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks import runs
from samestep.runs.checkpoint import Checkpoint
from samestep.runs.directory import RunDirectory

KILLS, FULL_DISKS = 100, 10
RECIPE = [
    *("data.seq_len=32", "model.width=64", "loader.batch_size=8", "loader.num_workers=1"),
    *("trainer.max_steps=300", "trainer.log_every=1"),
    *("trainer.eval_every=25", "trainer.checkpoint_every=5"),
]


class Victim:
    """A run that is launched again and again with the same command."""

    def __init__(self, folder: Path) -> None:
        self.run, self.cache = RunDirectory(folder / "run"), folder / "cache"
        self.saved_step = 0

    def launch(self, file_size: int = resource.RLIM_INFINITY) -> subprocess.Popen[str]:
        def limit() -> None:
            resource.setrlimit(resource.RLIMIT_FSIZE, (file_size, file_size))

        places = [f"data.path={runs.shakespeare()}", f"cache_dir={self.cache}"]
        return runs.start(*places, f"run_dir={self.run.path}", *RECIPE, preexec_fn=limit)

    def drafts(self) -> set[tuple[str, int]]:
        """The writes that are under way, or were cut short."""
        found = set()
        for kind, folder in (("cache build", self.cache), ("save", self.run.checkpoint_directory)):
            for path in [*folder.glob("*.draft"), *folder.glob(".samestep-*.tmp")]:
                try:
                    found.add((kind, path.stat().st_ctime_ns))
                except FileNotFoundError:
                    continue
        return found

    def check_nothing_is_lost(self) -> None:
        if self.saved_step or self.run.get_checkpoint_path("last").exists():
            step = Checkpoint.load(self.run.get_checkpoint_path("last")).metadata["progress"][
                "step"
            ]
            assert step >= self.saved_step, f"back from step {self.saved_step} to {step}"
            self.saved_step = step

    def outcome(self) -> tuple[object, object]:
        """Let it finish. Its weights, and all that it reported but the times."""
        runs.finish(self.launch())
        weights = [
            Checkpoint.load(self.run.get_checkpoint_path(name)).weights for name in ("last", "best")
        ]
        reports = [*self.run.read_metrics(), self.run.read_summary()]
        return weights, [{k: v for k, v in r.items() if "second" not in k} for r in reports]


def kill(victim: Victim, draw: random.Random) -> str | None:
    """Where the SIGKILL struck, or None if the run ended first."""
    aim = draw.choice(["cache build", "save", "any moment", "any moment"])
    if aim == "cache build":
        shutil.rmtree(victim.cache, ignore_errors=True)
    earlier, step = victim.drafts(), victim.saved_step
    with victim.launch() as process:
        moment = time.monotonic() + draw.uniform(0, 1.2 if aim == "cache build" else 4.5)
        _wait(process, lambda: time.monotonic() > moment)
        if aim != "any moment":
            _wait(process, lambda: bool(victim.drafts() - earlier))
        process.kill()
        output = process.communicate()[0]
    if process.returncode == 0:
        return None
    assert process.returncode == -signal.SIGKILL, f"after step {step}: {output}"
    struck = [kind for kind, _ in victim.drafts() - earlier]
    return struck[0] if struck else "training" if "Run directory" in output else "start-up"


def fill_disk(victim: Victim, draw: random.Random) -> str | None:
    """No file may grow past a size between that of config.yaml and that of a checkpoint."""
    if draw.random() < 0.3:
        shutil.rmtree(victim.cache, ignore_errors=True)
    output = (process := victim.launch(int(10 ** draw.uniform(3, 6)))).communicate()[0]
    if process.returncode == 0:
        return None
    assert "could not be written" in output and "Traceback" not in output, output
    return "full disk"


def _wait(process: subprocess.Popen[str], ready: Callable[[], bool]) -> None:
    while process.poll() is None and not ready():
        time.sleep(0.0002)


def main() -> None:
    draw = random.Random(0)
    faults = [kill] * KILLS + [fill_disk] * FULL_DISKS
    draw.shuffle(faults)
    struck: Counter[str] = Counter()
    victims = 0
    with tempfile.TemporaryDirectory() as scratch:
        weights, reports = Victim(Path(scratch, "undisturbed")).outcome()
        while faults:
            victims += 1
            victim = Victim(Path(scratch, str(victims)))
            while faults and (where := faults[-1](victim, draw)):
                faults.pop()
                struck[where] += 1
                victim.check_nothing_is_lost()
            their_weights, their_reports = victim.outcome()
            torch.testing.assert_close(their_weights, weights, rtol=0, atol=0)
            assert their_reports == reports
    print("  " + ", ".join(f"{where} {count}" for where, count in struck.most_common()))
    print(f"  all {victims} runs ended with the undisturbed run's weights and metrics, to the bit")
