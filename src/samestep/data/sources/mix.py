"""`data=mix`: named sources of one task, with one tokenizer."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from samestep.data.cache import Cache
from samestep.data.contracts import Data, MixableSource, size_note
from samestep.data.corpus import TrainingText
from samestep.data.fingerprint import digest
from samestep.data.mixing import Mixture, Strategy, about
from samestep.data.remote import is_url
from samestep.data.samplers import BY_NAME
from samestep.data.tokenizer import Tokenizer, Tokenizers
from samestep.errors import UserError
from samestep.settings import Settings, TokenizerSettings

_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_RULES = {
    "proportional": "An epoch has every batch of every source, in random order.",
    "round_robin": "The sources take turns, and an epoch ends with the shortest.",
    "weighted": "The sources are drawn by weight, and one that runs out starts again.",
}


class Member(Settings):
    """What a source has in a mixture, beside its own keys."""

    weight: PositiveFloat | None = None
    sampler: str | None = None
    only: Literal["valid", "test"] | None = None
    source: Any

    @model_validator(mode="after")
    def _sampler_exists(self) -> Self:
        if self.sampler not in (None, *BY_NAME):
            raise ValueError(f"data.sampler={self.sampler} is not one of {', '.join(BY_NAME)}")
        splits = self.source.named or self.source.valid_fraction or self.source.test_fraction
        if self.only and (splits or self.source.path is None):
            raise ValueError(
                f"data.only={self.only} scores all of data.path; set that, and no split"
            )
        if self.only and is_url(self.source.path):
            raise ValueError(f"data.only={self.only} reads no URL; download it")
        return self

    @property
    def whole(self) -> Path | None:
        """What it holds out, if it trains on nothing."""
        return Path(self.source.path) if self.only else None

    def read(self, source: MixableSource, tokenizer: Tokenizer, cache: Cache) -> Data:
        if not (self.only and self.whole):
            return source.prepare(tokenizer, cache)
        rows = source.prepare_input(self.whole, tokenizer, cache)
        note = size_note(self.only, len(rows.keys(0, 0)), "row", str(self.whole))
        fingerprint = digest(list(cache.hashes.values()))
        return Data({self.only: rows}, tokenizer, {}, {}, fingerprint, cache.hashes, [note])


class MixSource(Settings):
    """The keys of conf/data/mix.yaml."""

    path: str | None
    strategy: Strategy | None
    temperature: Annotated[float, Field(ge=0.01)] | None
    sources: dict[str, Any]  # a `Member` for each, once sources.py has made them

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.temperature and self.strategy not in (None, "weighted"):
            raise ValueError(f"data.strategy={self.strategy} has no temperature; leave one out")
        for name in self.sources:
            if not _NAME.fullmatch(name):
                raise ValueError(f"data.sources has {name!r}; use letters, digits and _ in names")
        return self

    @property
    def trained(self) -> dict[str, Member]:
        return {name: member for name, member in self.sources.items() if not member.only}

    def prepare(self, tokenizer: TokenizerSettings | Tokenizers, cache: Cache) -> Data:
        mixture = self._mixture()
        caches = {name: Cache(cache.root) for name in self.sources}  # each knows its own files
        sources, texts = self._kept_apart(caches), []
        if isinstance(tokenizer, TokenizerSettings) and not tokenizer.name:
            for name in self.trained:
                with about(name):
                    texts.append(sources[name].training_text(caches[name]))
        tokenizer = TrainingText.joined(texts).tokenizer(tokenizer, cache)
        parts = {}
        for name, source in sources.items():
            with about(name):
                parts[name] = self.sources[name].read(source, tokenizer, caches[name])
        task_args, recipe = sources[next(iter(self.trained))].together(list(parts.values()))
        recipe = recipe | {
            f"data.sources.{name}.{key.removeprefix('data.')}": value
            for name, part in parts.items()
            for key, value in part.recipe.items()
            if key == "sampler" or key.startswith("data.")
        }

        trained = {name: parts[name].splits["train"] for name in self.trained}
        splits: dict[str, Any] = {"train": replace(mixture, sources=trained)}
        for split in ("valid", "test"):
            splits |= {
                f"{split}/{n}": p.splits[split] for n, p in parts.items() if split in p.splits
            }
        notes = [line for n, part in parts.items() for line in (f"{n}:", *_indented(part.notes))]
        if all(member.source.runs_the_sample for member in self.sources.values()):
            notes = [line for line in notes if "built-in sample" not in line]
            notes.insert(
                0, "Using built-in samples. For your sources, copy conf/experiment/mix.yaml"
            )
        return Data(
            splits=splits,
            tokenizer=tokenizer,
            task_args=task_args,
            recipe=recipe,
            fingerprint=digest([[name, part.fingerprint] for name, part in parts.items()]),
            files={file: hashed for part in parts.values() for file, hashed in part.files.items()},
            notes=[*notes, _RULES[mixture.strategy]],
            too_long={f"{s}/{n}": x for n, p in parts.items() for s, x in p.too_long.items()},
        )

    def _mixture(self) -> Mixture:
        """Still without its sources."""
        if not self.trained:
            raise UserError("Every source is only held out; take `only` from one of data.sources.")
        weights = {name: member.weight for name, member in self.trained.items() if member.weight}
        strategy = self.strategy or ("weighted" if weights or self.temperature else "proportional")
        if strategy == "weighted" and weights and (lacking := self.trained.keys() - weights.keys()):
            raise UserError(f"data.sources.{min(lacking)}.weight is missing; give all a weight.")
        return Mixture({}, strategy, weights or None, self.temperature or 1.0)

    def _kept_apart(self, caches: Mapping[str, Cache]) -> dict[str, MixableSource]:
        """Each source, without the training rows that another holds out."""
        held = {}
        for name, member in self.sources.items():
            with about(name):
                held[name] = member.source.held_out_rows(member.whole, caches[name])
        return {
            name: member.source.without([r for other in held if other != name for r in held[other]])
            for name, member in self.sources.items()
        }


def _indented(lines: list[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)
