"""`samestep evaluate`: score a run on its held-out splits, or on another file."""

import json
from pathlib import Path
from typing import Any

from samestep import config, sources
from samestep.commands.prepare import load_data
from samestep.commands.saved_run import SavedRun, open_run, split_arguments
from samestep.commands.start import Start
from samestep.data.cache import Cache
from samestep.data.contracts import Rows, Source, by_split
from samestep.data.remote import is_url
from samestep.errors import UserError
from samestep.settings import LoaderSettings, RunChoice
lazy from samestep.data.loader import evaluation_loader
lazy from samestep.training.evaluation import evaluate_split


class Options(RunChoice):
    split: str | None = None
    input: str | None = None


def main(values: dict[str, Any]) -> None:
    own, changes = split_arguments(values)
    options = config.parse(Options, own)
    if options.split and options.input is not None:
        raise UserError("split and input both say what to score; leave one out.")
    if is_url(options.input or ""):
        raise UserError("input is a URL; download it, and name the file.")
    saved = open_run(options, changes, reads_input=options.input is not None)
    loading = config.parse(LoaderSettings, saved.tree["loader"], "loader.")
    scores: dict[str, Any] = {}
    for split, parts in _splits(saved, options).items():
        loaders = {n: evaluation_loader(rows, loading, saved.context) for n, rows in parts.items()}
        scores[split] = evaluate_split(saved.task, loaders, saved.context)[1]
    if signatures := saved.task.get_metric_signatures():
        scores["signatures"] = signatures
    if saved.context.is_main_process:
        print(json.dumps(scores, indent=2))


def _splits(saved: SavedRun, options: Options) -> dict[str, dict[str, Rows]]:
    if options.input is not None:
        source: Source = sources.source(saved.tree)
        cache = Cache.at(saved.tree["cache_dir"])
        path = Path(options.input).expanduser().absolute()
        return {"input": {"": source.prepare_input(path, saved.tokenizer, cache)}}

    data = load_data(Start(saved.tree, saved.tokenizer, resumes=True))
    if data.fingerprint != saved.metadata["data_fingerprint"]:
        raise UserError(
            "The data is not what this run was trained on, so its held-out splits may hold "
            "training text; restore it, or score a file of your choice with input=FILE."
        )
    held_out = by_split(data.splits)
    if splits := {name: rows for name, rows in held_out.items() if options.split in (None, name)}:
        return splits
    others = f"choose from {', '.join(held_out)}, or " if held_out else ""
    wanted = options.split or "valid or test"
    raise UserError(f"This run has no {wanted} split; {others}name a file with input=FILE.")
