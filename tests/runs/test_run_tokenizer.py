"""A run's tokenizer keeps the exact JSON text that its data fingerprint hashes."""

import json
import pickle
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from launching import Run

from samestep.cli import main
from samestep.data.tokenizer import Tokenizer


def changes_on_round_trip(serialized):
    return tokenizers.Tokenizer.from_str(serialized).to_str() != serialized


def test_pickling_preserves_the_json_text():
    rng = random.Random(0)
    vocabulary = [(f"piece{index}", -20 * rng.random()) for index in range(500)]
    tokenizer = Tokenizer(tokenizers.Tokenizer(tokenizers.models.Unigram(vocabulary, 0)))
    assert changes_on_round_trip(tokenizer.json)
    assert pickle.loads(pickle.dumps(tokenizer)).json == tokenizer.json


def test_run_with_unigram_tokenizer_evaluates_and_resumes(saved, pair_file, capsys):
    tokenizer_file = Path(shutil.copytree(saved("t5"), "t5")) / "tokenizer.json"
    content = json.loads(tokenizer_file.read_bytes())
    for piece in content["model"]["vocab"]:
        piece[1] = float(np.float32(piece[1]))  # SentencePiece stores its scores in float32
    tokenizer_file.write_text(json.dumps(content))
    keys = ["data=seq2seq", f"data.path={pair_file}", "data.max_length=32", "run_dir=run"]
    keys += ["model=pretrained", "model.name=t5", "data.objective.beam_size=1"]
    main(["train", *keys, "trainer.max_steps=2", "trainer.precision=fp32"])
    run = Run(Path("run"))
    assert changes_on_round_trip((run.path / "tokenizer.json").read_text(encoding="utf-8"))
    capsys.readouterr()
    main(["evaluate", "run=run", "split=valid"])
    metrics = json.loads(capsys.readouterr().out)["valid"]
    assert metrics["loss"] == pytest.approx(run.summary["valid"]["loss"], abs=1e-4)
    main(["train", "resume=run", "trainer.max_steps=3"])
    assert run.summary["steps"] == 3


def test_damaged_run_tokenizer_is_reported(train, run_expecting_error):
    run = train()
    (run.path / "tokenizer.json").write_text("{")
    assert "tokenizer.json is damaged" in run_expecting_error("evaluate", f"run={run.path}")
