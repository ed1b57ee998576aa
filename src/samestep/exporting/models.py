"""A run's model in the format that most programs can read, which depends on its kind."""

import os
from pathlib import Path
from typing import Any

import torch
import yaml
from safetensors.torch import save_file

from samestep import config, sources
from samestep.config import Tree
from samestep.data.labelled_corpus import marks_of
from samestep.data.remote import is_url
from samestep.data.tokenizer import Tokenizer, Tokenizers, end_of, one_tokenizer
from samestep.exporting import nanochat
from samestep.exporting.tokenizer import write_tokenizer
from samestep.models import wrappers
from samestep.models.causal_lm import CausalLM
from samestep.runs.atomic_io import write_json
from samestep.runs.checkpoint import Checkpoint
from samestep.runs.directory import ExportDirectory
from samestep.tasks import heads
from samestep.tasks.base import Task
from samestep.tasks.classify import Classify
from samestep.tasks.embed import Embed
from samestep.tasks.lm import LanguageModel
from samestep.tasks.seq2seq import Seq2Seq

_SENTENCE_MODULES = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}


def write_model(
    task: Task,
    tokenizer: Tokenizers | None,
    tree: Tree,
    metadata: dict[str, Any],
    folder: Path,
    shown: str,
) -> list[str]:
    """Returns the lines of Python that load it, in which the folder is `shown`."""
    model = getattr(task, "model", None)
    if isinstance(task, LanguageModel) and isinstance(model, CausalLM | wrappers.PretrainedLM):
        _language_model(task, folder)
        return _auto("CausalLM", shown, bool(task.tokenizer))
    if isinstance(task, Classify) and isinstance(model, wrappers.PretrainedClassifier):
        _prepare_head(task, model)
        _encoder(model.inner, one_tokenizer(tokenizer), tree, folder, model.has_segments)
        return _auto("SequenceClassification", shown)
    if isinstance(task, Embed) and isinstance(model, wrappers.PretrainedEmbedder):
        _embedder(model.inner, one_tokenizer(tokenizer), tree, folder)
        return [f"model = sentence_transformers.SentenceTransformer({shown})"]
    if (
        isinstance(task, Seq2Seq)
        and isinstance(model, wrappers.PretrainedT5)
        and task.tokenizers.joint
    ):
        _t5(task, model, folder)
        prefixes = dict.fromkeys(filter(None, _of_each_source(tree, "prefix")))
        return _auto("Seq2SeqLM", shown) + [f"# begin each text with {p!r}" for p in prefixes]
    _own_format(task, tokenizer, tree, metadata, ExportDirectory(folder))
    trust = ", trust_code=True" * config.names_foreign_code(tree)
    return [f"run = samestep.load({shown}{trust})"]


def _auto(kind: str, shown: str, has_tokenizer: bool = True) -> list[str]:
    lines = [f"model = transformers.AutoModelFor{kind}.from_pretrained({shown})"]
    return (
        lines + [f"tokenizer = transformers.AutoTokenizer.from_pretrained({shown})"] * has_tokenizer
    )


def _of_each_source(tree: Tree, key: str) -> list[Any]:
    trees = sources.own_trees(tree).values() or [tree]
    return [config.get(own, f"data.{key}") for own in trees]


def _language_model(task: LanguageModel, folder: Path) -> None:
    if isinstance(task.model, CausalLM):
        end_id = task.tokenizer.end_id if task.tokenizer else None
        write_json(
            folder / "config.json", nanochat.configuration(task.model, task.context_length, end_id)
        )
        save_file(nanochat.weights(task.model), folder / "model.safetensors", {"format": "pt"})
        positions = task.context_length
    else:
        assert isinstance(task.model, wrappers.PretrainedLM)
        task.model.inner.save_pretrained(folder)
        positions = getattr(task.model.inner.config, "max_position_embeddings", task.context_length)
    if task.tokenizer:
        write_tokenizer(folder, task.tokenizer, positions)


def _prepare_head(task: Classify, model: wrappers.PretrainedClassifier) -> None:
    settings = model.inner.config
    settings.label2id = {name: number for number, name in settings.id2label.items()}
    settings.problem_type = "single_label_classification" if task.classes else "regression"
    if not task.classes:  # it has learnt scores in deviations from their mean
        head = model.head
        with torch.no_grad():
            weight, bias = heads.rescale_head(head.weight, head.bias, [task.mean, task.std], [0, 1])
            head.weight.copy_(weight)
            head.bias.copy_(bias)


def _encoder(inner: Any, tokenizer: Tokenizer, tree: Tree, folder: Path, segments: bool) -> int:
    """Returns the most tokens in a row."""
    longest = _of_each_source(tree, "max_length")[0]
    inner.save_pretrained(folder)
    frames = [marks_of(tokenizer, texts) for texts in (1, 2)]
    write_tokenizer(folder, tokenizer, longest, frames, inner.config.pad_token_id, segments)
    return longest


def _embedder(inner: Any, tokenizer: Tokenizer, tree: Tree, folder: Path) -> None:
    longest = _encoder(inner, tokenizer, tree, folder, segments=False)
    modules = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (kind, path) in enumerate(_SENTENCE_MODULES.items())
    ]
    write_json(folder / "modules.json", modules)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": longest})
    pooling = {"word_embedding_dimension": inner.config.hidden_size, "pooling_mode": "mean"}
    (inside := folder / _SENTENCE_MODULES["Pooling"]).mkdir()
    write_json(inside / "config.json", pooling)


def _t5(task: Seq2Seq, model: wrappers.PretrainedT5, folder: Path) -> None:
    tokenizer = task.tokenizers.target
    model.set_generation_config(task.search_config, task.max_length)
    model.inner.save_pretrained(folder)
    frame = [[], [end_of(tokenizer)]]
    write_tokenizer(folder, tokenizer, task.max_length, [frame], model.inner.config.pad_token_id)


def _own_format(
    task: Task,
    tokenizer: Tokenizers | None,
    tree: Tree,
    metadata: dict[str, Any],
    folder: ExportDirectory,
) -> None:
    """It is made to be handed on, so of each path it keeps only the last name."""
    for key, value in config.flatten(tree).items():
        if key in ("cache_dir", "code_dir", "init_from"):
            tree[key] = None
        elif isinstance(value, str) and (is_url(value) or os.path.isabs(value)):
            config.put(tree, key, Path(value.partition("?")[0]).name or ".")
    text = yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)
    folder.config_path.write_text(text, encoding="utf-8")
    for name, content in (tokenizer.files if tokenizer else {}).items():
        (folder.path / name).write_text(content, encoding="utf-8")
    kept = {key: metadata[key] for key in ("task_args", "data_fingerprint", "fingerprint_version")}
    Checkpoint(task.state_dict(), {}, kept).save(folder.get_checkpoint_path("best"))
