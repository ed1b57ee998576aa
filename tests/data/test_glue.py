"""`data=glue`, on the official files and on the hub's layout."""

import shutil
from pathlib import Path

import pytest
from factories import BYTES, glue_source, labelled_of
from glue_files import hub_layout, official_layout
from launching import TRAIN, launch, write_rows

from samestep.errors import UserError

ROWS = {
    "cola": [8551, 1043, 1063],
    "sst2": [67349, 872, 1821],
    "mrpc": [3668, 408, 1725],
    "stsb": [5749, 1500, 1379],
    "rte": [2490, 277, 3000],
    "wnli": [635, 71, 146],
    "qnli": [5, 5463, 5463],
    "qqp": [9, 9, 9],
    "mnli": [6, 11, 5, 5, 5],
}


@pytest.mark.parametrize("task", ROWS)
def test_every_real_file_has_its_number_of_rows(task, real_data, cache):
    splits = glue_source(real_data / "glue", task=task).prepare(BYTES, cache).splits
    assert list(map(len, splits.values())) == ROWS[task]
    assert all(rows.has_labels != name.startswith("test") for name, rows in splits.items())


@pytest.mark.parametrize("task", ["cola", "stsb", "mnli", "rte"])
def test_both_layouts_give_the_same_rows_and_class_names(task, cache, monkeypatch):
    asked = []

    def download(name, repo_type, allow_patterns):
        asked.append((name, repo_type, allow_patterns))
        return hub_layout("hub")

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    official = glue_source(official_layout("glue"), task=task).prepare(BYTES, cache)
    hub = glue_source(task=task).prepare(BYTES, cache)
    assert asked == [("nyu-mll/glue", "dataset", [f"{task}/*", *["ax/*"] * (task == "mnli")])]
    assert list(hub.splits) == list(official.splits)
    assert ("ax" in hub.splits) == (task == "mnli")
    for split in hub.splits.keys() - {"train"}:
        assert labelled_of(hub, split) == labelled_of(official, split)
    first = {"cola": "unacceptable", "stsb": 0.0, "mnli": "entailment", "rte": "entailment"}
    assert labelled_of(hub, "valid")[0][-1] == first[task]


def test_quotes_are_text_even_where_they_look_like_quoting(cache):
    folder = official_layout("glue") / "CoLA"
    write_rows(folder / "dev.tsv", [("a", "1", "", '"So, ""yes""."')])
    data = glue_source(folder).prepare(BYTES, cache)
    assert labelled_of(data, "valid") == [('"So, ""yes""."', "acceptable")]
    assert data.recipe["data.task"] == "cola"


def test_a_path_whose_task_cannot_be_told_is_refused(cache):
    folder = official_layout("glue")
    mine = Path(shutil.copytree(folder / "RTE", "mine"))
    for path, task, message in [
        (folder, None, "add data.task"),
        (mine, None, "add data.task"),
        (folder / "RTE", "wnli", "holds rte, not wnli"),
        (folder, "qqp", "has no train.tsv"),
        (mine / "train.tsv", "rte", "not a folder"),
    ]:
        with pytest.raises(UserError, match=message):
            glue_source(path, task=task).prepare(BYTES, cache)
    assert len(glue_source(mine, task="rte").prepare(BYTES, cache).splits["train"]) == 24


def test_offline_the_error_names_data_path(tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    output = launch(TRAIN, "data=glue", "data.task=cola", succeeds=False, **offline)
    assert output.count("\n") == 1
    assert "set data.path" in output
