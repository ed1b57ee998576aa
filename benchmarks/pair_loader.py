"""Multi30k: padding, and padded batches a second against `datasets` with transformers' collator."""

import tempfile
from itertools import islice
from pathlib import Path

import yaml
from torch.utils.data import DataLoader

from benchmarks.loader import compare, loading
from benchmarks.measure import ROOT
from benchmarks.multi30k import FILES, folder
from benchmarks.runs import verdict
from samestep.data.cache import Cache
from samestep.data.contracts import Data
from samestep.data.loader import Loader
from samestep.data.samplers import Bucketed, Random, TokenBudget
from samestep.data.sources.seq2seq import PairSource
from samestep.distributed.context import DistributedContext
from samestep.settings import TokenizerSettings

ROWS = 64


def main() -> None:
    keys = yaml.safe_load((ROOT / "conf/data/seq2seq.yaml").read_text())
    keys = {key: value for key, value in keys.items() if key in PairSource.model_fields}
    with tempfile.TemporaryDirectory() as cache:
        source = PairSource(**keys | FILES | {"path": str(folder())})
        data = source.prepare(TokenizerSettings(kind="bpe"), Cache(Path(cache)))
        budget = loading(max_tokens=data.recipe["loader.max_tokens"])
        loaders = {
            name: Loader(data.splits["train"], sampler, settings, 0, DistributedContext())
            for name, sampler, settings in [
                ("random", Random(), loading(batch_size=ROWS)),
                ("bucketed", Bucketed(), loading(batch_size=ROWS)),
                ("token_budget", TokenBudget(), budget),
            ]
        }
        shares = {name: _padding(loader) for name, loader in loaders.items()}
        print("  padding:", ", ".join(f"{name} {share:.1%}" for name, share in shares.items()))
        print(f"  under 10% with token_budget: {verdict(shares['token_budget'] < 0.1)}")
        theirs = _with_datasets(data)
        compare(
            {
                "samestep": lambda: loaders["random"],  # a whole epoch, so its planning counts
                "datasets and the collator": lambda: islice(theirs, 200),
            }
        )


def _padding(loader: Loader) -> float:
    masks = [share[0].tensors[f"{side}_mask"] for share in loader for side in ("source", "target")]
    return 1 - sum(int(mask.sum()) for mask in masks) / sum(mask.numel() for mask in masks)


def _with_datasets(data: Data) -> DataLoader:
    """The same ids, tokenised ahead of time and held in memory."""
    from datasets import Dataset
    from tokenizers import Tokenizer
    from transformers import DataCollatorForSeq2Seq, PreTrainedTokenizerFast

    rows, backend = data.splits["train"], Tokenizer.from_str(data.tokenizer.target.json)
    sides = {"input_ids": rows.sources, "labels": rows.targets}
    columns = {
        name: [side[row].tolist() for row in range(len(rows))] for name, side in sides.items()
    }
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<|endoftext|>")
    collator = DataCollatorForSeq2Seq(tokenizer)
    return DataLoader(Dataset.from_dict(columns), ROWS, shuffle=True, collate_fn=collator)
