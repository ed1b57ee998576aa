"""What `data=seq2seq` concludes from the training pairs: a recipe, and how to write and score."""

import math
import re
from collections.abc import Sequence
from statistics import median
from typing import Any

import numpy as np

from samestep.data.pairs import Pairs
from samestep.data.tokenizer import Tokenizer

SPARE_TOKENS = 10  # an output may have these, besides `growth` for each token of its source
_RECIPES = [
    # below this many tokens on both sides: layers, width, tokens a step, epochs, dropout, decay
    (200_000, 2, 128, 1024, 12, 0.1, 0.2),
    (600_000, 3, 128, 2048, 10, 0.1, 0.2),
    (3_000_000, 3, 128, 4096, 6, 0.1, 0.2),
    (30_000_000, 4, 256, 8192, 4, 0.1, 0.1),
    (math.inf, 6, 384, 16384, 2, 0.0, 0.03),
]
_FEWEST_STEPS = 300
_LOOK_AT = 1000  # targets, to tell their script
_HAN = re.compile("[\u3400-\u9fff]")
# Thai, Lao, Tibetan, Burmese, Khmer and kana, which put no spaces between words either.
_UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff]")


def recipe(sources: Sequence[Pairs]) -> dict[str, Any]:
    sizes = np.concatenate([rows.lengths(rows.keys(0, 0)).sum(1) for rows in sources])
    tokens = int(sizes.sum())
    _, layers, width, step, epochs, dropout, decay = next(r for r in _RECIPES if tokens < r[0])
    return {
        "model.layers": layers,
        "model.width": width,
        "model.dropout": dropout,
        "optim.weight_decay": decay,
        "sampler": "token_budget",
        "loader.max_tokens": max(step, int(sizes.max())),
        "loader.batch_size": max(1, round(step / sizes.mean())),
        "trainer.max_epochs": max(epochs, _FEWEST_STEPS // math.ceil(tokens / step)),
    }


def task_args(train: Pairs, tokenizer: Tokenizer, max_length: int) -> dict[str, Any]:
    assert train.targets is not None
    rows = train.keys(0, 0)
    source, target = train.lengths(rows).T - 1
    growth = float(np.quantile((target - SPARE_TOKENS) / np.maximum(1, source), 0.999))
    some = rows[:: math.ceil(len(rows) / _LOOK_AT)]
    texts = [tokenizer.decode(train.targets[row][:-1].tolist()) for row in some]
    splitter = _bleu_tokenizer("".join(texts))
    words = median(len(text.split() if splitter == "13a" else text) for text in texts)
    return {
        "max_length": max_length,
        "growth": max(1.5, round(1.1 * growth, 2)),
        "script_tokenizer": splitter,
        # BLEU counts runs of four words, so it is zero for shorter texts, however right.
        "monitor": "bleu" if words >= 4 else "chrf",
    }


def shared_args(each: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The `task_args` that suit all sources of a mixture. A later choice serves an earlier one."""
    orders = {"script_tokenizer": ["13a", "zh", "char"].index, "monitor": ["bleu", "chrf"].index}
    return {key: max((args[key] for args in each), key=orders.get(key, float)) for key in each[0]}


def _bleu_tokenizer(text: str) -> str:
    """sacreBLEU's own for Chinese. Those for Japanese and others need dictionaries: characters."""
    letters = max(1, sum(map(str.isalpha, text)))
    if len(_UNSPACED.findall(text)) > letters / 10:
        return "char"
    return "zh" if len(_HAN.findall(text)) > letters / 10 else "13a"
