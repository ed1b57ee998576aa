"""Train on three sets of pairs with sentence-transformers' trainer. Prints its figures as JSON.

python benchmarks/st_trainer.py FOLDER MODEL RATE SEED EPOCHS [bf16]
"""

import csv
import json
import sys
import tempfile
from pathlib import Path

import transformers as hf
from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.evaluation import EmbeddingSimilarityEvaluator
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

SOURCES = {
    # file, separator, the columns of the texts and of the label, and the label to keep
    "sick": ("pairs/sick2014/SICK_train.txt", "\t", 1, 2, 4, "ENTAILMENT"),
    "snli": ("pairs/snli-counterfactual/train.tsv", "\t", 0, 1, 2, "entailment"),
    "medical": ("pairs/medical-question-pairs/mqp.csv", ",", 1, 2, 3, "1"),
}


def pairs(folder: str, name: str, separator: str, a: int, b: int, label: int, keep: str) -> Dataset:
    with Path(folder, name).open(encoding="utf-8", newline="") as file:
        rows = [row for row in csv.reader(file, delimiter=separator) if row[label] == keep]
    return Dataset.from_dict({"anchor": [r[a] for r in rows], "positive": [r[b] for r in rows]})


def spearman(model: SentenceTransformer, folder: str) -> float:
    lines = Path(folder, "glue/STS-B/dev.tsv").read_text(encoding="utf-8").splitlines()[1:]
    first, second, scores = zip(*(line.split("\t")[-3:] for line in lines), strict=True)
    evaluator = EmbeddingSimilarityEvaluator(list(first), list(second), list(map(float, scores)))
    return evaluator(model)["spearman_cosine"]


def main(folder: str, name: str, rate: str, seed: str, epochs: str, bf16: str = "") -> None:
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    hf.set_seed(int(seed))
    model, seconds = SentenceTransformer(name, device="cpu"), 0.0
    with tempfile.TemporaryDirectory() as work:
        arguments = SentenceTransformerTrainingArguments(
            work,
            per_device_train_batch_size=64,
            num_train_epochs=float(epochs),
            learning_rate=float(rate),
            batch_sampler="no_duplicates",
            multi_dataset_batch_sampler="proportional",
            seed=int(seed),
            use_cpu=True,
            bf16=bool(bf16),
            save_strategy="no",  # samestep's clock has no saves either
            disable_tqdm=True,
        )
        if float(epochs):
            trainer = SentenceTransformerTrainer(
                model,
                arguments,
                train_dataset={key: pairs(folder, *how) for key, how in SOURCES.items()},
                loss=MultipleNegativesRankingLoss(model),
            )
            seconds = trainer.train().metrics["train_runtime"]
    print(json.dumps({"seconds": seconds, "score": spearman(model, folder)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
