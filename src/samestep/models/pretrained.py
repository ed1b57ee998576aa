"""The `_target_` of conf/model/pretrained.yaml: a model from transformers, for each task."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from pydantic import PrivateAttr
lazy import tokenizers
lazy from transformers.models.auto import modeling_auto as tables

from samestep import process
from samestep.errors import UserError
from samestep.settings import Fraction, Settings
lazy from samestep.models.wrappers import (
    PretrainedClassifier,
    PretrainedEmbedder,
    PretrainedLM,
    PretrainedT5,
)

_T5_TYPES = ("t5", "mt5", "umt5")
_OFFSET_POSITION_TYPES = ("roberta", "camembert", "mpnet", "data2vec", "longformer", "xmod")
_KIND_DESCRIPTIONS = {
    "encoder": "an encoder, such as distilbert/distilbert-base-uncased",
    "language model": "a causal language model, such as distilbert/distilgpt2",
    "T5": "a T5 model, such as google-t5/t5-small",
}
# These name code to fetch or to run, or choose how a library runs it.
_IGNORED_KEY_PREFIXES = (
    "_",
    "auto_map",
    "custom_pipelines",
    "attn_impl",
    "experts_impl",
    "quantization",
    "gradient_checkpointing",
)


class Pretrained(Settings):
    name: str
    dropout: Fraction | None
    config: str | None

    _lengths: Mapping[str, int] = PrivateAttr(default_factory=dict)
    _loads_checkpoint: bool = PrivateAttr(default=False)

    def bind_to_run(self, lengths: Mapping[str, int], has_weights: bool) -> Pretrained:
        """Return a copy that checks `lengths`, by config key. `has_weights` skips the download."""
        model = self.model_copy()
        model._lengths, model._loads_checkpoint = lengths, has_weights
        return model

    @property
    def _name_or_path(self) -> str:
        return os.path.expanduser(self.name)

    def read_config(self) -> str:
        with self._import_transformers() as transformers:
            values = transformers.PreTrainedConfig.get_config_dict(self._name_or_path)[0]
        if not values:
            raise UserError(f"model.name={self.name} has no config.json; name a model directory.")
        return json.dumps(_sanitize_config(values))

    def read_tokenizer(self) -> tokenizers.Tokenizer:
        config = self._build_config()
        with self._import_transformers() as transformers:
            read = transformers.AutoTokenizer.from_pretrained
            tokenizer = read(self._name_or_path, config=config, trust_remote_code=False)
            backend = tokenizer.backend_tokenizer
        is_placeholder = len(tokenizer) <= len(tokenizer.all_special_ids) + 1
        if is_placeholder:  # transformers builds one if it finds no files.
            raise UserError(
                f"model.name={self.name} has no tokenizer; save one beside it, "
                "or add tokenizer=pretrained tokenizer.name=NAME."
            )
        return backend

    def get_fine_tuning_defaults(
        self, data_defaults: Mapping[str, Any], optimizer: str
    ) -> dict[str, Any]:
        """Adapt `data_defaults` to fine-tuning. Wider models take a lower learning rate."""
        config = self._build_config()
        width, epochs = config.hidden_size, data_defaults.get("trainer.max_epochs", 3)
        lr = 3e-4 if config.model_type in _T5_TYPES else 3e-4 * (128 / width) ** 1.2
        lr_scale = 0.2 * width**0.5 if optimizer == "muon" else 1  # Matches AdamW's step size.
        return {
            key: value for key, value in data_defaults.items() if not key.startswith("model")
        } | {
            "optim.kind": optimizer,
            "optim.lr": float(f"{lr * lr_scale:.2g}"),
            "optim.embedding_lr_ratio": 1 / lr_scale,
            "optim.head_lr_ratio": 1 / lr_scale,
            "optim.weight_decay": 0.01 / lr_scale,
            "optim.betas": [0.9, 0.999],
            "trainer.max_epochs": epochs if epochs in (None, 1) else 3,
        }

    def causal_lm(self, vocab_size: int) -> PretrainedLM:
        return PretrainedLM(self._build("AutoModelForCausalLM", "language model", vocab_size)[0])

    def encoder_decoder(self, source: int | None, target: int, tied: bool) -> PretrainedT5:
        """`tied` has no effect: the model's files decide which weights it shares."""
        return PretrainedT5(self._build("AutoModelForSeq2SeqLM", "T5", max(source or 0, target))[0])

    def classifier(self, vocab_size: int, classes: Sequence[str] | None) -> PretrainedClassifier:
        names = dict(enumerate(classes or ["score"]))
        auto = "AutoModelForSequenceClassification"
        model, has_new_weights = self._build(
            auto, "encoder", vocab_size, id2label=names, problem_type=None
        )
        trained_classes = [name for _, name in sorted(self._build_config().id2label.items())]
        return PretrainedClassifier(model, None if has_new_weights else trained_classes)

    def embedder(self, vocab_size: int) -> PretrainedEmbedder:
        return PretrainedEmbedder(self._build("AutoModel", "encoder", vocab_size)[0])

    def _validate_model_for_task(self, config: Any, kind: str, vocab_size: int) -> None:
        if _get_model_kind(config.model_type) != kind:
            raise UserError(
                f"model.name={self.name} is a {config.model_type} model, which cannot do this "
                f"task; choose {_KIND_DESCRIPTIONS[kind]}."
            )
        if vocab_size > config.vocab_size:
            raise UserError(
                f"The data has a vocabulary of {vocab_size:,}, but {self.name} of only "
                f"{config.vocab_size:,}; use its own tokenizer."
            )
        positions = (
            getattr(config, "max_position_embeddings", getattr(config, "max_seq_len", 0)) or 0
        )
        if any(name in config.model_type for name in _OFFSET_POSITION_TYPES):
            positions -= config.pad_token_id + 1
        for key, length in self._lengths.items():
            if 0 < positions < length:
                raise UserError(
                    f"{key}={length} is beyond the {positions} positions of {self.name}; lower it."
                )

    def _build(self, auto: str, kind: str, vocab_size: int, **changes: Any) -> tuple[Any, bool]:
        """Return the model, and whether any of its weights are newly initialized."""
        config = self._build_config(**changes)
        self._validate_model_for_task(config, kind, vocab_size)
        options = {"dtype": "float32", "trust_remote_code": False}
        with self._import_transformers() as transformers:
            if self._loads_checkpoint:
                return getattr(transformers, auto).from_config(config, **options), True
            model, report = getattr(transformers, auto).from_pretrained(
                self._name_or_path,
                config=config,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                **options,
            )
        new = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
        missing = new
        if kind == "encoder":  # Its head may be new.
            prefix = "" if model.base_model is model else model.base_model_prefix
            missing = {key for key in new if key.startswith(prefix) and "pooler" not in key}
        if missing:
            raise UserError(
                f"model.name={self.name} lacks the weights {min(missing)}; choose another."
            )
        return model.train(), bool(new)

    def _build_config(self, **changes: Any) -> Any:
        assert self.config
        with self._import_transformers() as transformers:
            values = _sanitize_config(json.loads(self.config))
            if (model_type := values.get("model_type")) not in transformers.CONFIG_MAPPING:
                raise UserError(
                    f"model.name={self.name} is of the type {model_type}, which transformers does "
                    "not know, and code that comes with a model is never run; choose another."
                )
            if "id2label" in changes:
                values = {k: v for k, v in values.items() if k not in ("label2id", "num_labels")}
            config = transformers.CONFIG_MAPPING[model_type].from_dict(values | changes)
        if not (hasattr(config, "hidden_size") and hasattr(config, "vocab_size")):
            raise UserError(
                f"model.name={self.name} is a {model_type} model, which has other parts beside "
                "one for text; choose a model for text alone."
            )
        if self.dropout is not None:
            rates = [k for k, v in config.to_dict().items() if type(v) is float]
            config.update({k: self.dropout for k in rates if "dropout" in k or "pdrop" in k})
        return config

    @contextmanager
    def _import_transformers(self) -> Iterator[Any]:
        try:
            with process.importing():
                import transformers
        except ImportError as error:
            raise UserError(
                "model=pretrained needs transformers (the extra `pretrained`); "
                "run pip install transformers."
            ) from error
        transformers.logging.set_verbosity_error()  # A new head is expected.
        transformers.logging.disable_progress_bar()
        try:
            with process.importing():  # It imports most of its modules on first use.
                yield transformers
        except UserError, MemoryError:
            raise
        except Exception as error:  # From transformers, the hub client or a file parser.
            advice = (
                "there is no such directory, so check the name, the network, and `hf auth login`"
            )
            advice = "check its files" if os.path.isdir(self._name_or_path) else advice
            reason = str(error).strip().partition("\n")[0][:200]
            raise UserError(
                f"model.name={self.name} cannot be loaded ({reason}); {advice}."
            ) from error


def _sanitize_config(values: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _sanitize_config(value) if isinstance(value, dict) and key != "label2id" else value
        for key, value in values.items()
        if not key.startswith(_IGNORED_KEY_PREFIXES)
    }


def _get_model_kind(model_type: str) -> str | None:
    """Classify a model type. transformers also lists BERT as a causal LM, which it is not."""
    if model_type in tables.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES:
        return "T5" if model_type in _T5_TYPES else None
    if model_type in tables.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return "encoder"
    return "language model" if model_type in tables.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES else None
