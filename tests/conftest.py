import functools
import os
from pathlib import Path

import faults
import pytest
import torch
from hypothesis import settings
from launching import (
    SMALL,
    SMALL_LABELS,
    SMALL_PAIRS,
    SMALL_TUPLES,
    Run,
    labelled,
    mixture,
    pairs,
    sentences,
    write_rows,
    write_triplets,
)

from samestep.cli import main
from samestep.data.cache import Cache

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)  # the models are tiny, and tests run side by side


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "cache")


@pytest.fixture
def text_file(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(sentences(200))
    return path


@pytest.fixture
def pair_file(tmp_path):
    return write_rows(tmp_path / "pairs.tsv", [("source", "target"), *pairs(120)])


@pytest.fixture
def label_file(tmp_path):
    return write_rows(tmp_path / "labels.csv", [("text", "label"), *labelled(120)], ",")


def trainer(tmp_path, *settings):
    def train(*overrides):
        folder = tmp_path / f"run{len(list(tmp_path.glob('run*')))}"
        main(["train", *settings, f"run_dir={folder}", *overrides])
        return Run(folder)

    train.settings = settings
    return train


@pytest.fixture
def train(tmp_path, text_file):
    """Train a very small model on `text_file`, in this process."""
    return trainer(tmp_path, f"data.path={text_file}", *SMALL)


@pytest.fixture
def train_pairs(tmp_path, pair_file):
    """Likewise on `pair_file`, with a token budget."""
    return trainer(tmp_path, f"data.path={pair_file}", *SMALL_PAIRS)


@pytest.fixture
def train_labels(tmp_path, label_file, monkeypatch):
    """Likewise on `label_file`, in batches of like length. Drawing would take most of the time."""
    monkeypatch.setattr("samestep.tasks.classify.Classify.plot_results", lambda *_: None)
    return trainer(tmp_path, f"data.path={label_file}", *SMALL_LABELS)


@pytest.fixture
def train_tuples(tmp_path):
    """Likewise on triplets."""
    file = write_triplets(tmp_path / "triplets.tsv", 120)
    return trainer(tmp_path, f"data.path={file}", *SMALL_TUPLES)


@pytest.fixture
def train_stream(tmp_path, text_file):
    """Likewise on a stream of three shards, mixed with windows of `text_file`."""
    (tmp_path / "shards").mkdir()
    for number in range(3):
        (tmp_path / f"shards/{number}.txt").write_text(sentences(30, seed=number + 1))
    stream = {"kind": "lm_stream", "path": tmp_path / "shards", "shuffle_buffer": 700}
    sources = {"stream": stream | {"weight": 3}, "book": {"path": text_file, "weight": 1}}
    keys = mixture("lm_window", **{name: each | {"seq_len": 16} for name, each in sources.items()})
    return trainer(tmp_path, *keys, "tokenizer=char", "loader.batch_size=8")


@pytest.fixture(params=["train", "train_pairs", "train_labels"])
def train_either(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder of a small random model of transformers, by its type."""
    from pretrained_models import save_random  # slow to import

    return functools.cache(lambda kind: str(save_random(kind, tmp_path_factory.mktemp(kind))))


@pytest.fixture
def run_expecting_error(capsys):
    """Run a command that must be refused, and return its one-line message."""

    def run_expecting_error(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main(list(arguments))
        message = capsys.readouterr().err
        assert stopped.value.code == 1
        assert message.startswith("Error: "), message
        assert message.count("\n") == 1, message
        return message

    return run_expecting_error


@pytest.fixture
def inject_before_call(monkeypatch):
    """`inject_before_call(owner, name, action, call=3)` runs `action` before the third call."""
    return lambda *place, **when: faults.inject_before_call(
        *place, **when, patch=monkeypatch.setattr
    )


@pytest.fixture
def real_data():
    if not os.getenv("SAMESTEP_DATA"):
        pytest.skip("SAMESTEP_DATA is not set")
    return Path(os.environ["SAMESTEP_DATA"])
