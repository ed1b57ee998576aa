"""Training on a user's own data set, task or model."""

import random
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from faults import STEP, send
from launching import ROOT, TINY, Run, launch
from own_code_samples import Line, custom
from torch.nn import Module

import samestep
from samestep import own_code
from samestep.cli import main

EXAMPLE = ROOT / "examples/next_item"


def train(*keys, run_dir="run"):
    main(["train", *TINY, "loader.batch_size=8", *keys, f"run_dir={run_dir}"])
    return Run(Path(run_dir))


def test_the_scores_are_those_of_a_plain_loop_over_single_rows():
    run = train(*custom("Noisy"))
    model = samestep.load("run", trust_code=True).task.model
    rows = samestep.loaders(*custom("Noisy"), "loader.eval_batch_size=1").test
    ids = [batch["input_ids"] for batch in rows]
    losses = torch.cat([F.cross_entropy(model(x)[0, :-1], x[0, 1:], reduction="none") for x in ids])
    assert run.summary["test"]["loss"] == pytest.approx(losses.mean().item(), rel=1e-5)
    assert run.summary["test"]["tokens"] == len(losses)


@pytest.mark.parametrize("name", ["Noisy", "Stateful", "Counting", "example"])
def test_a_stopped_run_continues_to_the_bit(name, next_item, inject_before_call, capsys):
    keys = ["trainer.max_steps=12", "trainer.eval_every=4"]
    keys += next_item if name == "example" else custom(name)
    whole = train(*keys, run_dir="whole")
    inject_before_call(*STEP, send("SIGTERM"), call=7)
    with pytest.raises(SystemExit):
        train(*keys)
    assert "trust_code=true" in capsys.readouterr().out
    main(["train", "resume=run", "trust_code=true", "loader.num_workers=1"])
    Run(Path("run")).assert_equals(whole)
    assert ("Replayed 16 rows" in capsys.readouterr().out) == (name == "Counting")


def test_a_data_set_gets_the_tokenizer_and_a_changed_file_is_noticed(
    text_file, run_expecting_error, capsys
):
    keys = [f"data.path={text_file}", f"data.tokenizer_text={text_file}", "data.dataset.most=5"]
    run = train(*custom("Lines", *keys))
    assert run.summary["test"]["tokens"] == 4 * run.summary["test"]["rows"]
    assert "trust_code=true" in run_expecting_error("generate", "run=run")
    assert samestep.load("run", trust_code=True).generate("The cat").startswith("The cat")
    Path("other.txt").write_text("The cat sees a dog.\n" * 3)
    main(["evaluate", "run=run", "trust_code=true", "input=other.txt"])
    assert '"rows": 3' in capsys.readouterr().out
    text_file.write_text(text_file.read_text().replace("hen", "fox", 1))
    assert text_file.name in run_expecting_error(
        "train", "resume=run", "trust_code=true", "trainer.max_steps=9"
    )


def test_annotations_may_name_what_is_not_imported():
    def build(size: OnlyForTypeCheckers):  # noqa: F821
        return size

    assert own_code.call(build, "model", size=3) == 3


def test_a_model_of_the_users_plugs_in_from_a_config_dir(text_file, monkeypatch):
    Path("mine/model").mkdir(parents=True)
    shutil.copy(ROOT / "tests/own_code_samples.py", "mine/my_models.py")
    Path("mine/model/bigram.yaml").write_text("_target_: my_models.Bigram\nsize: 8\n")
    monkeypatch.setattr(sys, "path", [*sys.path])
    keys = [f"data.path={text_file}", "tokenizer=char", "trainer.max_steps=60", "optim.lr=0.1"]
    run = samestep.train("model=bigram", *keys, config_dir="mine")
    assert run.summary["test"]["loss"] < 2
    assert run.task.model.inner.embedding.embedding_dim == 8

    sys.path.remove(str(Path("mine").absolute()))
    del sys.modules["my_models"]
    main(["export", f"run={run.path}", "trust_code=true", "output=out"])
    again = samestep.load("out", "code_dir=mine", trust_code=True)
    assert again.generate("The") == run.generate("The")


def test_a_transposed_weight_continues_to_the_bit(text_file, inject_before_call):
    Path("mine/model").mkdir(parents=True)
    Path("mine/model/odd.yaml").write_text("_target_: own_code_samples.Transposed\nsize: 8\n")
    keys = ["model=odd", f"data.path={text_file}", "optim=adamw", "trainer.max_steps=4"]
    whole = samestep.train(*keys, config_dir="mine")
    inject_before_call(*STEP, send("SIGINT"), call=2)
    with pytest.raises(KeyboardInterrupt):
        samestep.train(*keys, "run_dir=run", config_dir="mine")
    Run(samestep.train(*keys, "run_dir=run", config_dir="mine").path).assert_equals(Run(whole.path))


def test_a_task_of_the_users_is_scored_by_its_own_monitor():
    x = torch.linspace(-1, 1, 200)
    keys = ["data.objective._target_=own_code_samples.Line", "optim=adamw", "optim.lr=0.1"]
    keys += ["optim.weight_decay=0", "trainer.precision=fp32"]
    run = samestep.train(*keys, train=torch.utils.data.TensorDataset(x, 2 * x + 1))
    assert [p.item() for p in run.task.parameters()] == pytest.approx([2, 1], abs=0.01)
    assert run.summary["monitor"] == "error"
    assert run.summary["test"]["error"] < 1e-3


def test_a_task_trains_in_training_mode_and_scores_the_rows_of_its_split(
    monkeypatch, run_expecting_error
):
    modes, build = [], Line.__init__

    def in_evaluation_mode(self, *given):
        build(self, *given)
        self.eval()

    monkeypatch.setattr(Line, "__init__", in_evaluation_mode)
    monkeypatch.setattr(Line, "train", lambda s, on=True: modes.append(on) or Module.train(s, on))

    def score(self, outputs, rows):
        x, y = map(torch.stack, zip(*rows.dataset, strict=True))
        return {
            "error": np.abs(
                self.predict((x, y))["error"].numpy(force=True) - outputs["error"]
            ).max()
        }

    monkeypatch.setattr(Line, "score", score)
    rows = torch.utils.data.TensorDataset(torch.arange(99.0) / 9, torch.zeros(99))
    keys = ["data.objective._target_=own_code_samples.Line", *TINY, "run_dir=run"]
    assert samestep.train(*keys, train=rows).summary["valid"]["error"] < 1e-4
    assert modes[:2] == [False, True]
    assert "no rows to predict" in run_expecting_error("predict", "run=run", "trust_code=true")

    monkeypatch.setattr("own_code_samples.nn.Linear", lambda *_: torch.nn.Bilinear(1, 1, 2))
    with pytest.raises(samestep.UserError, match="any code of your own"):
        samestep.train(*keys, train=rows)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (lambda x: {"input_ids": x[:-1], "labels": x[1:]}, "shifted or masked"),
        (lambda x: {"input_ids": x, "label": 1}, "has a label"),
        (lambda x: {"input_ids": x, "attention_mask": [0, 1, 1, 1]}, "on the left"),
        (lambda x: (x, [1, 1, 1, 0]), "is a mask"),
    ],
)
def test_a_language_model_refuses_the_rows_of_other_tasks(row, message):
    with pytest.raises(samestep.UserError, match=message):
        samestep.train("data.vocab_size=99", *TINY, train=[row([2, n, 3, 4]) for n in range(50)])


def test_a_run_on_objects_opens_without_trust():
    run = samestep.train("tokenizer=byte", *TINY, train=[{"input_ids": [n, 1]} for n in range(50)])
    assert samestep.load(run.path).generate("a", max_new_tokens=1).startswith("a")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (custom("Counting"), "trainer.max_steps"),
        (custom("Noisy", "data.vocab_size=5"), "beyond the vocabulary of 5"),
        (custom("Noisy", "data.collate_fn=own_code_samples.marking"), "The batch has rows, split"),
    ],
)
def test_a_run_that_cannot_work_is_refused(keys, message, run_expecting_error):
    assert message in run_expecting_error("train", *keys)


@pytest.fixture
def next_item(monkeypatch):
    """The example's arguments, for users who each have a rising row of items."""
    draw = random.Random(0)
    users = (sorted(draw.sample(range(user, user + 12), 5 + user % 4)) for user in range(90))
    Path("items.txt").write_text("".join(f"u {' '.join(str(i % 40) for i in u)}\n" for u in users))
    monkeypatch.syspath_prepend(EXAMPLE)
    return ["--config-dir", str(EXAMPLE), "experiment=next_item", "data.path=items.txt"]


def test_the_examples_scores_are_those_of_sorting_each_users_items(next_item):
    run = train("trainer.max_steps=15", "data.dataset.max_items=4", *next_item)
    model = samestep.load("run", trust_code=True).task.model
    users, ranks = [line.split()[1:] for line in Path("items.txt").read_text().splitlines()], []
    items = list(dict.fromkeys(item for user in users for item in user))
    for user in users:
        *history, wanted = (items.index(item) + 1 for item in user)
        order = model(torch.tensor([history[-4:]]))[0, -1].argsort(descending=True).tolist()
        ranks.append([item for item in order if item and item not in history].index(wanted) + 1)
    hits = np.array(ranks) <= 10
    gains = hits / np.log2(np.array(ranks) + 1)
    expected = {"rows": 90, "hr@10": hits.mean(), "ndcg@10": gains.mean()}
    assert run.summary["test"] == pytest.approx(expected, abs=1e-6)
    assert 0.4 < hits.mean() < 1


@pytest.mark.slow
def test_three_ranks_take_the_steps_of_one_and_continue_its_runs(next_item, inject_before_call):
    """The example, random rows and an iterable, in one launch of a script."""
    common = ["trainer.max_steps=14", "trainer.eval_every=5"]
    common += ["optim=adamw", "optim.lr=0.003"]
    cases = {"example": next_item, "noisy": custom("Noisy"), "stateful": custom("Stateful")}
    whole = {name: train(*common, *keys, run_dir=f"{name}-alone") for name, keys in cases.items()}
    for name, keys in cases.items():
        inject_before_call(*STEP, send("SIGTERM"), call=3)
        with pytest.raises(SystemExit):
            train(*common, *keys, run_dir=name)
        assert Run(Path(name)).step == 3
    Path("go_on.py").write_text(
        "import samestep, sys\n"
        "for name in sys.argv[1:]:\n"
        "    assert samestep.train(f'resume={name}', 'trust_code=true').summary['steps'] == 14\n"
    )
    launch("go_on.py", *cases, ranks=3)
    for name, alone in whole.items():
        run = Run(Path(name))
        assert run.losses() == pytest.approx(alone.losses(), abs=1e-4)
        for split in ("valid", "test"):
            assert run.summary[split] == pytest.approx(alone.summary[split], rel=1e-4)
