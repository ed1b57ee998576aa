"""A sweep's results: a row for each setting, with the mean and deviation over its seeds."""

import statistics
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samestep import config
from samestep.runs.atomic_io import write_text
from samestep.runs.directory import RunDirectory
from samestep.spreadsheets import as_csv
from samestep.terminal import format_number, printable, short, splits_of

_SPLITS = ("valid", "test")
_NO_COLUMN = ("seed", "run_dir")
_CSV_HEADER_SUFFIX = b"best,finished,failed,unfinished,jobs,errors\n"


@dataclass(frozen=True)
class Job:
    name: str
    run: RunDirectory
    swept: dict[str, str]
    values: dict[str, str]  # its configuration; empty if it failed before it had one
    summary: dict[str, Any] | None
    error: str | None

    def value(self, key: str) -> str:
        """As it was typed, unless it is a limit, which may have been moved since."""
        known = self.swept | self.values if key in config.ENDS else self.values | self.swept
        return known.get(key, "")


@dataclass
class Row:
    setting: dict[str, str]  # the keys that set rows apart
    jobs: list[Job]
    shown: str = "loss"  # the score that compares it with the other rows of its task
    is_best: bool = False

    @property
    def task(self) -> str:
        return self.jobs[0].values.get("data.task") or self.jobs[0].value("data.task")

    @property
    def counts(self) -> dict[str, int]:
        finished = sum(job.summary is not None for job in self.jobs)
        failed = sum(job.error is not None for job in self.jobs)
        unfinished = len(self.jobs) - finished - failed
        return {"finished": finished, "failed": failed, "unfinished": unfinished}

    def score(self, split: str, name: str) -> tuple[float | None, float | None]:
        """The mean over the finished jobs, and their sample standard deviation."""
        found = (config.get(job.summary or {}, f"{split}.{name}") for job in self.jobs)
        values = [value for value in found if value is not None]
        mean = statistics.fmean(values) if values else None
        return mean, statistics.stdev(values) if len(values) > 1 else None


@dataclass(frozen=True)
class Table:
    folder: Path
    jobs: list[Job]
    rows: list[Row]

    @classmethod
    def read(cls, folder: Path) -> Table | None:
        """None if no job has started."""
        if not (jobs := _read_jobs(folder)):
            return None
        rows = _rows(jobs)
        for task in {row.task for row in rows}:
            _rank([row for row in rows if row.task == task])
        return cls(folder, jobs, rows)

    @property
    def score(self) -> str | None:
        """The one that all rows show."""
        names = {row.shown for row in self.rows if row.counts["finished"]} or {"loss"}
        return names.pop() if len(names) == 1 else None

    @property
    def csv_path(self) -> Path:
        return self.folder / "sweep.csv"

    def has_foreign_csv(self) -> bool:
        """Return whether a sweep.csv exists whose header samestep did not write."""
        if not self.csv_path.exists():
            return False
        with self.csv_path.open("rb") as file:
            return not file.readline().endswith(_CSV_HEADER_SUFFIX)

    def write(self, overwrite: bool = False) -> str:
        """Save sweep.csv, and return the table for a terminal.

        A file that samestep did not write is replaced only if `overwrite` is true.
        """
        location = short(self.csv_path)
        if overwrite or not self.has_foreign_csv():
            write_text(self.csv_path, _as_csv(self.rows))
        else:
            location += (
                " was not written by samestep, so it is kept; report overwrite=true replaces it."
            )
        notes = ["No validation score compares these jobs."]
        if winners := sum(row.is_best for row in self.rows):
            notes = [f"Best {'in each task ' * (winners > 1)}by valid {self.score or 'score'}."]
        notes += [f"Job {job.name} failed: {job.error}" for job in self.jobs if job.error]
        lines = [*_as_text(self.rows, self.score), "", *notes, location]
        return printable("\n".join(lines))


def _read_jobs(folder: Path) -> list[Job]:
    """The jobs that have started, in their order."""
    files = [*folder.glob("*/**/config.yaml"), *folder.glob("*/**/swept.json")]
    names = {str(file.parent.relative_to(folder)) for file in files if file.parent.name != ".hydra"}
    jobs = []
    for name in sorted(names, key=lambda name: (len(name), name)):
        run = RunDirectory(folder / name)
        tree = run.read_config() if run.config_path.exists() else {}
        values = {key: config.typed_form(value) for key, value in config.flatten(tree).items()}
        summary = run.read_summary()
        error = None if summary else run.read_error()
        jobs.append(Job(name, run, run.read_swept() or {}, values, summary, error))
    return jobs


def _rows(jobs: list[Job]) -> list[Row]:
    """Jobs share a row only if nothing but the seed sets their steps apart."""
    keys = list(dict.fromkeys(key for job in jobs for key in job.swept if key not in _NO_COLUMN))
    # A job may have been extended since, or have no swept.json.
    for key in dict.fromkeys(key for job in jobs for key in job.values):
        if key in (*keys, *_NO_COLUMN) or not config.may_alter_a_result(key):
            continue
        begun = ([job for job in row.jobs if job.values] for row in _grouped(jobs, keys))
        if any(len({job.value(key) for job in same}) > 1 for same in begun):
            keys.append(key)
    return _grouped(jobs, keys)


def _grouped(jobs: list[Job], keys: list[str]) -> list[Row]:
    groups = defaultdict(list)
    for job in jobs:
        groups[tuple(map(job.value, keys))].append(job)
    return [Row(dict(zip(keys, values, strict=True)), same) for values, same in groups.items()]


def _rank(rivals: list[Row]) -> None:
    if deciding := _deciding_score([job for row in rivals for job in row.jobs]):
        name, higher = deciding
        for row in rivals:
            row.shown = name
        scored = [row for row in rivals if row.score("valid", name)[0] is not None]
        best = (max if higher else min)(scored, key=lambda row: row.score("valid", name)[0] or 0)
        best.is_best = True


def _deciding_score(jobs: list[Job]) -> tuple[str, bool] | None:
    """The validation score that all jobs can be compared by, and whether higher is better."""
    summaries = [job.summary for job in jobs if job.summary and "valid" in job.summary]
    monitors = {(summary["monitor"], summary["higher_is_better"]) for summary in summaries}
    if len({summary["valid"].get("tokens") for summary in summaries}) > 1:
        # A loss for each token favours the tokenizer with the smallest tokens.
        in_bytes = all("bits_per_byte" in summary["valid"] for summary in summaries)
        return ("bits_per_byte", False) if in_bytes else None
    return monitors.pop() if len(monitors) == 1 else None


def _as_csv(rows: list[Row]) -> str:
    summaries = [job.summary for row in rows for job in row.jobs if job.summary]
    scores = dict.fromkeys(
        (split, name)
        for split in dict.fromkeys([*_SPLITS, *(s for each in summaries for s in splits_of(each))])
        for summary in summaries
        for name in summary.get(split, ())
        if name.rpartition("/")[2] not in ("rows", "tokens")
    )
    columns = [f"{split}_{name}_{part}" for split, name in scores for part in ("mean", "std")]
    lines: list[list[object]] = [
        [*rows[0].setting, *columns, "best", *rows[0].counts, "jobs", "errors"]
    ]
    for row in rows:
        errors = dict.fromkeys(job.error for job in row.jobs if job.error)
        lines.append(
            [
                *row.setting.values(),
                *(value for score in scores for value in row.score(*score)),
                "*" if row.is_best else "",
                *row.counts.values(),
                " ".join(job.name for job in row.jobs),
                " | ".join(errors),
            ]
        )
    return as_csv(lines)


def _as_text(rows: list[Row], name: str | None) -> list[str]:
    """Without a `name` that all rows share, a column says which score each has."""
    titles = [f"{split} {name}" for split in _SPLITS] if name else ["score", *_SPLITS]
    lines = [[*rows[0].setting, *titles, "jobs", ""]]
    for row in rows:
        scores = [row.score(split, row.shown) for split in _SPLITS]
        cells = [" ± ".join(format_number(v) for v in s if v is not None) or "-" for s in scores]
        jobs = ", ".join(f"{count} {state}" for state, count in row.counts.items() if count)
        cells = cells if name else [row.shown, *cells]
        lines.append([*row.setting.values(), *cells, jobs, "* best" if row.is_best else ""])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  ".join(map(str.ljust, line, widths, strict=True)).rstrip() for line in lines]
