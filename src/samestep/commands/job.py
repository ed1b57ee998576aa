"""From what the user asked for, however that was composed, to the data and a full configuration."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samestep import config, defaults, process, sources
from samestep.commands.prepare import load_data
from samestep.commands.pretrained import fine_tuning, with_its_tokenizer
from samestep.commands.start import Start, SweepJob
from samestep.data.contracts import Data
from samestep.distributed import rendezvous

_AGAINST_OVERFITTING = {"model.dropout", "optim.weight_decay", "data.objective.label_smoothing"}


@dataclass(frozen=True)
class Job:
    start: Start
    typed: Mapping[str, str]  # the overrides, by key
    optim: str | None  # the option of that group
    conf_dir: Path

    def read_data(self, to_train: bool = False) -> tuple[Start, Data]:
        """Also fills the keys that follow the data. Needs no torch, so bad input fails at once."""
        sources.check(self.start.tree)
        sources.refuse_a_sampler_for_a_stream(self.start.tree)
        if to_train:
            sources.refuse_a_stream_without_end(self.start.tree)
        start = with_its_tokenizer(self.start, self.typed)
        data = load_data(start)
        defaults.complete(start.tree, self._recipe(data.recipe), self.conf_dir)
        return start, data

    def train(self, in_sweep: SweepJob | None = None) -> float | None:
        """Returns the best validation score, for sweepers."""
        with rendezvous.synchronize_errors():
            start, data = self.read_data(to_train=True)
            sources.refuse_an_iterable_without_end(start.tree, data)
        with process.importing():
            from samestep.commands.train import train

        return train(start, data, in_sweep)

    def _recipe(self, of_data: Mapping[str, Any]) -> Mapping[str, Any]:
        tree, option = self.start.tree, self.optim
        recipe = fine_tuning(tree, of_data, option != "auto" or "optim.kind" in self.typed)
        if not self.start.resumes:
            file = self.conf_dir / "optim" / f"{'muon' if option == 'auto' else option}.yaml"
            defaults.prefer_recipe(tree, recipe, self.typed, file)
            if config.get(tree, "loader.overfit"):
                for key in (_AGAINST_OVERFITTING & set(config.flatten(tree))) - set(self.typed):
                    config.put(tree, key, 0.0)
        return recipe
