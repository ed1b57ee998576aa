"""`model=pretrained`, against transformers itself."""

import json
import math
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from factories import table_source
from faults import STEP, send
from launching import TRAIN, Run, launch, pairs, write_rows
from pretrained_models import bert_tiny

from samestep.cli import main
from samestep.data.tokenizer import Tokenizer
from samestep.models.pretrained import Pretrained

FP32_CPU = ["trainer.precision=fp32", "trainer.device=cpu"]


def open_model(name, dropout=None):
    model = Pretrained(name=name, dropout=dropout, config=None)
    return model.model_copy(update={"config": model.read_config()})


def build_arguments(name, path, *keys):
    return ["train", "model=pretrained", f"model.name={name}", f"data.path={path}", *keys]


def train(name, path, *keys, run_dir="run"):
    main(build_arguments(name, path, "trainer.log_every=1", *FP32_CPU, *keys, f"run_dir={run_dir}"))
    return Run(Path(run_dir))


@pytest.mark.parametrize("texts", [1, 2])
@pytest.mark.parametrize("kind", ["bert", "roberta", "distilbert", "electra", "real"])
def test_ids_logits_and_gradients_are_those_of_transformers(kind, texts, saved, cache):
    name = bert_tiny() if kind == "real" else saved(kind)
    rows = [(*pair, "ab"[n % 2]) for n, pair in enumerate([*pairs(12), ("The hen", "A fox.")])]
    keys = {"text": 0, "text_pair": 1 if texts == 2 else None, "label": 2, "valid_fraction": 0}
    source = table_source(write_rows("t.tsv", rows), max_length=5 + 4 * texts, **keys)
    model = open_model(name, dropout=0)
    split = source.prepare(Tokenizer(model.read_tokenizer()), cache).splits["train"]
    batch = {key: torch.tensor(value) for key, value in split.gather(split.keys(0, 0)).items()}

    columns = list(map(list, zip(*rows, strict=True)))[:texts]
    options = {"truncation": True, "max_length": source.max_length, "padding": True}
    expected = hf.AutoTokenizer.from_pretrained(name)(*columns, return_tensors="pt", **options)
    assert torch.equal(batch["mask"], expected["attention_mask"].bool())
    assert torch.equal(batch["ids"][batch["mask"]], expected["input_ids"][batch["mask"]])

    model_wrapper = model.classifier(1, ["a", "b"])
    if kind == "distilbert":
        del expected["token_type_ids"]
    both = (
        model_wrapper(batch["ids"], batch["mask"], batch["segments"]),
        model_wrapper.inner(**expected).logits,
    )
    torch.testing.assert_close(*both, atol=1e-4, rtol=1e-4)
    grads = [torch.autograd.grad(x.sin().sum(), list(model_wrapper.parameters())) for x in both]
    torch.testing.assert_close(
        *([g.to_dense() for g in each] for each in grads), atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize(
    ("kind", "names"),
    [("xlm-roberta", ["ZWEI", "EINS", "VIER", "DREI"]), ("big_bird", ["score"])],
)
def test_a_trained_head_answers_as_it_did(kind, names, saved, label_file):
    """Whatever the order of its classes, or the scale of the data."""
    auto = hf.AutoModelForSequenceClassification
    reference_model = auto.from_pretrained(saved(kind), id2label=dict(enumerate(names)))
    tokenizer = hf.AutoTokenizer.from_pretrained(saved(kind))
    for part in (reference_model, tokenizer):
        part.save_pretrained("tuned")
    if len(names) == 1:
        rows = [(text, str(100.5 + len(text))) for text, _ in pairs(60)]
        write_rows(label_file, [("text", "label"), *rows], ",")
    keys = ["data=classify", "data.max_length=32", "trainer.max_steps=1", "optim.lr=1e-12"]
    for record in train("tuned", label_file, *keys).records("test"):
        logits = reference_model(**tokenizer(record["text"], return_tensors="pt")).logits[0]
        if len(names) == 1:
            assert record["prediction"] == pytest.approx(logits.item(), abs=1e-3)
        else:
            probabilities = [record["probabilities"][name.lower()] for name in names]
            assert probabilities == pytest.approx(logits.softmax(0).tolist(), abs=1e-4)


def test_ids_of_another_vocabulary_are_rejected(saved, run_expecting_error):
    np.array([0, 1] * 100, np.uint16).tofile("train.bin")
    Path("meta.pkl").write_bytes(pickle.dumps({"vocab_size": 2, "itos": {0: "a", 1: "b"}}))
    assert "vocabulary" in run_expecting_error(
        *build_arguments(saved("gpt2"), "train.bin", "data.seq_len=8")
    )


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_language_model_evaluates_and_generates_as_in_transformers(
    kind, saved, text_file, capsys
):
    name, keys = saved(kind), ["data.seq_len=16", "data.test=test.txt"]
    Path("test.txt").write_text(text := text_file.read_text()[:333])
    run = train(name, text_file, *keys, "trainer.max_steps=0", "trainer.precision=bf16")
    tokenizer, model = (
        hf.AutoTokenizer.from_pretrained(name),
        hf.AutoModelForCausalLM.from_pretrained(name),
    )
    ids = torch.tensor([tokenizer("\n").input_ids + tokenizer(text).input_ids])
    windows = [ids[:, start : start + 17] for start in range(0, ids.shape[1] - 1, 16)]
    nats = sum(model(w, labels=w).loss.item() * (w.shape[1] - 1) for w in windows)
    perplexity = math.exp(nats / (ids.shape[1] - 1))
    assert run.summary["test"]["perplexity"] == pytest.approx(perplexity, rel=1e-4)

    capsys.readouterr()
    main(["generate", "run=run", "prompt=The cat", "temperature=0", "max_new_tokens=9"])
    generated = model.generate(**tokenizer("The cat", return_tensors="pt"), max_new_tokens=9)
    assert (
        capsys.readouterr().out == tokenizer.decode(generated[0], skip_special_tokens=True) + "\n"
    )
    tuned = train(name, text_file, *keys, "trainer.max_steps=8", run_dir="tuned")
    assert tuned.summary["test"]["perplexity"] < 0.9 * perplexity


@pytest.mark.parametrize("beams", [1, 3])
def test_t5_has_the_loss_and_the_texts_of_transformers(beams, saved, pair_file):
    words = {"eins": "one", "zwei": "two two", "drei": "three one", "vier": "four"}
    rows = [(" ".join([de] * n), en) for n in range(1, 9) for de, en in words.items()]
    write_rows(pair_file, [("source", "target"), *rows * 4])
    rows = rows[::5]
    write_rows("test.tsv", [("source", "target"), *rows])
    keys = ["data=seq2seq", "data.test=test.tsv", "data.prefix=The cat sees: ", "optim.lr=0.02"]
    keys += ["model.dropout=0"]
    keys += [f"data.objective.beam_size={beams}", "loader.batch_size=8", "trainer.max_steps=99"]
    run = train(saved("t5"), pair_file, *keys)
    tokenizer = hf.AutoTokenizer.from_pretrained(saved("t5"))
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(saved("t5"))
    weights = run.checkpoint("best").weights
    model.load_state_dict(
        {k.removeprefix("model.inner."): v for k, v in weights.items()}, strict=False
    )
    texts, nats, tokens = [], 0, 0
    for source, target in rows:
        row = tokenizer(f"The cat sees: {source}", text_target=target, return_tensors="pt")
        nats += model(**row).loss.item() * row.labels.numel()
        tokens += row.labels.numel()
        generated = model.generate(row.input_ids, num_beams=beams, max_new_tokens=60)
        texts.append(tokenizer.decode(generated[0], skip_special_tokens=True).strip())
    assert run.summary["test"]["loss"] == pytest.approx(nats / tokens, rel=1e-4)
    main(["predict", "run=run", "input=test.tsv", "output=out.txt"])
    assert Path("out.txt").read_text().splitlines() == run.predictions == texts
    assert len(set(texts)) > 1


@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_a_run_resumes_bitwise_once_the_model_is_gone(
    kind, saved, label_file, text_file, inject_before_call
):
    name = shutil.copytree(saved(kind), "my model")
    data = [label_file, "data=classify", "data.max_length=32"] if kind == "bert" else [text_file]
    keys = [*data, *["data.seq_len=16"] * (kind == "gpt2"), "trainer.max_steps=6"]
    expected = train(name, *keys, run_dir="expected")
    for step in (2, 2):
        inject_before_call(*STEP, send("SIGTERM"), call=step)
        with pytest.raises(SystemExit, match="143"):
            train(name, *keys)
    shutil.rmtree(name)
    main(["train", "resume=run"])
    Run(Path("run")).assert_equals(expected)
    main(["train", "init_from=run", f"data.path={keys[0]}", *keys[1:], "run_dir=next"])
    assert Run(Path("next")).config["optim"] == expected.config["optim"]


@pytest.mark.slow
def test_three_ranks_fine_tune_as_one_does(saved, label_file):
    keys = ["data=classify", "data.max_length=32", "sampler=bucketed"]
    keys += ["trainer.max_steps=12", "trainer.log_every=1", "loader.batch_size=15", *FP32_CPU]
    launch(TRAIN, *build_arguments(saved("bert"), label_file, *keys, "run_dir=three")[1:], ranks=3)
    alone, three = train(saved("bert"), label_file, *keys), Run(Path("three"))
    assert three.losses() == pytest.approx(alone.losses(), abs=1e-4)
    assert three.summary["test"] == pytest.approx(alone.summary["test"], abs=1e-4)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ([], {"kind": "adamw", "lr": 3e-4, "embedding_lr_ratio": 1}),
        (["optim=adamw", "optim.lr=0.003"], {"lr": 0.003, "embedding_lr_ratio": 1}),
        (["optim.kind=adamw"], {"lr": 3e-4, "embedding_lr_ratio": 1}),
        (["optim=muon"], {"kind": "muon", "lr": 6.8e-4}),
    ],
)
def test_it_brings_its_tokenizer_and_a_fine_tuning_optimizer(keys, expected, label_file):
    run = train(bert_tiny(), label_file, "data=classify", "trainer.max_steps=1", *keys)
    assert expected.items() <= run.config["optim"].items()
    assert Tokenizer.load(run.path).token_to_id("[CLS]") == 101


@pytest.mark.parametrize(
    ("kind", "keys", "message"),
    [
        ("bert", "data.seq_len=8", "choose a causal language model"),
        ("t5", "data.seq_len=8", "choose a causal language model"),
        ("gpt2", "data=classify", "choose an encoder"),
        ("gpt2", "data=seq2seq data.source=text data.target=label data.max_length=30", "a T5"),
        ("gpt2", "data.seq_len=41", "data.seq_len=41 is beyond the 40 positions"),
        ("roberta", "data=classify data.max_length=40", "beyond the 39 positions"),
        ("bert", "data=classify data.max_length=2", "no room for text"),
        ("bert", "tokenizer=char", "brings its own tokenizer"),
        ("bert", "model.layers=2", "model.layers is a key of"),
    ],
)
def test_what_a_model_cannot_do_is_rejected(
    kind, keys, message, saved, label_file, run_expecting_error
):
    name = saved(kind)
    assert message in run_expecting_error(*build_arguments(name, label_file, *keys.split()))
    assert not Path("outputs").exists()


def test_code_that_comes_with_a_model_is_never_run(saved, text_file, run_expecting_error):
    directory = Path(shutil.copytree(saved("gpt2"), "model"))
    (directory / "mine.py").write_text("open('was run', 'w')")
    config = json.loads((directory / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"}
    (directory / "config.json").write_text(json.dumps(config))
    run = train(directory, text_file, "data.seq_len=8", "trainer.max_steps=1")
    assert "auto_map" not in run.config["model"]["config"]
    (directory / "config.json").write_text(json.dumps(config | {"model_type": "mine"}))
    assert "never run" in run_expecting_error(*build_arguments(directory, text_file))
    assert not Path("was run").exists()


def test_a_model_that_lacks_a_part_is_rejected(saved, text_file, run_expecting_error, monkeypatch):
    directory, keys = Path(shutil.copytree(saved("gpt2"), "model")), [text_file, "data.seq_len=8"]
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {"n_layer": 3}))
    assert "lacks the weights" in run_expecting_error(*build_arguments(directory, *keys))
    for pattern, message in [
        ("*.safetensors", "cannot be loaded"),
        ("tokenizer*", "has no tokenizer"),
        ("config.json", "config.json"),
    ]:
        for file in directory.glob(pattern):
            file.unlink()
        assert message in run_expecting_error(*build_arguments(directory, *keys))
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install transformers" in run_expecting_error(*build_arguments(directory, *keys))


def test_a_language_model_that_sees_later_tokens_is_rejected(saved, text_file, run_expecting_error):
    keys = build_arguments(saved("bert-generation"), text_file, "data.seq_len=16")
    assert "is not causal" in run_expecting_error(*keys)
