"""`samestep predict`: a line of output for each line or row of a file, or of standard input."""

import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from samestep import config, process
from samestep.commands.saved_run import SavedRun, open_run, split_arguments
from samestep.data.bars import Bar, with_bar
from samestep.data.contracts import PredictionSource
from samestep.data.decoding import Pipe
from samestep.data.labelled_files import lines_of
from samestep.errors import UserError
from samestep.settings import RunChoice
from samestep.terminal import printable
lazy from samestep.commands.blocks import BLOCK, predicted

Parts = Iterable[str | np.ndarray]  # of the output


class Options(RunChoice):
    input: str = "-"
    output: str = "-"
    overwrite: bool = False


def main(values: dict[str, Any]) -> None:
    own, changes = split_arguments(values)
    options = config.parse(Options, own)
    file, output = (
        None if name == "-" else Path(name).expanduser() for name in (options.input, options.output)
    )
    _check(file, output, options.overwrite)
    # That the training files were saved in some other encoding says nothing of this input.
    saved = open_run(options, changes, reads_input=True, unless_set={"data.encoding": "utf-8"})
    parts = _predict(saved, file, output.suffix.lower() if output else "")
    if saved.context.is_main_process and output:
        _write(parts, output)
        return
    for text in map(str, parts):
        if saved.context.is_main_process:  # whatever the locale, as a file would be
            with Bar.external_write_mode():
                sys.stdout.buffer.write((printable(text) if sys.stdout.isatty() else text).encode())
                sys.stdout.flush()


def _check(file: Path | None, output: Path | None, overwrite: bool) -> None:
    if file and (file.is_dir() or not file.exists()):
        raise UserError(f"input={file} is not a file; check the path.")
    if not (file and file.is_file()) and process.world_size() > 1:
        raise UserError("Several processes cannot share standard input; add input=FILE.")
    if output and output.is_dir():
        raise UserError(f"output={output} is a folder; name a file.")
    if file and output and output.is_file() and output.samefile(file):
        raise UserError(f"output={output} is the input, which would be lost; name another file.")
    if output and output.is_file() and output.stat().st_size and not overwrite:
        raise UserError(f"output={output} exists; name another file, or add overwrite=true.")


def _predict(saved: SavedRun, file: Path | None, suffix: str) -> Iterator[str | np.ndarray]:
    source, is_main = config.instantiate(saved.tree, "data"), saved.context.is_main_process
    if not isinstance(source, PredictionSource):
        raise UserError("This run's task has no rows to predict for; use generate or evaluate.")
    if is_typed := file is None and sys.stdin.isatty():
        print("Type a line for each input, then Ctrl-D.", file=sys.stderr)
    if file and file.is_file():
        # Reading it through first finds a fault in its last line before hours of work, not after.
        total = sum(1 for _ in with_bar(source.read_input(file), "Reading", None))
        examples = source.read_input(file)
    else:
        total, examples = None, lines_of(Pipe(file), source.encoding, source.texts_in_a_row)

    def tell(note: str) -> None:
        if is_main:
            Bar.write(note, sys.stderr)

    hidden = None if is_main and not is_typed else True  # None shows it on a terminal
    with Bar(total=total, unit="row", disable=hidden) as bar:
        for outputs, rows in predicted(saved, source, examples, tell, 1 if is_typed else BLOCK):
            bar.update(len(outputs["index"]))
            yield saved.task.format_predictions(outputs, rows, suffix)


def _write(parts: Parts, output: Path) -> None:
    """A file that is there stays whole until all of the new one has been made."""
    output.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as files:
        spool, rows, last = files.enter_context(tempfile.TemporaryFile()), 0, None
        for last in parts:
            spool.write(last.encode() if isinstance(last, str) else last.tobytes())
            rows += len(last)
        if last is None and output.suffix.lower() in (".npy", ".npz"):
            raise UserError("The input has no rows to make an array of; check it.")
        file: Any = files.enter_context(output.open("wb"))
        if isinstance(last, np.ndarray):
            if output.suffix.lower() == ".npz":
                archive = files.enter_context(zipfile.ZipFile(file, "w"))
                file = files.enter_context(archive.open("vectors.npy", "w", force_zip64=True))
            header = np.lib.format.header_data_from_array_1_0(np.ascontiguousarray(last))
            np.lib.format.write_array_header_1_0(file, header | {"shape": (rows, *last.shape[1:])})
        spool.seek(0)
        shutil.copyfileobj(spool, file)
