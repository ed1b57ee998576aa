"""A GLUE submission, from the best run on each task."""

import json
import zipfile
from pathlib import Path

from samestep import config
from samestep.data.glue_tasks import TASKS, submission_names
from samestep.errors import UserError
from samestep.runs.atomic_io import atomic_write
from samestep.runs.directory import RunDirectory
from samestep.terminal import format_number, short


def write_submission(folder: Path, output: Path) -> None:
    """Of the runs in and below `folder`. Prints which it took, and which are missing."""
    best, files, missing = _best_runs(folder), {}, []
    for task in TASKS:
        for split, name in submission_names(task).items():
            score, run = best.get(task, (0, None))
            if run and (file := run.predictions_directory / f"{split}.jsonl").exists():
                files[name] = _as_submitted(task, file)
                monitor = TASKS[task].metrics[0]
                print(f"{name:<12} valid {monitor} {format_number(score)}  {short(run.path)}")
            else:
                missing.append(f"{name} ({f'no {split} split' if run else f'data.task={task}'})")
    if not files:
        raise UserError(f"{folder} holds no finished run of a GLUE task with its test split.")
    output.parent.mkdir(parents=True, exist_ok=True)
    with (
        atomic_write(output) as temporary_path,
        zipfile.ZipFile(temporary_path, "w", zipfile.ZIP_DEFLATED) as archive,
    ):
        for name, text in files.items():
            archive.writestr(name, text)
    if missing:
        print(f"Missing, though GLUE wants every file: {', '.join(missing)}")


def _best_runs(folder: Path) -> dict[str, tuple[float, RunDirectory]]:
    """For each task, the best validation score of the finished runs in and below `folder`."""
    best: dict[str, tuple[float, RunDirectory]] = {}
    for run in (RunDirectory(file.parent) for file in sorted(folder.rglob("config.yaml"))):
        if (summary := run.read_summary()) and (task := config.get(run.read_config(), "data.task")):
            score = summary["valid"][summary["monitor"]]
            if task not in best or score > best[task][0]:
                best[task] = score, run
    return best


def _as_submitted(task: str, predictions: Path) -> str:
    try:
        records = map(json.loads, predictions.read_bytes().splitlines())
        lines = [f"{r['index']}\t{TASKS[task].spelling(r['prediction'])}\n" for r in records]
    except (ValueError, KeyError) as error:
        raise UserError(f"{predictions} is damaged ({error}); restore it from a copy.") from error
    return "".join(["index\tprediction\n", *lines])
