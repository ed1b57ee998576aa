"""`export`, against what transformers and sentence-transformers make of its folders."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from glue_files import official_layout
from launching import labelled, pairs, write_rows
from pretrained_models import bert_tiny
from sentence_transformers import SentenceTransformer

import samestep
from samestep.cli import main

TEXTS = [
    "The cat sees my hen.",
    "  two one\tfour \n",
    "Größe 猫 🙂 <|endoftext|> [SEP] </s> <mask>",
    "three " * 50,
]
BRIEFLY = ["trainer.max_steps=3", "trainer.precision=fp32", "trainer.device=cpu", "run_dir=run"]


def exported(run):
    main(["export", f"run={run.path}", "output=out"])
    return samestep.load(run.path, "trainer.precision=fp32", "trainer.device=cpu")


def fine_tuned(name, *keys):
    return exported(samestep.train("model=pretrained", f"model.name={name}", *BRIEFLY, *keys))


def assert_is_the_language_model(ours, logits_of):
    theirs = hf.AutoModelForCausalLM.from_pretrained("out")
    tokenizer = hf.AutoTokenizer.from_pretrained("out")
    for text in TEXTS:
        ids = ours.tokenizer.encode(text).tolist()
        assert tokenizer(text)["input_ids"] == ids
        window = torch.tensor([ids[:16]])
        torch.testing.assert_close(theirs(window).logits, logits_of(window), atol=1e-4, rtol=0)
    assert logits_of(window).std() > 0.01
    prompt = tokenizer("The", return_tensors="pt")
    written = theirs.generate(**prompt, max_new_tokens=8, do_sample=False)[0]
    expected = ours.generate("The", max_new_tokens=8, temperature=0)
    assert tokenizer.decode(written, skip_special_tokens=True) == expected


@pytest.mark.parametrize("tokenizer", ["bpe", "word", "char", "byte"])
def test_our_language_model_has_the_same_ids_logits_and_text_in_transformers(tokenizer, train):
    ours = exported(train(f"tokenizer={tokenizer}", "model.layers=2", "model.rope_base=500"))
    assert_is_the_language_model(ours, ours.task.model)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "openai-gpt"])
def test_so_has_a_fine_tuned_one(kind, saved, text_file):
    ours = fine_tuned(saved(kind), f"data.path={text_file}", "data.seq_len=16")
    assert_is_the_language_model(ours, lambda ids: ours.task.model.inner(ids).logits)


@pytest.mark.parametrize("texts", [1, 2])
@pytest.mark.parametrize("kind", ["bert", "roberta", "distilbert", "real"])
def test_a_classifier_gives_the_same_labels_and_probabilities_in_a_pipeline(kind, texts, saved):
    write_rows("t.tsv", [("text", "other", "label"), *((a, b, b.split()[0]) for a, b in pairs(60))])
    keys = ["data=classify", "data.path=t.tsv", "data.text=text", "data.max_length=20"]
    keys += ["data.text_pair=other"] * (texts == 2)
    ours = fine_tuned(bert_tiny() if kind == "real" else saved(kind), *keys)
    rows = TEXTS if texts == 1 else list(zip(TEXTS, TEXTS[1:] + TEXTS[:1], strict=True))
    asked = rows if texts == 1 else [{"text": a, "text_pair": b} for a, b in rows]
    answers = hf.pipeline("text-classification", "out")(
        asked, top_k=None, truncation=True, batch_size=4
    )
    with pytest.warns(UserWarning, match="only 20 of"):
        labels, probabilities = ours.classify(rows), ours.probabilities(rows)
    assert [answer[0]["label"] for answer in answers] == labels
    for answer, expected in zip(answers, probabilities, strict=True):
        assert {a["label"]: a["score"] for a in answer} == pytest.approx(expected, abs=1e-4)


def test_a_regression_gives_scores_on_the_scale_of_its_data(saved):
    write_rows("t.tsv", [("text", "label"), *((t, str(100.5 + len(t))) for t, _ in labelled(60))])
    ours = fine_tuned(saved("bert"), "data=classify", "data.path=t.tsv", "data.max_length=30")
    scores = [each["score"] for each in hf.pipeline("text-classification", "out")(TEXTS[:2])]
    assert scores == pytest.approx(ours.classify(TEXTS[:2]), abs=1e-3)
    assert min(scores) > 50


@pytest.mark.filterwarnings("ignore:.*longer than")
@pytest.mark.parametrize("kind", ["bert", "roberta", "real"])
def test_an_embedder_gives_the_same_vectors_in_sentence_transformers(kind, saved, pair_file):
    keys = ["data=pairs", f"data.path={pair_file}", "data.text=source", "data.text_pair=target"]
    ours = fine_tuned(bert_tiny() if kind == "real" else saved(kind), *keys, "data.max_length=20")
    vectors = SentenceTransformer("out", device="cpu").encode(TEXTS)
    np.testing.assert_allclose(vectors, ours.embed(TEXTS), atol=1e-5)


def test_t5_writes_the_same_texts_with_the_runs_search(saved, capsys):
    write_rows("t.tsv", [("source", "target"), *((a, b.split()[0]) for a, b in pairs(120))])
    keys = ["data=seq2seq", "data.path=t.tsv", "data.prefix=The"]
    keys += ["data.objective.beam_size=3", "optim.lr=0.02", "trainer.max_steps=40"]
    ours, sources = fine_tuned(saved("t5"), *keys), [source for source, _ in pairs(4)]
    assert "begin each text with 'The'" in capsys.readouterr().out
    theirs = hf.AutoModelForSeq2SeqLM.from_pretrained("out")
    tokenizer = hf.AutoTokenizer.from_pretrained("out")
    batch = tokenizer([f"The {text}" for text in sources], padding=True, return_tensors="pt")
    texts = tokenizer.batch_decode(theirs.generate(**batch), skip_special_tokens=True)
    assert theirs.generation_config.num_beams == 3
    assert texts == ours.translate(sources)
    assert all(texts)


@pytest.mark.parametrize(
    ("fixture", "method"),
    [("train_pairs", "translate"), ("train_labels", "probabilities"), ("train_tuples", "embed")],
)
def test_any_other_model_opens_in_samestep_without_its_run(fixture, method, request, tmp_path):
    train, texts = request.getfixturevalue(fixture), ["eins zwei", "four one"]
    run = train()
    expected = getattr(exported(run), method)(texts)
    shutil.rmtree(run.path)
    shutil.move("out", "elsewhere")
    again = samestep.load("elsewhere", "trainer.precision=fp32", "trainer.device=cpu")
    np.testing.assert_equal(getattr(again, method)(texts), expected)
    assert not any(str(tmp_path).encode() in f.read_bytes() for f in Path("elsewhere").iterdir())
    started = train("init_from=elsewhere", "trainer.max_steps=0").checkpoint().weights
    torch.testing.assert_close(started, again.task.state_dict())


def test_nothing_is_replaced_unasked_and_a_new_export_leaves_none_of_the_old(
    train, train_labels, run_expecting_error
):
    first, second = train_labels(), train()
    main(["export", f"run={first.path}"])
    out = first.path / "export"
    (out / "notes.txt").write_text("mine")
    files = first.files
    assert "overwrite=true" in run_expecting_error("export", f"run={second.path}", f"output={out}")
    assert "a run" in run_expecting_error("export", f"run={second.path}", f"output={first.path}")
    assert "GLUE" in run_expecting_error("export", f"run={second.path}", "output=model.zip")
    assert first.files == files
    main(["export", f"run={second.path}", f"output={out}", "overwrite=true"])
    names = ["config.json", "model.safetensors", "notes.txt", "tokenizer.json"]
    assert sorted(file.name for file in out.iterdir()) == [*names, "tokenizer_config.json"]
    assert "model=pretrained" in run_expecting_error("generate", f"run={out}")


def test_an_exported_language_model_is_fine_tuned_as_a_pretrained_one(train, text_file):
    run = train()
    exported(run)
    keys = [f"data.path={text_file}", "data.seq_len=16", *BRIEFLY, "trainer.max_steps=0"]
    again = samestep.train("model=pretrained", "model.name=out", *keys)
    assert again.summary["test"] == pytest.approx(run.summary["test"], rel=1e-5)


def test_a_glue_run_gives_its_model_and_its_submission(saved):
    keys = ["data=glue", "data.task=rte", f"data.path={official_layout('glue')}"]
    ours = fine_tuned(saved("bert"), *keys, "data.max_length=30")
    (answer,) = hf.pipeline("text-classification", "out")([{"text": "one", "text_pair": "two"}])
    assert [answer["label"]] == ours.classify([("one", "two")])
    assert set(hf.AutoConfig.from_pretrained("out").label2id) == {"entailment", "not_entailment"}
    assert Path("out/submission.zip").exists()
