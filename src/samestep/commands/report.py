"""`samestep report`: the results and the learning curves of a run or a sweep, finished or not."""

from pathlib import Path
from typing import Any

from samestep import config
from samestep.errors import UserError
from samestep.reports import curves
from samestep.reports.sweep_table import Row, Table
from samestep.runs.directory import RunDirectory
from samestep.settings import Settings
from samestep.terminal import format_results, format_scores, printable, short


class Options(Settings):
    run: str
    output: str | None = None
    overwrite: bool = False


def main(values: dict[str, Any]) -> None:
    options = config.parse(Options, values)
    run = RunDirectory(Path(options.run).expanduser().absolute())
    picture = Path(options.output or run.path / "curves.png").expanduser().absolute()
    if picture.suffix.lower() != ".png":
        raise UserError(f"The curves are a PNG picture; end output={options.output} in .png.")
    if picture.is_file() and not (options.overwrite or curves.is_samestep_figure(picture)):
        raise UserError(
            f"{picture} exists and was not written by samestep; name another output, "
            "or add overwrite=true."
        )
    if run.config_path.exists():
        summary = run.read_summary()
        print(printable("\n".join(format_results(summary) if summary else _so_far(run))))
        groups, score = {run.path.name: [run]}, summary["monitor"] if summary else "loss"
    elif table := Table.read(run.path):
        print(table.write(options.overwrite))
        groups = {_label(row, run): [job.run for job in row.jobs] for row in table.rows}
        score = table.score or "loss"
    else:
        raise UserError(f"{run.path} holds no run and no job of a sweep; check run=.")
    curves.save(curves.draw(groups, score), picture)
    print(short(picture))


def _so_far(run: RunDirectory) -> list[str]:
    error = run.read_error()
    lines = [f"The run failed: {error}" if error else "The run has not finished."]
    for split, line in {line.pop("split"): line for line in run.read_metrics()}.items():
        lines.append(f"{split:<5}  {format_scores(line)}")
    return lines


def _label(row: Row, sweep: RunDirectory) -> str:
    return " ".join(f"{key}={value}" for key, value in row.setting.items()) or sweep.path.name
