"""`samestep export`: a run's model for other programs, or a GLUE submission."""

import tempfile
from pathlib import Path
from typing import Any

from samestep import config
from samestep.commands.saved_run import open_run
from samestep.errors import UserError
from samestep.exporting.glue import write_submission
from samestep.runs.atomic_io import copy_directory_permissions
from samestep.runs.directory import RunDirectory
from samestep.settings import RunChoice
from samestep.terminal import short
lazy from samestep.exporting.models import write_model

_SUBMISSION = "submission.zip"
# An earlier export's, which would make a reader take the new one for another kind of model.
_OF_ONE_KIND = ("samestep.yaml", "config.json", "generation_config.json", "modules.json")
_OF_A_TOKENIZER = ("tokenizer.json", "source_tokenizer.json", "tokenizer_config.json")


class Options(RunChoice):
    output: str | None = None
    overwrite: bool = False
    code_dir: str | None = None


def main(values: dict[str, Any]) -> None:
    options = config.parse(Options, values)
    run = RunDirectory(Path(options.run).expanduser().absolute())
    output = Path(options.output).expanduser().absolute() if options.output else None
    is_run = run.config_path.exists()
    is_glue = is_run and bool(config.get(run.read_config(), "data.task"))
    if output and output.suffix.lower() == ".zip":
        if is_run and not is_glue:
            raise UserError("A .zip is for a GLUE submission; name a folder as output.")
        _submit(run, output, options.overwrite)
    elif not is_run or (is_glue and output in (None, run.path)):
        _submit(run, (output or run.path) / _SUBMISSION, options.overwrite)
    else:
        _export(options, output or run.path / "export")
        if is_glue and output and any(run.predictions_directory.glob("test*.jsonl")):
            _submit(run, output / _SUBMISSION, options.overwrite)


def _submit(run: RunDirectory, file: Path, overwrite: bool) -> None:
    _refuse_to_replace([file], overwrite)
    write_submission(run.path, file)
    print(short(file))


def _export(options: Options, output: Path) -> None:
    if output.is_file() or RunDirectory(output).config_path.exists():
        raise UserError(f"output={output} is a file or a run; name a folder of its own.")
    earlier = [output / name for name in (*_OF_ONE_KIND, *_OF_A_TOKENIZER)]
    _refuse_to_replace(earlier, options.overwrite)
    changes = {"code_dir": options.code_dir} if options.code_dir else {}
    saved = open_run(options, changes | {"trainer.device": "cpu"})
    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output) as name:  # a failure leaves the old files whole
        draft, shown = Path(name), repr(short(output))
        how = write_model(saved.task, saved.tokenizer, saved.tree, saved.metadata, draft, shown)
        files = {f: output / f.relative_to(draft) for f in draft.rglob("*") if f.is_file()}
        _refuse_to_replace(list(files.values()), options.overwrite)
        for file in earlier:
            file.unlink(missing_ok=True)
        for file, place in files.items():
            place.parent.mkdir(exist_ok=True)
            copy_directory_permissions(file, output)
            file.replace(place)
    print(f"Exported to {short(output)}. To load it:", *(f"    {line}" for line in how), sep="\n")


def _refuse_to_replace(files: list[Path], overwrite: bool) -> None:
    if not overwrite and (taken := next(filter(Path.exists, files), None)):
        raise UserError(f"{taken} exists; name another output, or add overwrite=true.")
