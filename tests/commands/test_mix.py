"""`data=mix` and `data=lm_stream`, from the command line."""

import json
import math
import shutil
from pathlib import Path

import pytest
import yaml
from faults import STEP
from launching import ROOT, SMALL, Run, mixture, pairs, sentences, write_rows
from pretrained_models import save_random

from samestep.cli import main

TINY = [key for key in SMALL if not key.startswith("data.")]
STREAM = ["data=lm_stream", "data.path=text.txt"]


def test_a_copy_of_the_example_trains_reports_each_source_and_moves(tmp_path, capsys):
    for folder in ("mine/experiment", "my data"):
        Path(folder).mkdir(parents=True)
    shutil.copy(ROOT / "conf/experiment/mix.yaml", "mine/experiment/ours.yaml")
    Path("my data/book.txt").write_text(sentences(900))
    Path("my data/news (2).txt").write_text("Überall Schnee! " * 400)
    keys = ["experiment=ours", "data.path=my data", "data.sources.news.path=news (2).txt"]
    main(["train", *keys, *TINY, "trainer.log_every=3", "run_dir=run", "--config-dir", "mine"])
    run = Run(tmp_path / "run")
    assert "In all 6 steps:" in capsys.readouterr().out
    assert "Ü" in (run.path / "tokenizer.json").read_text(encoding="utf-8")
    assert {"book/loss", "news/loss"} <= {key for line in run.lines("train") for key in line}

    valid = run.summary["valid"]
    nats = sum(valid[f"{name}/loss"] * valid[f"{name}/tokens"] for name in ("book", "news"))
    assert valid["tokens"] == valid["book/tokens"] + valid["news/tokens"]
    assert valid["perplexity"] == pytest.approx(math.exp(nats / valid["tokens"]))

    Path("my data").rename("moved")
    main(["evaluate", "run=run", "data.path=moved", "trainer.precision=fp32", "trainer.device=cpu"])
    assert json.loads(capsys.readouterr().out)["valid"] == pytest.approx(valid)
    main(["train", "resume=run", "data.path=moved", "trainer.max_steps=8"])
    main(["generate", "run=run", "prompt=The", "max_new_tokens=3"])
    assert run.summary["steps"] == 8


def test_the_sample_learns_each_source_with_its_own_loss_and_sampler():
    main(["train", "data=mix", "model.width=32", "trainer.max_epochs=2", "run_dir=run"])
    run = Run(Path("run"))
    samplers = [source["sampler"] for source in run.config["data"]["sources"].values()]
    assert samplers == ["no_duplicates", "random", "group_by_label"]
    test = run.summary["test"]
    assert min(test["paraphrases/mrr"], test["scored/spearman"], test["labelled/mrr"]) > 0.75


def test_both_directions_of_one_file_never_train_on_a_held_out_pair(run_expecting_error, capsys):
    write_rows("p.tsv", [("de", "en"), *pairs(100)])
    there = {"path": "p.tsv", "source": "de", "target": "en", "prefix": "to English"}
    back = {"path": "p.tsv", "source": "en", "target": "de", "prefix": "to German"}
    back |= {"valid_fraction": 0, "test_fraction": 0}
    keys = mixture("seq2seq", there=there, back=back)
    main(["train", *keys, "+data.objective.beam_size=1", "run_dir=run"])
    assert "another source holds them out: 10 rows" in capsys.readouterr().out
    assert len(Path("run/predictions/there.test.txt").read_text().splitlines()) == 5

    assert "add source= one of ['there', 'back']" in run_expecting_error(
        "predict", "run=run", "input=p.tsv"
    )
    main(["predict", "run=run", "input=p.tsv", "source=back"])
    assert capsys.readouterr().out.count("\n") == 100


def test_rows_of_a_source_that_is_only_scored_shape_neither_steps_nor_tokenizer(capsys):
    rows = [(f"zyxwv {n}", f"zyxwv {n + 1}") for n in range(40)]
    write_rows("a.tsv", [("text", "text_pair"), *pairs(30), *rows])
    write_rows("b.tsv", [("text", "text_pair"), *((b.upper(), a) for a, b in rows)])
    whole = {"path": "a.tsv", "valid_fraction": 0, "test_fraction": 0}
    main(["train", *mixture("pairs", a=whole, b={"path": "b.tsv", "only": "valid"}), "run_dir=run"])
    assert "train          30 rows" in capsys.readouterr().out
    assert "zyx" not in Path("run/tokenizer.json").read_text(encoding="utf-8")
    assert Run(Path("run")).summary["valid"]["rows"] == 40


def test_resuming_a_mixed_stream_from_every_step_changes_no_bit(
    train_stream, inject_before_call, tmp_path
):
    copies = []
    inject_before_call(*STEP, lambda: copies.append(shutil.copytree("whole", f"copy{len(copies)}")))
    keys = ["trainer.max_steps=14", "loader.batch_size=20", "trainer.checkpoint_every=1"]
    train_stream(*keys, "loader.num_workers=1", "run_dir=whole")
    assert "stream: The stream has ended" in Path("whole/train.log").read_text()
    for copy in copies[1:14:2]:
        main(["train", f"resume={copy}", "loader.num_workers=0"])
        Run(Path(copy)).assert_equals(Run(Path("whole")))


def test_one_pass_ends_a_stream_that_has_steps_to_spare(text_file):
    keys = ["data.valid_fraction=0", "data.test_fraction=0", "trainer.max_epochs=1"]
    main(["train", *STREAM, *SMALL, *keys, "trainer.max_steps=999", "run_dir=run"])
    assert Run(Path("run")).summary["steps"] == math.ceil(text_file.stat().st_size / (8 * 16))


def two(kind="lm_window", **second):
    return mixture(kind, a={"path": "text.txt"}, b={"path": "text.txt"} | second)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (STREAM, "add trainer.max_steps or trainer.max_minutes"),
        ([*STREAM, "trainer.max_epochs=1"], "length is unknown"),
        ([*STREAM, "trainer.max_steps=1", "sampler=bucketed"], "needs random access"),
        (two("lm_stream"), "give each source a weight"),
        (two(weight=2), "data.sources.a.weight is missing"),
        (two(path="gone.txt"), "Source b: data.sources.b.path="),
        (two(path="null"), "Source b: it names no file"),
        (two(seq_length=3), "did you mean data.sources.b.seq_len?"),
        (two(wieght=3), "did you mean data.sources.b.weight?"),
        (["experiment=mix", "data.seq_len=9"], "A mixture takes data.sources.NAME.seq_len"),
        (["data=mix", "data.sources.scored.weight=2"], "data.sources.labelled.weight is missing"),
        (two(sampler="shuffled"), "data.sources.b.sampler=shuffled is not one of"),
        (mixture("lm_window", a={}, b={"kind": "pairs"}), "mix sources of one task"),
        (mixture("classify", a={}), "cannot be mixed"),
        (["data=mix", "data.path=."], "has no sources"),
        (["data.path=https://127.0.0.1/a.txt"], "use data=lm_stream"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(keys, cause, run_expecting_error, text_file):
    assert cause in run_expecting_error("train", *keys)
    assert not Path("outputs").exists()


def test_a_sources_own_key_is_named_where_it_does_not_fit(text_file, tmp_path, run_expecting_error):
    keys = [key for key in two(seq_len=41) if not key.startswith("model.")]
    keys += ["data.sources.a.seq_len=8"]
    model = ["model=pretrained", f"model.name={save_random('gpt2', tmp_path / 'gpt2')}"]
    assert "data.sources.b.seq_len=41 is beyond the 40 positions" in run_expecting_error(
        "train", *keys, *model
    )
    assert "or data.sources.b.seq_len" in run_expecting_error(
        "train", *keys, "loader.max_tokens=20"
    )


def test_a_stored_source_cannot_name_foreign_code(train_stream, run_expecting_error):
    run = train_stream()
    tree = run.config
    tree["data"]["sources"]["book"]["_target_"] = "os.system"
    (run.path / "config.yaml").write_text(yaml.safe_dump(tree))
    assert "trust_code=true" in run_expecting_error("evaluate", f"run={run.path}")
