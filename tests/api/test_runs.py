"""`samestep.train` and `samestep.load`, against the command line."""

import json
import random
import signal
import sys
from pathlib import Path

import hydra
import numpy as np
import pytest
from faults import STEP, send
from launching import ROOT, Run, launch

import samestep
from samestep.cli import main

TEXTS = ["eins zwei drei", "four four", "007", "NA"]


def predicted(run, output):
    Path("new.txt").write_text("\n".join(TEXTS))
    main(["predict", f"run={run.path}", "input=new.txt", f"output={output}"])
    return Path(output)


def test_training_equals_the_command_and_leaves_the_caller_as_it_was(train):
    before = random.getstate(), signal.getsignal(signal.SIGINT), sys.stdout
    with hydra.initialize_config_dir(str(ROOT / "conf/loader"), version_base="1.3"):
        run = samestep.train(*train.settings)
        assert "num_workers" in hydra.compose("workers")
    assert (random.getstate(), signal.getsignal(signal.SIGINT), sys.stdout) == before
    Run(run.path).assert_equals(train())
    assert run.summary == Run(run.path).summary
    assert run.path.parent == Path("outputs").absolute()


def test_ctrl_c_saves_and_the_same_call_continues(train, inject_before_call):
    whole = train()
    inject_before_call(*STEP, send("SIGINT"), call=3)
    with pytest.raises(KeyboardInterrupt):
        samestep.train(*train.settings, "run_dir=again")
    Run(samestep.train(*train.settings, "run_dir=again").path).assert_equals(whole)


def test_generate_gives_the_commands_text(train, capsys):
    run = train()
    capsys.readouterr()
    main(["generate", f"run={run.path}", "prompt=The", "seed=3", "top_k=5", "max_new_tokens=30"])
    text = samestep.load(run.path).generate("The", seed=3, top_k=5, max_new_tokens=30)
    assert f"{text}\n" == capsys.readouterr().out


def test_translate_gives_the_commands_lines(train_pairs):
    run = train_pairs()
    loaded = samestep.load(run.path)
    assert loaded.translate(iter(TEXTS)) == predicted(run, "o.txt").read_text().split("\n")[:-1]
    assert loaded.translate(["", *TEXTS[:1]])[0] == ""
    assert loaded.translate([]) == []


def test_classify_gives_the_commands_classes(train_labels):
    run = train_labels()
    records = list(map(json.loads, predicted(run, "o.jsonl").read_text().splitlines()))
    loaded = samestep.load(run.path)
    assert loaded.classify(TEXTS) == [record["prediction"] for record in records]
    for chances, record in zip(loaded.probabilities(TEXTS), records, strict=True):
        assert chances == pytest.approx(record["probabilities"], abs=1e-4)
    assert len(loaded.classify(["", "a\nb", " "])) == 3


def test_embed_gives_the_commands_vectors(train_tuples):
    run = train_tuples()
    loaded = samestep.load(run.path)
    np.testing.assert_array_equal(loaded.embed(TEXTS), np.load(predicted(run, "o.npy")))
    assert loaded.embed([]).shape == (0, 16)
    assert loaded.embed(["", "a\nb"]).shape == (2, 16)


def test_misuse_is_named(train_labels):
    run = samestep.load(train_labels().path)
    for call, message in [
        (lambda: run.generate("x"), "call classify"),
        (lambda: run.classify("one text"), "in a list"),
        (lambda: run.classify(["a", None]), "Item 1 is not a text"),
        (lambda: samestep.load("nowhere"), "nowhere"),
        (lambda: samestep.train("trainer.max_step=1"), "trainer.max_steps"),
        (lambda: samestep.train([{"x": 1}]), "train="),
        (lambda: samestep.train("-m", "seed=0,1"), "only for samestep train"),
        (lambda: samestep.loaders("data=classify", train=[1]), "data=custom"),
    ]:
        with pytest.raises(samestep.UserError, match=message):
            call()


def test_the_names_are_all_there_and_help_needs_no_torch():
    assert all(getattr(samestep, name) for name in samestep.__all__)
    code = "import sys, samestep.cli as c; c.main(['train', '-h']); print('torch' in sys.modules)"
    assert launch("-c", code).endswith("False\n")
