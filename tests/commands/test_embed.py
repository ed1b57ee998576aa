"""`data=pairs`, from the command line."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from launching import Run, triplets, write_rows
from pretrained_models import bert_tiny, save_random

from samestep.cli import main


@pytest.mark.parametrize(
    ("loss", "score"), [("null", "mrr"), ("cosine", "spearman"), ("labels", "mrr")]
)
def test_the_sample_is_learnt_with_each_loss(loss, score, capsys):
    keys = ["data=pairs", f"data.loss={loss}", "model.width=32", "loader.batch_size=32"]
    for steps in (0, 60):
        main(["train", *keys, f"trainer.max_steps={steps}", f"run_dir={steps}"])
    before, after = (Run(Path(steps)).summary["test"][score] for steps in ("0", "60"))
    assert after > max(0.7, before + 0.1)
    assert "built-in sample" in capsys.readouterr().out


def test_predict_writes_a_unit_vector_for_each_line_or_row(
    train_tuples, capsys, run_expecting_error
):
    run, texts = train_tuples(), [row[0] for row in triplets(120)]
    assert run.config["sampler"]["_target_"].endswith("NoDuplicates")
    Path("lines.txt").write_text(f"{texts[5]}\n\n{texts[0]}\n")
    for name, output in [("triplets.tsv", "a.npy"), ("lines.txt", "b.NPY"), ("lines.txt", "c.csv")]:
        main(["predict", f"run={run.path}", f"input={name}", f"output={output}"])
    table, lines = np.load("a.npy"), np.load("b.NPY")
    assert (table.shape, table.dtype, lines.shape) == ((120, 16), np.float32, (3, 16))
    np.testing.assert_allclose(np.linalg.norm(lines, axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(lines[::2], table[[5, 0]], atol=0.02)
    np.testing.assert_allclose(np.loadtxt("c.csv", delimiter=","), lines, atol=1e-7)

    capsys.readouterr()
    main(["evaluate", f"run={run.path}", "trainer.precision=fp32", "trainer.device=cpu"])
    assert json.loads(capsys.readouterr().out)["test"] == pytest.approx(run.summary["test"])
    assert "needs single texts" in run_expecting_error(
        "train", *train_tuples.settings, "sampler=group_by_label"
    )
    assert "no_duplicates is for data=pairs" in run_expecting_error(
        "train", "data=glue", "sampler=no_duplicates"
    )


def test_a_file_has_one_cosine_loss_as_a_split_and_as_an_input(tmp_path, capsys):
    for name, scores in (("train.tsv", "012345"), ("high.tsv", "45")):
        rows = [(f"{name} {score}", "other", score) for score in scores]
        write_rows(name, [("text", "text_pair", "label"), *rows])
    keys = ["data=pairs", "data.path=train.tsv", "data.valid=high.tsv", "data.loss=cosine"]
    main(["train", *keys, "trainer.max_steps=1", "trainer.precision=fp32", "run_dir=run"])
    capsys.readouterr()
    main(["evaluate", "run=run", "input=high.tsv", "trainer.precision=fp32"])
    found = json.loads(capsys.readouterr().out)["input"]
    assert found == pytest.approx(Run(tmp_path / "run").summary["valid"])


def test_a_very_common_text_does_not_shrink_the_batches_unasked(capsys):
    rows = [(f"Question {n}?", "Yes." if n % 2 else f"Answer {n}.") for n in range(300)]
    keys = ["data=pairs", f"data.path={write_rows('faq.tsv', [('text', 'text_pair'), *rows])}"]
    main(["train", *keys, "trainer.max_steps=0"])
    assert "an epoch is 5 steps" in capsys.readouterr().out
    main(["train", *keys, "trainer.max_steps=0", "sampler=no_duplicates"])
    assert "allows only 2." in capsys.readouterr().out


@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta", "electra"])
def test_a_pretrained_encoder_gives_the_mean_of_its_last_layer(kind, train_tuples, tmp_path):
    name = save_random(kind, tmp_path / kind)
    keys = ["data=pairs", "data.path=triplets.tsv", "data.max_length=30", "model=pretrained"]
    keys += [f"model.name={name}", "loader.micro_batches=2", "trainer.precision=fp32"]
    for steps in (0, 2):
        main(["train", *keys, f"trainer.max_steps={steps}", f"run_dir={steps}"])
        main(["predict", f"run={steps}", "input=triplets.tsv", f"output={steps}.npy", keys[-1]])
    texts = [row[0] for row in triplets(120)]
    batch = hf.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    mask = batch["attention_mask"]
    hidden = hf.AutoModel.from_pretrained(name)(batch["input_ids"], mask).last_hidden_state
    expected = torch.nn.functional.normalize((hidden * mask[..., None]).sum(1)).detach()
    np.testing.assert_allclose(np.load("0.npy"), expected, atol=1e-5)
    assert np.abs(np.load("2.npy") - np.load("0.npy")).max() > 1e-3


def test_embed_mix_reads_the_three_sets_and_scores_bert_tiny_as_others_do(real_data, capsys):
    keys = [f"data.path={real_data}", f"model.name={bert_tiny()}", "trainer.max_steps=0"]
    main(["train", "experiment=embed_mix", *keys, "run_dir=run"])
    output = capsys.readouterr().out
    assert all(f" {rows} rows" in output for rows in ("1,299", "2,770", "1,524", "1,500"))
    assert "an epoch is 89 steps" in output
    # sentence-transformers gives 0.694.
    assert Run(Path("run")).summary["valid"]["spearman"] == pytest.approx(0.694, abs=0.002)
