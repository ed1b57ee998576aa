"""Small parts to test with, most of them from the defaults in conf/."""

import os
import signal
import time
from dataclasses import dataclass

import numpy as np
import torch
import yaml
from launching import ROOT

from samestep.data.samplers import Random
from samestep.data.sources.classify import TableSource
from samestep.data.sources.glue import GlueSource
from samestep.data.sources.lm_stream import StreamSource
from samestep.data.sources.lm_window import WindowSource
from samestep.data.sources.pairs import TupleSource
from samestep.data.sources.seq2seq import PairSource
from samestep.models.architecture import Transformer
from samestep.models.attention import AttentionMask
from samestep.models.packing import PackingOptions, build_rectangular_batch
from samestep.models.transformer import EncoderOutput
from samestep.settings import LoaderSettings, OptimSettings, TokenizerSettings
from samestep.tasks.classify import Classify
from samestep.tasks.embed import Embed
from samestep.tasks.lm import LanguageModel
from samestep.tasks.seq2seq import Seq2Seq

WORDS = TokenizerSettings(kind="word", vocab_size=300)
BYTES = TokenizerSettings(kind="byte")


def defaults(option):
    values = yaml.safe_load((ROOT / "conf" / f"{option}.yaml").read_text())
    return {key: value for key, value in values.items() if key not in ("_target_", "objective")}


def source(path=None, **changes):
    path = path and str(path)
    return WindowSource(**defaults("data/lm_window") | {"path": path, "seq_len": 8} | changes)


def pair_source(path=None, **changes):
    return PairSource(**defaults("data/seq2seq") | {"path": path and str(path)} | changes)


def table_source(path=None, **changes):
    return TableSource(**defaults("data/classify") | {"path": path and str(path)} | changes)


def glue_source(path=None, **changes):
    return GlueSource(**defaults("data/glue") | {"path": path and str(path)} | changes)


def tuple_source(path=None, **changes):
    return TupleSource(**defaults("data/pairs") | {"path": path and str(path)} | changes)


def stream_source(path=None, **changes):
    keys = {"path": path and str(path), "seq_len": 8, "valid_fraction": 0, "test_fraction": 0}
    return StreamSource(**defaults("data/lm_stream") | keys | changes)


def tuples_of(data, split):
    """As the model reads them."""
    rows = data.splits[split]
    texts = [data.tokenizer.decode(rows.ids[text].tolist()) for text in range(len(rows.ids))]
    return [tuple(texts[at : at + rows.columns]) for at in range(0, len(texts), rows.columns)]


def labelled_of(data, split):
    """The texts of each row of a held-out split, and its class or score."""
    rows, classes = data.splits[split], data.task_args["classes"]
    labels = [classes[int(x)] if classes else x for x in rows.labels] if rows.has_labels else None
    return [(*rows.texts(row), *([labels[row]] if labels else [])) for row in range(len(rows))]


def build_loader_config(**changes):
    return LoaderSettings(**defaults("loader/default") | {"batch_size": 4} | changes)


def build_optimizer_config(option, **changes):
    return OptimSettings(**defaults(f"optim/{option}") | {"weight_decay": 0.2} | changes)


def build_language_model(vocab_size=20, context=8, tokenizer=None, **changes):
    """With random weights throughout, since the zeros of a new model would hide mistakes."""
    torch.manual_seed(0)
    sizes = defaults("model/auto") | {"layers": 2, "width": 16, "heads": 2, "dropout": 0}
    return _randomize_weights(
        LanguageModel(Transformer(**sizes | changes), tokenizer, vocab_size, context)
    )


def build_translator(data, **changes):
    torch.manual_seed(0)
    model = Transformer(**defaults("model/auto") | {"layers": 2, "width": 16, "dropout": 0})
    options = yaml.safe_load((ROOT / "conf/data/seq2seq.yaml").read_text())["objective"]
    del options["_target_"]
    return _randomize_weights(Seq2Seq(model, data.tokenizer, **data.task_args | options | changes))


def build_classifier(data):
    torch.manual_seed(0)
    model = Transformer(**defaults("model/auto") | {"layers": 2, "width": 16, "dropout": 0})
    return _randomize_weights(Classify(model, data.tokenizer, **data.task_args))


def build_embedder(data, dropout=0):
    torch.manual_seed(0)
    model = Transformer(**defaults("model/auto") | {"layers": 2, "width": 16, "dropout": dropout})
    return _randomize_weights(Embed(model, data.tokenizer, **data.task_args, scale=20))


def _randomize_weights(task):
    for parameter in task.parameters():
        torch.nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5)
    return task


def prepare_batch(task, arrays):
    """Return the input of `task.forward` for a dataset's padded batch."""
    tensors = {name: torch.as_tensor(values) for name, values in arrays.items()}
    return task.prepare_batch(tensors, PackingOptions())


def compute_unpacked_logits(model, source_ids, decoder_ids):
    """Run an `EncoderDecoder` on unpadded rectangles, with no packing and no cache."""
    source = build_rectangular_batch(source_ids)
    mask = AttentionMask(causal=False, dense=torch.ones_like(source_ids, dtype=torch.bool)[:, None])
    states = model.encoder((model.embedding or model.decoder.embedding)(source_ids), source, mask)
    cos_sin = model.encoder.compute_rope(source.position_ids)
    return model.decoder(decoder_ids, encoder=EncoderOutput(states, cos_sin, mask))


def text_of(data, split):
    return data.tokenizer.decode(data.splits[split].stream.ids[1:].tolist())


def pairs_of(data, split):
    """As the model reads them."""
    rows, tokenizers = data.splits[split], data.tokenizer
    sides = [(rows.sources, tokenizers.source), (rows.targets, tokenizers.target)]
    return [
        tuple(tok.decode(side[row][:-1].tolist()) for side, tok in sides if side is not None)
        for row in range(len(rows))
    ]


@dataclass
class Ragged:
    """Rows of 1 to 8 tokens, with junk where padding goes."""

    count: int
    text_bytes = None

    def keys(self, seed, epoch):
        return np.arange(self.count)

    def lengths(self, keys):
        return keys[:, None] * 5 % 8 + 1

    def gather(self, keys):
        ids = np.stack([np.random.default_rng(key).integers(20, size=9) for key in keys])
        lengths = self.lengths(keys)[:, 0]
        ids = ids[:, : lengths.max() + 1]
        return {"inputs": ids[:, :-1], "targets": ids[:, 1:], "lengths": lengths}


class FailsOnRank1(LanguageModel):
    def forward(self, batch):
        if os.environ["RANK"] == "1":
            raise RuntimeError("the cause on rank one")
        return super().forward(batch)


class ReadsLossOnHost(LanguageModel):
    def forward(self, batch):
        loss, count = super().forward(batch)
        self.latest_loss = loss.item()
        return loss, count


class CallsPaddedLoss(LanguageModel):
    """Trains through the model's public `loss`, as a custom task does."""

    def forward(self, batch):
        return self.model.loss(batch.input_ids, batch.labels), batch.labels.numel()


class PreEmpted(LanguageModel):
    """Gets the signals of a submitit job under SLURM, once."""

    def forward(self, batch):
        if not os.path.exists("pre-empted"):
            os.mkdir("pre-empted")
            signal.raise_signal(signal.SIGTERM)
            signal.raise_signal(signal.SIGUSR2)
        return super().forward(batch)


class Reversed(Random):
    def order(self, rows, seed, epoch):
        return np.arange(rows)[::-1]


def build_slowly(folder, log):
    """For the cache: write a file in two halves, and note each attempt in `log`."""
    (folder / "file").write_text("half")
    with open(log, "a") as file:
        file.write("built\n")
    time.sleep(float(os.getenv("PAUSE", "0")))
    (folder / "file").write_text("whole")
    return {}
