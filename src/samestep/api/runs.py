"""`samestep.load`: a finished run, ready to be used."""

import warnings
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from samestep import config, process
from samestep.commands import generate
from samestep.commands.saved_run import SavedRun, open_run, split_arguments
from samestep.data.labelled_files import Example
from samestep.data.tokenizer import Tokenizers
from samestep.errors import UserError
from samestep.keys import as_values
from samestep.runs.directory import RunDirectory
from samestep.settings import GenerationConfig, RunChoice
lazy from samestep.api.jobs import Folder
lazy from samestep.commands.blocks import predicted
lazy from samestep.tasks.base import Outputs, Task
lazy from samestep.tasks.classify import Classify
lazy from samestep.tasks.embed import Embed
lazy from samestep.tasks.lm import LanguageModel
lazy from samestep.tasks.seq2seq import Seq2Seq

Texts = Iterable[str]
TextsOrPairs = Iterable[str | Sequence[str]]
_USUAL = GenerationConfig()


def load(
    path: Folder,
    *overrides: str,
    checkpoint: str = "best",
    trust_code: bool = False,
    source: str | None = None,
) -> Run:
    """Open a run, or an export in samestep's format, with the overrides of `samestep predict`."""
    process.tune()
    run = Run(Path(path), overrides, checkpoint=checkpoint, trust_code=trust_code, source=source)
    run.task.eval()  # opens it now, so that a fault shows here
    return run


class Run:
    """From `load` or `train`. It works in this process alone, whatever launched it."""

    def __init__(self, path: Path, overrides: Sequence[str] = (), **choice: Any) -> None:
        self.path = path.expanduser().absolute()
        own, self._changes = split_arguments(as_values(list(overrides)))
        self._choice = config.parse(RunChoice, {"run": str(self.path), **choice, **own})

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @cached_property
    def _saved(self) -> SavedRun:
        return open_run(self._choice, self._changes, reads_input=True, by_itself=True)

    @property
    def summary(self) -> dict[str, Any]:
        """Its summary.json, with the scores of `valid` and `test`. Empty until it has finished."""
        return RunDirectory(self.path).read_summary() or {}

    @property
    def task(self) -> Task:
        """The `nn.Module` with the trained weights. Its `model` is the transformer."""
        return self._saved.task

    @property
    def tokenizer(self) -> Tokenizers | None:
        return self._saved.tokenizer

    def generate(
        self,
        prompt: str = "",
        *,
        max_new_tokens: int = _USUAL.max_new_tokens,
        temperature: float = _USUAL.temperature,
        top_k: int | None = None,
        top_p: float = _USUAL.top_p,
        seed: int = _USUAL.seed,
    ) -> str:
        """The prompt and what follows it, as from `samestep generate`."""
        self._must_be(LanguageModel)
        how = {"prompt": prompt, "max_new_tokens": max_new_tokens, "temperature": temperature}
        how |= {"top_k": top_k, "top_p": top_p, "seed": seed}
        return generate.continued(self._saved, config.parse(GenerationConfig, how))

    def translate(self, texts: Texts) -> list[str]:
        self._must_be(Seq2Seq)
        return [str(text) for text in self._outputs(texts).get("prediction", [])]

    def classify(self, texts: TextsOrPairs) -> list[str] | list[float]:
        """The class of each text or pair of texts, or for regression its score."""
        task, outputs = self._must_be(Classify), self._outputs(texts)
        return task.decode_predictions(outputs) if outputs else []

    def probabilities(self, texts: TextsOrPairs) -> list[dict[str, float]]:
        """Of every class, for each text or pair of texts."""
        if not (classes := self._must_be(Classify).classes):
            raise UserError("This run gives scores, not classes; call classify.")
        logits = self._outputs(texts).get("logits", np.zeros(0))
        return [
            dict(zip(classes, Classify.compute_probabilities(row).tolist(), strict=True))
            for row in logits
        ]

    def embed(self, texts: Texts) -> np.ndarray:
        """Vectors of unit length, (texts, width)."""
        self._must_be(Embed)
        outputs = self._outputs(texts)
        return outputs["embeddings"][:, 0] if outputs else self.embed(["."])[:0]

    def _must_be[T: Task](self, kind: type[T]) -> T:
        if not isinstance(self.task, kind):
            methods: dict[type[Task], str] = {LanguageModel: "generate", Seq2Seq: "translate"}
            methods |= {Classify: "classify", Embed: "embed"}
            can = [f"call {name}" for task, name in methods.items() if isinstance(self.task, task)]
            advice = can[0] if can else "use its task"
            raise UserError(f"{self.path} cannot {methods[kind]}; {advice}.")
        return self.task

    def _outputs(self, texts: TextsOrPairs) -> Outputs:
        """Empty if `texts` is."""
        if isinstance(texts, str):
            raise UserError("That takes several texts; put this one in a list.")
        source = config.instantiate(self._saved.tree, "data")
        examples = (_example(n, row, source.texts_in_a_row) for n, row in enumerate(texts))
        tell = partial(warnings.warn, stacklevel=5)
        parts = [outputs for outputs, _ in predicted(self._saved, source, examples, tell)]
        return (
            {name: np.concatenate([p[name] for p in parts]) for name in parts[0]} if parts else {}
        )


def _example(number: int, row: Any, count: int) -> Example:
    texts = [row] if isinstance(row, str) else row
    fits = isinstance(texts, Sequence | np.ndarray) and len(texts) == count
    if not (fits and all(isinstance(text, str) for text in texts)):
        wanted = "a text" if count == 1 else "a pair of texts"
        raise UserError(f"Item {number} is not {wanted}, which is what this run reads.")
    return Example(f"Item {number}", list(texts), "")
