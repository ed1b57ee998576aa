"""The command line of `train` and `prepare`."""

import json
import re
import sys
from pathlib import Path

import pytest
from factories import defaults
from launching import ROOT, SMALL, Run, launch

from samestep.cli import main

# These need other data or a model, and have their own tests.
ELSEWHERE = ("pretrained", "mix", "embed_mix", "no_duplicates", "group_by_label")
OPTIONS = sorted(
    f"{path.parent.name}={path.stem}"
    for path in (ROOT / "conf").glob("*/*.yaml")
    if path.parent.name not in ("hydra", "loader", "model", "data") and path.stem not in ELSEWHERE
)


@pytest.mark.parametrize("option", OPTIONS)
def test_every_option_in_conf_trains(option, train, train_pairs):
    own_files = [f"data.{key}=null" for key in ("train", "valid", "test", "source", "target")]
    losses = (train_pairs(option, *own_files) if "multi30k" in option else train(option)).losses()
    assert losses[-1] < losses[0]


@pytest.mark.parametrize(("size", "width"), [("tiny", 128), ("small", 256), ("base", 384)])
def test_typed_options_and_keys_win_over_an_experiment(size, width, text_file, tmp_path):
    typed = [f"model={size}", "model.layers=1", "optim=adamw", "data=lm_window", "loader=gpu"]
    place = [f"data.path={text_file}", "run_dir=run", "trainer.max_steps=0"]
    main(["train", "experiment=shakespeare_fast", *typed, *place])
    run = Run(tmp_path / "run")
    assert run.checkpoint().weights["model.stack.blocks.0.up.weight"].shape == (4 * width, width)
    assert (run.config["model"]["layers"], run.config["optim"]["lr"]) == (
        1,
        defaults("optim/adamw")["lr"],
    )
    assert (run.config["data"]["seq_len"], run.config["loader"]["batch_size"]) == (64, 32)


@pytest.mark.parametrize("preset", ["default", "workers", "gpu"])
def test_every_loader_preset_runs_with_and_without_workers(preset, train):
    assert (
        train(f"loader={preset}").losses()
        == train(f"loader={preset}", "loader.num_workers=0").losses()
    )


def test_the_sample_runs_when_nothing_is_named_and_says_so(tmp_path, capsys):
    main(["train", "debug=quick"])
    (folder,) = (tmp_path / "outputs").iterdir()
    assert "built-in sample" in capsys.readouterr().out.splitlines()[0]
    config = Run(folder).config
    chosen = [config["model"][key] for key in ("layers", "width", "dropout")]
    assert None not in [*chosen, config["loader"]["batch_size"], config["trainer"]["eval_every"]]
    assert Run(folder).summary["steps"] == 5


def test_a_saved_tokenizer_serves_another_run(train):
    first = train("tokenizer=bpe")
    assert train("tokenizer=pretrained", f"tokenizer.name={first.path}").losses() == first.losses()


def test_a_sampler_of_ones_own_plugs_in(train):
    assert (
        train("sampler._target_=factories.Reversed").losses()
        != train("sampler=sequential").losses()
    )


def test_prepare_fills_the_cache_and_makes_no_run(train, text_file, tmp_path, capsys):
    main(["prepare", f"data.path={text_file}", *SMALL])
    assert "tokens" in capsys.readouterr().out
    assert not (tmp_path / "outputs").exists()
    entries = set((tmp_path / "cache").iterdir())
    train()
    assert set((tmp_path / "cache").iterdir()) == entries


@pytest.mark.parametrize(
    "name",
    ["données.txt", "a (copy 2).txt", "it's", "2024_01", "lr=0.1,b.txt", "~/home.txt", "a\\"],
)
def test_paths_work_as_typed(name, train, text_file, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    path = text_file.rename(tmp_path / name.removeprefix("~/"))
    assert train(f"data.path={name}").config["data"]["path"] == str(path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("data.path=missing.txt", "missing.txt matches no file"),
        ("data.path=", "data.path is empty"),
        ("data.text=body", "add data.path"),
        ("data.path=text.txt data.text=body", "not JSON Lines or Parquet"),
        ("data.valid=text.txt", "add data.path"),
        ("data.path=text.txt data.seq_len=9999", "lower data.seq_len"),
        ("data.valid_fraction=0.6 data.test_fraction=0.6", "is left to train on"),
        ("data.encoding=klingon", "data.encoding=klingon"),
        ("trainer.max_step=5", "did you mean trainer.max_steps"),
        ("+trainer.max_step=5", "did you mean trainer.max_steps"),
        ("+data.seqlen=5", "did you mean data.seq_len"),
        ("+sed=1", "did you mean seed"),
        ("model=huge", "choose from auto, base, pretrained, small, tiny"),
        ("model.width=100 model.heads=3", "model.width=100 is not divisible by model.heads=3"),
        ("model=tiny model.heads=5", "not divisible"),
        ("model.heads=5", "not divisible"),
        ("model.width=33", "even width"),
        ("loader.batch_size=0", "loader.batch_size=0 .* greater than 0"),
        ("optim.lr=fast", "optim.lr=fast .* number"),
        ("trainer.precision=fp8", "'auto', 'fp32', 'bf16' or 'fp16'"),
        ("tokenizer=pretrained", "tokenizer.name"),
        ("tokenizer.name=gpt2", "a key of tokenizer=pretrained"),
        ("experiment=shakespeare", "add data.path="),
        ("data.path=text.txt data.train=text.txt", "leave one out"),
        ("data.path=text.txt data.valid_fraction=0 trainer.patience=2", "needs a validation"),
        ("resume=nowhere", "has no config.yaml"),
        ("resume=nowhere run_dir=elsewhere", "leave out run_dir"),
        ("init_from=nowhere", "has no config.yaml"),
        ("resum=run", "did you mean resume"),
        ("seed=???", "add seed="),
        ("seed=${nope}", "nope"),
        ("data=null", "cannot be read"),
        ("seed=1,2", "add -m"),
        ("book.txt", "key=value"),
        ("seed=[", "cannot be read"),
        ("debug=quick run_dir=text.txt/run", "Not a directory"),
    ],
)
def test_bad_input_gets_one_sentence_and_leaves_no_folder(
    arguments, message, run_expecting_error, text_file, tmp_path
):
    assert re.search(message, run_expecting_error("train", *arguments.split()))
    assert not (tmp_path / "outputs").exists()


@pytest.mark.skipif(sys.platform == "darwin", reason="MPS may be there")
def test_a_missing_device_is_refused(run_expecting_error, text_file):
    assert "not available" in run_expecting_error(
        "train", f"data.path={text_file}", "trainer.device=mps"
    )


@pytest.mark.parametrize(
    "words",
    [
        "train --help",
        "train +trainer.max_step=5",
        "train data.path=missing.txt",
        "inspect data.path=missing.txt",
        *(f"{command} run=absent" for command in ("generate", "evaluate", "predict", "export")),
    ],
)
def test_help_and_mistakes_do_not_wait_for_torch(words):
    output = launch("-X", "importtime", "-m", "samestep", *words.split(), succeeds="help" in words)
    assert "samestep.cli" in output
    assert not re.search(r"\| +torch\b|Traceback", output)


@pytest.mark.parametrize("command", [[], ["evaluate"], ["generate"], ["report"], ["export"]])
def test_each_command_has_help(command, capsys):
    main([*command, "--help"])
    assert capsys.readouterr().out.startswith(" ".join(["usage: samestep", *command]))


def test_shakespeare_fast_reaches_its_loss(real_data, tmp_path):
    path = real_data / "tinyshakespeare/input.txt"
    main(["train", "experiment=shakespeare_fast", f"data.path={path}", "run_dir=run"])
    summary = Run(tmp_path / "run").summary
    assert (summary["valid"]["tokens"], "test" in summary) == (111_540, False)
    assert summary["valid"]["loss"] <= 1.88


def test_overfitting_one_batch_takes_its_loss_to_nothing(pair_file):
    keys = ["data=seq2seq", f"data.path={pair_file}", "model.layers=1", "model.width=32"]
    main(
        [
            "train",
            *keys,
            "loader.batch_size=4",
            "debug=overfit",
            "trainer.max_steps=60",
            "run_dir=r",
        ]
    )
    run = Run(Path("r"))
    assert run.losses()[-1] < 0.05 < 1 < run.summary["valid"]["loss"]


def test_profiling_prints_the_costliest_operations_and_changes_no_step(train, capsys):
    run = train("debug=profile", "trainer.max_steps=15")
    assert "aten::" in capsys.readouterr().out
    assert json.loads((run.path / "profile.json").read_bytes())["traceEvents"]
    assert run.losses() == train("trainer.max_steps=15").losses()
