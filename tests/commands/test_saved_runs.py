"""`evaluate` and `generate`."""

import json
import sys

import numpy as np
import pytest
import yaml

from samestep.cli import main

EXACT = ["trainer.device=cpu", "trainer.precision=fp32"]


@pytest.fixture
def output(capsys):
    def output(*arguments):
        capsys.readouterr()
        main([*arguments, *EXACT])
        return capsys.readouterr().out

    return output


def rewrite(run, section, key, value):
    config = run.config
    config[section][key] = value
    (run.path / "config.yaml").write_text(yaml.safe_dump(config))


@pytest.mark.parametrize("tokenizer", ["char", "bpe"])
def test_evaluate_repeats_the_summary_from_another_folder(tokenizer, train, output, monkeypatch):
    run = train("data.path=text.txt", f"tokenizer={tokenizer}")
    monkeypatch.chdir(run.path)
    scores = json.loads(output("evaluate", "run=.", "cache_dir=cold", "loader.eval_batch_size=3"))
    assert scores == {split: pytest.approx(run.summary[split]) for split in ("valid", "test")}


def test_evaluate_follows_moved_data_and_refuses_changed_data(
    train, output, run_expecting_error, text_file
):
    run = train()
    moved = text_file.rename("moved (1).txt")
    assert "matches no file" in run_expecting_error("evaluate", f"run={run.path}")
    scores = json.loads(output("evaluate", f"run={run.path}", f"data.path={moved}", "split=test"))
    assert scores == {"test": pytest.approx(run.summary["test"])}
    moved.write_text(moved.read_text()[:-500])
    assert "input=FILE" in run_expecting_error("evaluate", f"run={run.path}", f"data.path={moved}")


def test_evaluate_scores_all_of_another_file(train, output, text_file, tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps({"body": text_file.read_text()}))
    run = train("data.path=rows.json", "data.text=body")
    (tmp_path / "rows.json").unlink()
    (tmp_path / "new.txt").write_text("A cat.")
    assert (
        json.loads(output("evaluate", f"run={run.path}", "input=new.txt"))["input"]["tokens"] == 6
    )


@pytest.mark.parametrize("prompt", ["it's 5, or [6]: ${HOME} 猫", "007", "null", "'a'", "a=b\nc"])
def test_generate_takes_any_prompt_as_typed_and_needs_no_data(prompt, train, output, text_file):
    run = train()
    text_file.unlink()
    text = output("generate", f"run={run.path}", f"prompt={prompt}", "max_new_tokens=3", "top_k=2")
    assert text.startswith(prompt)
    assert len(text) == len(prompt) + 3 + 1


def test_generate_follows_its_seed(train, output):
    run = f"run={train().path}"
    assert output("generate", run) == output("generate", run) != output("generate", run, "seed=1")


def test_ids_without_a_tokenizer_are_scored_but_give_no_text(train, output, run_expecting_error):
    np.save("ids.npy", np.arange(500) % 7)
    run = train("data.path=ids.npy", "data.vocab_size=7")
    assert json.loads(output("evaluate", f"run={run.path}"))["test"] == pytest.approx(
        run.summary["test"]
    )
    assert "bits_per_byte" not in run.summary["test"]
    assert "no tokenizer" in run_expecting_error("generate", f"run={run.path}")


@pytest.mark.parametrize(
    "target", ["foreign.Model", "samestep.models.transformer.LayerCache", "samestep.cli.main"]
)
def test_a_run_cannot_choose_code_to_execute(
    target, train, run_expecting_error, tmp_path, monkeypatch
):
    (tmp_path / "foreign.py").write_text(
        "from samestep.models.architecture import Transformer as Model"
    )
    monkeypatch.syspath_prepend(tmp_path)
    run = train()
    rewrite(run, "model", "_target_", target)
    assert "trust_code=true" in run_expecting_error("generate", f"run={run.path}")
    assert "foreign" not in sys.modules


def test_trusted_code_opens(train, output, run_expecting_error):
    run = f"run={train('sampler._target_=factories.Reversed').path}"
    assert "factories.Reversed" in run_expecting_error("generate", run)
    assert output("generate", run, "trust_code=true", "prompt=A").startswith("A")


def test_mistakes_get_one_sentence(train, run_expecting_error):
    run = train()
    assert "add run=" in run_expecting_error("generate")
    assert "has no config.yaml" in run_expecting_error("generate", "run=nowhere")
    assert "did you mean temperature" in run_expecting_error(
        "generate", f"run={run.path}", "temprature=1"
    )
    assert "top_p=2" in run_expecting_error("generate", f"run={run.path}", "top_p=2")
    assert "quote any spaces" in run_expecting_error(
        "generate", f"run={run.path}", "prompt=a", "cat"
    )
    assert "no command" in run_expecting_error("fly")
    (run.path / "checkpoints/best.safetensors").write_bytes(b"cut")
    assert "damaged" in run_expecting_error("evaluate", f"run={run.path}")
