"""Run a saved model over any number of texts, a block at a time, so in bounded memory."""

import json
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from samestep import config
from samestep.commands.saved_run import SavedRun
from samestep.data.cache import Cache
from samestep.data.contracts import PredictionSource, Rows, cut_note
from samestep.data.groups import grouped
from samestep.data.labelled_files import TEXTS, Example
from samestep.data.loader import evaluation_loader
from samestep.errors import UserError
from samestep.settings import LoaderSettings
from samestep.tasks.base import Outputs
from samestep.training.evaluation import predict_outputs

BLOCK = 8192  # rows, among which those of like length share a batch
_MOST_CHARACTERS = 8_000_000  # of a block


def predicted(
    saved: SavedRun,
    source: PredictionSource,
    examples: Iterable[Example],
    tell: Callable[[str], object],
    block: int = BLOCK,
) -> Iterator[tuple[Outputs, Rows]]:
    """Each block's outputs, with its rows' numbers as "index". At the end it tells of cut texts."""
    loading = config.parse(LoaderSettings, saved.tree["loader"] | {"num_workers": 0}, "loader.")
    done = cut = 0
    for some in grouped(examples, Example.size, _MOST_CHARACTERS, block):
        with tempfile.TemporaryDirectory() as folder:  # the cache would keep the text for good
            rows, too_long = _prepared(saved, source, some, Path(folder))
            loader = evaluation_loader(rows, loading, saved.context)
            outputs = predict_outputs(saved.task, loader, saved.context)
            yield outputs | {"index": done + np.arange(len(some))}, rows
        done, cut = done + len(some), cut + too_long
    if cut:
        tell(cut_note(cut, "the input", source.max_length))


def _prepared(
    saved: SavedRun, source: PredictionSource, some: list[Example], folder: Path
) -> tuple[Rows, int]:
    records = (dict(zip(TEXTS, each.texts, strict=False)) for each in some)
    (file := folder / "texts.jsonl").write_text("\n".join(map(json.dumps, records)))
    try:
        return source.prepare_texts(file, saved.tokenizer, Cache(folder))
    except UserError as error:
        here = rf"{re.escape(str(file))}, line (\d+)"
        raise UserError(re.sub(here, lambda n: some[int(n[1]) - 1].place, str(error))) from error
