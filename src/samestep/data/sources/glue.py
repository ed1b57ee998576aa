"""`data=glue`: a task of the GLUE benchmark, from its official files or the hub's."""

from dataclasses import replace
from pathlib import Path

from pydantic import field_validator
lazy import huggingface_hub

from samestep.data.cache import Cache
from samestep.data.contracts import Data
from samestep.data.files import existing, format_of
from samestep.data.fingerprint import build_glue_schema_id
from samestep.data.glue_tasks import TASKS, GlueTask, file_names
from samestep.data.labelled_files import LabelledTable
from samestep.data.samples.grammar import cola_folder
from samestep.data.sources.labelled import LabelledSource
from samestep.data.tokenizer import Tokenizers
from samestep.errors import UserError
from samestep.settings import TokenizerSettings

_ON_THE_HUB = "nyu-mll/glue"
# Beside MNLI's folder: a folder, the official name of a file in it, and the hub's.
_DIAGNOSTIC = [("diagnostic", "diagnostic", "test"), ("ax", "AX", "test"), ("", "AX", "ax")]


class GlueSource(LabelledSource):
    """The keys of conf/data/glue.yaml."""

    task: str | None

    @field_validator("task")
    @classmethod
    def _is_a_task(cls, task: str | None) -> str | None:
        if task is not None and task not in TASKS:
            raise ValueError(f"There is no data.task={task}; choose from {', '.join(TASKS)}")
        return task

    @property
    def _task(self) -> GlueTask:
        return TASKS[self.task or "cola"]  # the sample has CoLA's layout

    @property
    def classes(self) -> tuple[str, ...] | None:
        return self._task.classes

    @property
    def texts_in_a_row(self) -> int:
        return len(self._task.texts)

    def table(self, file: Path, labelled: bool) -> LabelledTable:
        """With the hub's names for the columns if the file has those, or else the official."""
        task = self._task
        spellings = {str(number): name for number, name in enumerate(task.classes or ())}
        names = [*task.hub_texts, *["label"] * labelled]
        hub = LabelledTable(
            file,
            self.encoding,
            task.hub_texts,
            "label" if labelled else None,
            header=True,
            may_quote=False,
            spellings=spellings | {"-1": ""},
            if_missing=f"give it {task.folder}'s own layout, or the columns {', '.join(names)}",
            schema_id=build_glue_schema_id(task.folder, names),
        )
        if format_of(file) == ".parquet" or hub.fits():
            return hub
        label = task.label if labelled else None
        return replace(hub, texts=task.texts, label=label, header=isinstance(task.label, str))

    def prepare(self, tokenizer: TokenizerSettings | Tokenizers, cache: Cache) -> Data:
        if self.path is None and self.task is None:
            note = (
                "Using the built-in sample, a small grammar in CoLA's layout. "
                "For GLUE itself: data.task=cola, and data.path=FOLDER if you have its files"
            )
            return self._prepare(cola_folder(cache), tokenizer, cache, [note])
        task, folder = self._locate(Path(self.path) if self.path else self._download())
        data = self.model_copy(update={"task": task})._prepare(folder, tokenizer, cache, [])
        return replace(data, recipe=data.recipe | {"data.task": task})

    def _prepare(
        self,
        folder: Path,
        tokenizer: TokenizerSettings | Tokenizers,
        cache: Cache,
        notes: list[str],
    ) -> Data:
        files = {}
        for split, (official, hub) in file_names(self.task or "cola").items():
            if found := _files(folder, official, hub):
                files[split] = found
            elif split in ("train", "valid"):
                raise UserError(
                    f"{folder} has no {official}.tsv and no {hub}-*.parquet; check data.path."
                )
            else:
                notes.append(f"There is no {official}.tsv, so no {split} split.")
        if self.task == "mnli":
            places = (_files(folder.parent / place, *names) for place, *names in _DIAGNOSTIC)
            if found := next(filter(None, places), []):
                files["ax"] = found
            else:
                notes.append(
                    f"There is no diagnostic/diagnostic.tsv beside {folder}, so no ax split."
                )
        scoring = {"metrics": list(self._task.metrics), "f1_of": 1}
        return self._data(self._corpora(files, cache), tokenizer, self.classes, scoring, notes)

    def _locate(self, path: Path) -> tuple[str, Path]:
        """The task and its own folder."""
        if not path.is_dir():
            raise UserError(f"data.path={path} is not a folder; name that of GLUE or of one task.")
        named_after = _task_called(path.resolve().name)
        if (task := self.task or named_after) is None:
            raise UserError(
                f"The task of data.path={path} cannot be told from its name; "
                f"add data.task, one of {', '.join(TASKS)}."
            )
        if named_after not in (None, task):
            raise UserError(
                f"data.path={path} holds {named_after}, not {task}; change one of them."
            )
        inside = (each for each in sorted(path.glob("*/")) if _task_called(each.name) == task)
        return task, next(inside, path)

    def _download(self) -> Path:
        folders = [f"{self.task}/*", *(["ax/*"] if self.task == "mnli" else [])]
        try:
            return Path(
                huggingface_hub.snapshot_download(
                    _ON_THE_HUB, repo_type="dataset", allow_patterns=folders
                )
            )
        except Exception as error:  # of the hub's client, of its HTTP library or of the system
            raise UserError(
                f"{_ON_THE_HUB} could not be downloaded ({type(error).__name__}); "
                "set data.path to a folder that holds GLUE's files."
            ) from error


def _task_called(name: str) -> str | None:
    bare = "".join(filter(str.isalnum, name.lower()))
    return bare if bare in TASKS else None


def _files(folder: Path, official: str, hub: str) -> list[Path]:
    file = existing(folder / f"{official}.tsv")
    return [file] if file else sorted(folder.glob(f"{hub}[-.]*parquet"))
