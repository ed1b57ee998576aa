"""The files in a run directory, and how they are read and written."""

import json
import mmap
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from samestep.data import tokenizer as tokenizer_file
from samestep.data.tokenizer import Tokenizer, TokenizerPair, Tokenizers
from samestep.errors import UserError
from samestep.runs import migrations
from samestep.runs.atomic_io import remove_temporary_files, write_json, write_text

_LOCK_FILE = ".lock"


@dataclass(frozen=True)
class RunDirectory:
    """The output directory of one run, or of a sweep. It need not exist yet."""

    path: Path

    @property
    def config_path(self) -> Path:
        return self.path / "config.yaml"

    @property
    def metrics_path(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def summary_path(self) -> Path:
        """The summary, which exists only once the run is complete."""
        return self.path / "summary.json"

    @property
    def log_path(self) -> Path:
        return self.path / "train.log"

    @property
    def error_path(self) -> Path:
        """The error message of the latest launch, if it failed."""
        return self.path / "error.txt"

    @property
    def metadata_path(self) -> Path:
        """The run metadata: the data fingerprint, the hash of each data file, and `task_args`."""
        return self.path / "facts.json"

    @property
    def swept_path(self) -> Path:
        """A sweep job's values of the swept keys."""
        return self.path / "swept.json"

    @property
    def profile_path(self) -> Path:
        return self.path / "profile.json"

    @property
    def tensorboard_directory(self) -> Path:
        return self.path / "tensorboard"

    @property
    def tokenizer_path(self) -> Path:
        return self.path / tokenizer_file.FILE

    @property
    def source_tokenizer_path(self) -> Path:
        """The source tokenizer, which exists only with separate vocabularies."""
        return self.path / tokenizer_file.SOURCE_FILE

    @property
    def predictions_directory(self) -> Path:
        return self.path / "predictions"

    @property
    def checkpoint_directory(self) -> Path:
        return self.path / "checkpoints"

    def get_checkpoint_path(self, name: str) -> Path:
        return self.checkpoint_directory / f"{name}.safetensors"

    @property
    def is_sweep(self) -> bool:
        return (self.path / "multirun.yaml").exists()

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Create the directory and lock it. The lock is also released if the process dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / _LOCK_FILE)
        try:
            lock.acquire(timeout=1)  # a process that was just killed may not have exited yet
        except Timeout:
            raise UserError(
                f"{self.path} is in use by a run that is still active; "
                "stop that one, or choose another run_dir."
            ) from None
        try:
            yield
        finally:
            lock.release()

    def is_locked(self, timeout: float = 0) -> bool:
        """Return whether a launch still holds the lock after `timeout` seconds."""
        try:
            with FileLock(self.path / _LOCK_FILE, timeout=timeout):
                return False
        except Timeout:
            return True

    def check_unused(self) -> None:
        """Raise `UserError` if a new run would replace a file in this directory."""
        if self.is_sweep:
            raise UserError(f"{self.path} holds a sweep; add -m, or choose another run_dir.")
        results = (
            self.metrics_path,
            self.summary_path,
            self.checkpoint_directory,
            self.metadata_path,
        )
        others = (self.tokenizer_path, self.source_tokenizer_path, self.profile_path)
        # A sweep job that failed before it had a configuration has written these two.
        job_files = () if self._has_swept_values() else (self.error_path, self.swept_path)
        for path in (*results, *self.predictions_directory.glob("*"), *others, *job_files):
            if path.exists():
                raise UserError(
                    f"{self.path} already holds {path.name}, and results are never overwritten; "
                    "choose another run_dir."
                )

    def _has_swept_values(self) -> bool:
        """Return whether swept.json exists and has the form that `write_swept` gives it."""
        try:
            values = self.read_swept()
        except UserError:
            return False
        return values is not None and all(isinstance(value, str) for value in values.values())

    def record_job_failure(self, swept_values: dict[str, str], message: str) -> None:
        """Record why a sweep job failed before it began, unless that would replace other files."""
        with suppress(UserError, OSError):
            self.check_unused()
            self.write_swept(swept_values)
            self.write_error(message)

    def prepare_launch(
        self,
        config: dict[str, Any],
        metadata: dict[str, Any],
        tokenizer: Tokenizers | None,
        prediction_file_names: Iterable[str],
    ) -> None:
        """Write the run's inputs, and delete the outputs that this launch will write again.

        The caller must hold the lock. A kill at any point leaves a directory that can be resumed.
        """
        for directory in (self.path, self.checkpoint_directory, self.predictions_directory):
            remove_temporary_files(directory)
        predictions = (self.predictions_directory / name for name in prediction_file_names)
        for stale_path in (self.summary_path, *predictions, self.error_path):
            stale_path.unlink(missing_ok=True)
        write_text(self.config_path, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
        write_json(self.metadata_path, metadata)
        files = tokenizer.files if tokenizer else {}
        for file in (self.source_tokenizer_path, self.tokenizer_path):
            if file.name in files:
                write_text(file, files[file.name])
            elif not self.has_results():
                file.unlink(missing_ok=True)
        self.checkpoint_directory.mkdir(exist_ok=True)

    def has_results(self) -> bool:
        return self.has_metrics() or self.has_checkpoints() or self.summary_path.exists()

    def has_checkpoints(self) -> bool:
        return any(self.checkpoint_directory.glob("*.safetensors"))

    def has_metrics(self) -> bool:
        return self.metrics_path.exists() and self.metrics_path.stat().st_size > 0

    def rewind_metrics(self, step: int, validated_step: int | None) -> None:
        """Truncate the lines after `step` and `validated_step`, scanning from the file's end."""
        if not self.has_metrics():
            return
        latest = {"train": step, "valid": -1 if validated_step is None else validated_step}
        with self.metrics_path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as text:
            end = text.rfind(b"\n") + 1
            while end:
                start = text.rfind(b"\n", 0, end - 1) + 1
                with suppress(ValueError):  # a power failure can leave arbitrary bytes
                    line = json.loads(text[start:end])
                    if line["step"] <= latest.get(line["split"], -1):
                        break
                end = start
        os.truncate(self.metrics_path, end)

    def prune_checkpoints(self, keep_count: int) -> None:
        """Delete all but the newest `keep_count` step_N checkpoints."""
        steps = [
            path.stem.removeprefix("step_") for path in self.checkpoint_directory.glob("step_*")
        ]
        for step in sorted(int(step) for step in steps if step.isdecimal())[:-keep_count]:
            self.get_checkpoint_path(f"step_{step}").unlink(missing_ok=True)

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_json(self.summary_path, summary)

    def write_predictions(self, name: str, text: str) -> None:
        self.predictions_directory.mkdir(exist_ok=True)
        write_text(self.predictions_directory / name, text)

    def write_swept(self, values: dict[str, str]) -> None:
        write_json(self.swept_path, values)

    def write_error(self, message: str) -> None:
        with suppress(UserError, OSError):  # the error itself may be a full disk
            write_text(self.error_path, message + "\n")

    def read_config(self) -> dict[str, Any]:
        """Return the migrated configuration. Interpolations could read secrets, so none run."""
        if self.is_sweep:
            raise UserError(f"{self.path} holds a sweep; name the directory of one of its jobs.")
        if not self.config_path.is_file() and (self.path / "config.json").exists():
            raise UserError(
                f"{self.path} holds a model of transformers, not a run; load it with that library, "
                f"or train with model=pretrained model.name={self.path}."
            )
        if not self.config_path.is_file():
            raise UserError(f"{self.path} has no {self.config_path.name}; name a run's directory.")
        try:
            return migrations.migrate_config(yaml.safe_load(self.config_path.read_bytes()))
        except (yaml.YAMLError, TypeError, KeyError) as error:
            raise UserError(
                f"{self.config_path} is damaged or not samestep's; restore it, or name another run."
            ) from error

    def read_tokenizer(self) -> Tokenizers | None:
        if not self.tokenizer_path.exists():
            return None
        tokenizer = Tokenizer.load_verbatim(self.tokenizer_path)
        if self.source_tokenizer_path.exists():
            return TokenizerPair(Tokenizer.load_verbatim(self.source_tokenizer_path), tokenizer)
        return tokenizer

    def read_summary(self) -> dict[str, Any] | None:
        summary = _read_json(self.summary_path)
        return summary and migrations.migrate_summary(summary)

    def read_metadata(self) -> dict[str, Any] | None:
        metadata = _read_json(self.metadata_path)
        return metadata and migrations.migrate_metadata(metadata)

    def read_swept(self) -> dict[str, str] | None:
        return _read_json(self.swept_path)

    def read_error(self) -> str | None:
        return (
            self.error_path.read_text(encoding="utf-8").strip()
            if self.error_path.exists()
            else None
        )

    def read_metrics(self) -> list[dict[str, Any]]:
        """Return the complete lines. An active or killed run may have a partial last line."""
        lines = (
            self.metrics_path.read_bytes().split(b"\n")[:-1] if self.metrics_path.exists() else []
        )
        return [_parse_json(line, self.metrics_path) for line in lines if line.strip()]


class ExportDirectory(RunDirectory):
    """The output of `export` for a model that only samestep can run. It cannot be resumed."""

    @property
    def config_path(self) -> Path:
        return self.path / "samestep.yaml"

    def get_checkpoint_path(self, name: str) -> Path:
        return self.path / ("model.safetensors" if name == "best" else name)


def open_directory(path: Path) -> RunDirectory:
    """Return the run or export at `path`, for reading."""
    return (
        ExportDirectory(path) if ExportDirectory(path).config_path.exists() else RunDirectory(path)
    )


def _read_json(file: Path) -> dict[str, Any] | None:
    return _parse_json(file.read_bytes(), file) if file.exists() else None


def _parse_json(text: bytes, file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError) as error:
        raise UserError(f"{file} is damaged ({error}); restore it from a copy.") from error
