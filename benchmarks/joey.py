"""Train JoeyNMT on Multi30k, de to en, and decode the test set. Prints its figures as JSON.

python benchmarks/joey.py DATA_FOLDER WORK_FOLDER
"""

import gzip
import json
import re
import subprocess
import sys
from pathlib import Path

import sacrebleu
import sentencepiece
import yaml

EPOCHS, VOCABULARY = 5, 4000
STEPS = EPOCHS * 454  # 29,000 pairs, 64 a batch


def configuration(work: Path) -> dict:
    side = {
        "level": "bpe",
        "voc_file": str(work / "vocabulary.txt"),
        "tokenizer_cfg": {"model_file": str(work / "bpe.model")},
    }
    stack = {
        "type": "transformer",
        "num_layers": 3,
        "num_heads": 4,
        "hidden_size": 256,
        "ff_size": 512,
        "dropout": 0.1,
        "layer_norm": "pre",
        "embeddings": {"embedding_dim": 256, "scale": True, "dropout": 0.0},
    }
    return {
        "name": "multi30k",
        "model_dir": str(work / "model"),
        "use_cuda": False,
        "data": {
            "dataset_type": "plain",
            "train": str(work / "train"),
            "dev": str(work / "val"),
            "test": str(work / "test_2016_flickr"),
            "src": side | {"lang": "de"},
            "trg": side | {"lang": "en"},
        },
        "model": {
            "initializer": "xavier_uniform",
            "embed_initializer": "xavier_uniform",
            "tied_embeddings": True,
            "tied_softmax": True,
            "encoder": stack,
            "decoder": stack,
        },
        "training": {
            "optimizer": "adamw",
            "adam_betas": [0.9, 0.98],
            "learning_rate": 1.5e-3,
            "learning_rate_min": 1e-8,
            "scheduling": "warmupinversesquareroot",
            "learning_rate_warmup": 400,
            "label_smoothing": 0.1,
            "normalization": "tokens",
            "batch_size": 64,
            "epochs": EPOCHS,
            "logging_freq": 10,
            "validation_freq": STEPS,
            "early_stopping_metric": "bleu",
        },
        "testing": {
            "beam_size": 5,
            "beam_alpha": 1.0,
            "batch_size": 64,
            "eval_metrics": ["bleu"],
            "sacrebleu_cfg": {"tokenize": "13a"},
        },
    }


def prepare(data: Path, work: Path) -> None:
    for file in data.glob("*.gz"):
        (work / file.stem).write_bytes(gzip.decompress(file.read_bytes()))
    sentencepiece.SentencePieceTrainer.train(
        input=[work / "train.de", work / "train.en"],
        model_prefix=work / "bpe",
        model_type="bpe",
        vocab_size=VOCABULARY,
        character_coverage=1.0,
        unk_id=0,  # JoeyNMT's order
        pad_id=1,
        bos_id=2,
        eos_id=3,
        minloglevel=2,
    )
    pieces = [line.split("\t")[0] for line in _lines(work / "bpe.vocab")]
    (work / "vocabulary.txt").write_text("\n".join(pieces) + "\n", encoding="utf-8")
    (work / "joey.yaml").write_text(yaml.safe_dump(configuration(work)))


def main(data: Path, work: Path) -> None:
    prepare(data, work)
    command = [sys.executable, "-m", "joeynmt", "train", str(work / "joey.yaml")]
    done = subprocess.run(command, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr[-3000:]
    # Its own clocks, which leave out start-up, preparation and validation.
    log = (work / "model/train.log").read_text(encoding="utf-8")
    epochs = re.findall(r"total training loss.* ([\d.]+)\[sec\]", log)
    assert len(epochs) == EPOCHS
    written, references = work / "model/best.hyps.test", work / "test_2016_flickr.en"
    figures = {
        "train_seconds": sum(map(float, epochs)),
        "beam_seconds": float(re.findall(r"Generation took ([\d.]+)", log)[-1]),
        "bleu": sacrebleu.corpus_bleu(_lines(written), [_lines(references)]).score,
    }
    print(json.dumps(figures))


def _lines(file: Path) -> list[str]:
    return file.read_text(encoding="utf-8").removesuffix("\n").split("\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
