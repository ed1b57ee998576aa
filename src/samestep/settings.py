"""The types and limits of configuration keys. Their defaults and meanings are in conf/.

Nothing here imports torch, so that a mistake in a key is reported at once.
"""

import codecs
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)


def _codec(encoding: str) -> str:
    try:
        "".encode(encoding)
    except LookupError:
        raise ValueError(f"data.encoding={encoding} is not a text codec; try cp1252") from None
    name = codecs.lookup(encoding).name
    return "utf-8-sig" if name == "utf-8" else name


# A position or a name. Strict, or YAML's `no` would be taken for 0.
ColumnKey = str | Annotated[int, Field(ge=0, strict=True)] | None
Encoding = Annotated[str, AfterValidator(_codec)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]


class Settings(BaseModel):
    """A frozen record that checks its values and refuses unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class TokenizerSettings(Settings):
    kind: Literal["byte", "char", "word", "bpe", "pretrained"]
    vocab_size: Annotated[int, Field(gt=256, le=2_000_000)] | None = None
    name: str | None = None

    @model_validator(mode="after")
    def _named_if_pretrained(self) -> Self:
        if (self.kind == "pretrained") != bool(self.name):
            raise ValueError(
                "tokenizer=pretrained and tokenizer.name go together; "
                "set both, naming a tokenizer.json or a model"
            )
        return self


class LoaderSettings(Settings):
    batch_size: PositiveInt | None
    max_tokens: PositiveInt | None = None
    micro_batches: PositiveInt | None
    eval_batch_size: PositiveInt | None
    drop_last: bool
    num_workers: NonNegativeInt
    pin_memory: bool
    persistent_workers: bool
    prefetch_factor: PositiveInt | None
    overfit: Literal[True] | None = None


class OptimSettings(Settings):
    kind: Literal["muon", "adamw"]
    lr: Annotated[float, Field(gt=0, le=1e30)]  # beyond that, fp32 overflows
    embedding_lr_ratio: PositiveFloat
    head_lr_ratio: PositiveFloat
    weight_decay: NonNegativeFloat
    vocabulary_decay_ratio: NonNegativeFloat
    betas: tuple[Fraction, Fraction]
    momentum: Fraction = 0.0
    clip: PositiveFloat | None


class ScheduleSettings(Settings):
    shape: Literal["linear", "cosine"]
    warmup: Fraction
    decay: Annotated[float, Field(ge=0, le=1)]
    final: Annotated[float, Field(ge=0, le=1)]


class TrainerSettings(Settings):
    max_steps: NonNegativeInt | None
    max_epochs: PositiveFloat | None
    max_minutes: PositiveFloat | None
    patience: PositiveInt | None
    log_every: PositiveInt
    eval_every: NonNegativeInt
    checkpoint_every: PositiveInt | None
    checkpoint_minutes: PositiveFloat | None
    keep_checkpoints: NonNegativeInt
    device: Literal["auto", "cpu", "cuda", "mps"]
    precision: Literal["auto", "fp32", "bf16", "fp16"]
    compile: bool | Literal["auto"]
    cuda_graphs: bool | Literal["auto"]
    profile: bool


class RunSettings(Settings):
    """The whole configuration. The plain mappings are checked by their own `_target_`."""

    data: dict[str, Any]
    tokenizer: TokenizerSettings
    sampler: dict[str, Any]
    loader: LoaderSettings
    model: dict[str, Any]
    optim: OptimSettings
    schedule: ScheduleSettings
    trainer: TrainerSettings
    seed: Seed
    run_dir: str
    init_from: str | None
    cache_dir: str | None
    code_dir: str | None


class Seq2SeqOptions(Settings):
    """The keys of `data.objective` in conf/data/seq2seq.yaml."""

    label_smoothing: Fraction
    tie_embeddings: bool
    beam_size: PositiveInt
    length_penalty: NonNegativeFloat
    bleu_tokenizer: Literal["13a", "zh", "char", "intl", "none"] | None


class EmbedOptions(Settings):
    """The keys of `data.objective` in conf/data/pairs.yaml."""

    scale: PositiveFloat


class Resuming(Settings):
    """The keys that say how to start. They are not part of a run's configuration."""

    resume: str | None
    trust_code: bool


class RunChoice(Settings):
    """The options of every command that opens a run."""

    run: str
    checkpoint: str = "best"
    trust_code: bool = False
    source: str | None = None  # of a mixture


class GenerationConfig(Settings):
    """The options of `generate`."""

    prompt: str = ""
    max_new_tokens: PositiveInt = 200
    temperature: NonNegativeFloat = 0.8  # 0 is greedy decoding
    top_k: PositiveInt | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    seed: Seed = 0
