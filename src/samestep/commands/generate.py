"""`samestep generate`: continue a prompt."""

import sys
from typing import Any

from samestep import config, sources
from samestep.commands.saved_run import SavedRun, open_run, split_arguments
from samestep.data.contracts import PredictionSource
from samestep.errors import UserError
from samestep.settings import GenerationConfig, RunChoice
from samestep.terminal import printable
lazy from samestep.training.evaluation import evaluation_mode


class Options(RunChoice, GenerationConfig):
    pass


def main(values: dict[str, Any]) -> None:
    own, changes = split_arguments(values)
    options = config.parse(Options, own)
    saved = open_run(options, changes)
    text = continued(saved, options)
    if saved.context.is_main_process:
        print(printable(text) if sys.stdout.isatty() else text)


def continued(saved: SavedRun, how: GenerationConfig) -> str:
    if how.prompt != how.prompt.encode(errors="replace").decode():
        raise UserError("The prompt is not valid text; check the terminal's encoding.")
    if isinstance(sources.first_source(saved.tree), PredictionSource):
        raise UserError("This run does not continue texts; give it inputs with predict.")
    with evaluation_mode(saved.task, saved.context):
        text = saved.task.generate(how)
    if text is None and saved.tokenizer:
        raise UserError("This run's task writes no text; give it a generate method.")
    if text is None:
        raise UserError(
            "This run has no tokenizer, so it cannot write text; "
            "train with tokenizer=pretrained tokenizer.name=NAME."
        )
    return text
