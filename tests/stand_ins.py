"""Small files under the names that the docs use, in the present folder."""

import gzip
import json
import random
import shutil
from pathlib import Path

import datasets
import duckdb
from glue_files import official_layout
from launching import ROOT, labelled, pairs, sentences, write_rows
from pretrained_models import save_random

_MODELS = {
    "google/bert_uncased_L-2_H-128_A-2": "bert",
    "google-bert/bert-base-uncased": "bert",
    "sentence-transformers/all-MiniLM-L6-v2": "bert",
    "distilbert/distilbert-base-uncased": "distilbert",
    "FacebookAI/roberta-base": "roberta",
    "distilbert/distilgpt2": "gpt2",
    "google-t5/t5-small": "t5",
}
_TEXTS = ["book.txt", "other.txt", "letters.txt", "questions.txt", "corpora/book.txt"]
_TEXTS += ["corpus/a.txt", "poems/train.txt", "poems/valid.txt", "poems/test.txt"]


def write_all():
    for seed, name in enumerate(_TEXTS):
        _write(name, sentences(300, seed))
    for seed, name in enumerate(["shards/0", "shards/1", "corpora/web/0"], start=20):
        lines = (json.dumps({"text": sentences(9, 100 * seed + n)}) + "\n" for n in range(40))
        _write(f"{name}.jsonl.gz", "".join(lines))
    for name, count in {"corpus/train": 100, "other/news": 5}.items():
        for language, texts in zip(("de", "en"), zip(*pairs(count), strict=True), strict=True):
            _write(f"{name}.{language}", "\n".join(texts))
    _write("new.de", "eins zwei\ndrei\n")
    for name, count in {"tickets.csv": 100, "new.csv": 5, "last-week.csv": 9}.items():
        write_rows(name, [("body", "queue"), *labelled(count)], ",")
    write_rows("faq.csv", [("question", "answer"), *pairs(100)], ",")
    duckdb.sql("select question as text, answer as text_pair from 'faq.csv'").to_parquet(
        "pairs.parquet"
    )
    for name in ("glue", "glue_data"):
        official_layout(name)
    ids = [list(line.encode()) for line in sentences(100).splitlines()]
    datasets.Dataset.from_dict({"input_ids": ids}).save_to_disk("tokenised")
    draw = random.Random(0)
    write_rows("Beauty.txt", [map(str, [n, *draw.sample(range(50), 6)]) for n in range(99)], " ")
    for name, kind in _MODELS.items():
        save_random(kind, name, max_position_embeddings=514)
    shutil.copytree(ROOT / "examples", "examples")
    Path("train.py").symlink_to(ROOT / "train.py")


def _write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
