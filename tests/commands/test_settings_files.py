"""Configuration files and command lines, as people save and type them."""

from pathlib import Path

import pytest
import torch
from faults import STEP
from launching import SMALL_LABELS, TRAIN, Run, labelled, launch, write_rows

from samestep.cli import main

EXPERIMENT = "# @package _global_\n# café\nseed: 7\n"


def experiment(content, name="mine.yaml"):
    Path("configs/experiment").mkdir(parents=True)
    Path("configs/experiment", name).write_bytes(content)
    return ["experiment=mine", "--config-dir", "configs"]


def test_an_experiment_may_come_from_a_windows_editor(train):
    saved = EXPERIMENT.replace("\n", "\r\n").rstrip().encode("utf-8-sig")
    assert train(*experiment(saved)).config["seed"] == 7


@pytest.mark.parametrize("command", ["train", "inspect"])
@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (EXPERIMENT.encode("cp1252"), "mine.yaml", "mine.yaml is not UTF-8"),
        (EXPERIMENT.encode("utf-16"), "mine.yaml", "mine.yaml is not UTF-8"),
        (f"{EXPERIMENT}trainer:\n\tmax_steps: 3".encode(), "mine.yaml", "mine.yaml, line 5"),
        (f"{EXPERIMENT}seed: 8".encode(), "mine.yaml", "line 4 is not YAML (found duplicate key"),
        (b"seed: 7", "mine.yaml", "# @package _global_"),
        (EXPERIMENT.encode(), "mine.yml", "rename it to mine.yaml"),
        (EXPERIMENT.encode(), "other.yaml", "multi30k_fast, other,"),
        (f"{EXPERIMENT}data: {{path: a, text: no}}".encode(), "mine.yaml", "put quotes around"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_in_an_experiment_is_named(content, name, message, command, run_expecting_error):
    assert message in run_expecting_error(command, *experiment(content, name))


def test_names_in_any_script_work_unquoted_in_an_ascii_locale():
    Path(folder := "données [1]").mkdir()
    rows = [(f"{text} 猫", f"{label}é") for text, label in labelled(60)]
    file = write_rows(f"{folder}/表 (a),b.CSV", [("tëxt", "étiquette"), *rows], ",")
    keys = [f"data.path={file}", "data.text=tëxt", "data.label=étiquette", *SMALL_LABELS]
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0"}
    assert "run=résumé" in launch(TRAIN, *keys, "run_dir=résumé", **ascii_only)
    main(["train", *keys, "run_dir=plain"])
    Run(Path("résumé")).assert_equals(Run(Path("plain")))


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("model.layers=1000000000", "needs over"),
        ("model.feed_forward=10000000000000", "lower model.width"),
        ("tokenizer.vocab_size=10000000000", "2000000"),
    ],
)
def test_sizes_that_no_machine_holds_are_refused_before_anything_is_built(
    key, message, train, run_expecting_error
):
    assert message in run_expecting_error("train", *train.settings, key)
    assert not Path("outputs").exists()


def test_a_batch_that_does_not_fit_gets_a_sentence(train, inject_before_call, run_expecting_error):
    inject_before_call(*STEP, lambda: torch.empty(10**15))
    assert "Out of memory; raise loader.micro_batches" in run_expecting_error(
        "train", *train.settings
    )
