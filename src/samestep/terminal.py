"""Text for a terminal: scores, model output, and commands that the user can paste."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Model output can hold any byte, and a terminal obeys some of them."""
    return _CONTROL.sub("\N{REPLACEMENT CHARACTER}", text)


def indented(text: str) -> str:
    return "\n".join("    " + line for line in printable(text).strip("\n").split("\n"))


def plural(count: float, one: str, many: str | None = None) -> str:
    """The form of a word that goes with `count`. `many` is needed unless it only adds an s."""
    return one if count == 1 else many or f"{one}s"


def counted(count: int, one: str, many: str | None = None) -> str:
    return f"{count:,} {plural(count, one, many)}"


def format_scores(scores: Mapping[str, float]) -> str:
    """Those of a mixture's source, such as `news/rows`, get a line if it has several."""
    groups: dict[str, list[str]] = {}
    for key, value in scores.items():
        source, _, name = key.rpartition("/")
        source = source if f"{source}/rows" in scores else ""
        groups.setdefault(source, []).append(f"{name if source else key} {format_number(value)}")
    whole, width = "  ".join(groups.pop("", ())), max(map(len, groups), default=0)
    own = [f"  {source:<{width}}  {'  '.join(parts)}" for source, parts in groups.items()]
    return "\n".join([whole, *own] if len(own) > 1 else [whole])


def splits_of(summary: dict[str, Any]) -> dict[str, dict[str, float]]:
    return {
        name: part for name, part in summary.items() if isinstance(part, dict) and "rows" in part
    }


def format_results(summary: dict[str, Any]) -> list[str]:
    return [
        f"Trained {counted(summary['steps'], 'step')} in {summary['train_seconds']:.1f} s. "
        f"The best checkpoint is that of step {summary['best_step']:,}.",
        *(f"{split:<5}  {format_scores(scores)}" for split, scores in splits_of(summary).items()),
        *(f"{name:<5}  {text}" for name, text in summary.get("signatures", {}).items()),
    ]


def format_table(table: list[list[str]]) -> list[str]:
    """Names on the left, and figures set to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    return [
        "  ".join([name.ljust(first), *map(str.rjust, rest, widths, strict=True)])
        for name, *rest in table
    ]


def format_number(value: float) -> str:
    return f"{value:,.0f}" if isinstance(value, int) or value >= 1000 else f"{value:#.4g}"


def short(path: Path) -> str:
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)


def command(*arguments: str) -> str:
    """A samestep command for the user's shell, where this installation may not be activated."""
    program = ["samestep"] if _on_path("samestep") else [_program("python"), "-m", "samestep"]
    return shlex.join([*program, *arguments])


def train_command(*arguments: str) -> str:
    """`train`, started the way that this process was."""
    script = Path(sys.argv[0]).absolute()
    entry = [short(script)] if script.name == "train.py" else None
    if processes := os.getenv("LOCAL_WORLD_SIZE"):
        launcher = [_program("torchrun"), f"--nproc_per_node={processes}"]
        if (machines := os.getenv("GROUP_WORLD_SIZE", "1")) != "1":
            launcher += [f"--nnodes={machines}", "--node_rank=0"]
            launcher += [f"--master_addr={os.environ['MASTER_ADDR']}"]
        if "USR" in (forwarded := os.getenv("TORCHELASTIC_SIGNALS_TO_HANDLE", "")):
            launcher.append(f"--signals-to-handle={forwarded}")
        return shlex.join([*launcher, *(entry or ["-m", "samestep", "train"]), *arguments])
    if entry:
        return shlex.join([_program("python"), *entry, *arguments])
    return command("train", *arguments)


def how_to_continue(command: str) -> str:
    where = ", on each machine with its own --node_rank" if "--node_rank" in command else ""
    return f"To continue{where}:\n    {command}"


def _on_path(name: str) -> bool:
    found = shutil.which(name)
    return found is not None and Path(found).parent == Path(sys.executable).parent


def _program(name: str) -> str:
    beside_python = sys.executable if name == "python" else Path(sys.executable).with_name(name)
    return name if _on_path(name) else short(Path(beside_python))
