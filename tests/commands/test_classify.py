"""`data=classify` and `data=glue` through the commands."""

import csv
import io
import json
import sys
import zipfile
from pathlib import Path

import pytest
from glue_files import official_layout
from launching import SMALL_LABELS, Run, labelled, pairs, table, write_rows
from scipy import stats
from sklearn import metrics
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from samestep.cli import main
from samestep.tasks import classify

EXACTLY = ["trainer.precision=fp32", "trainer.device=cpu"]
GLUE = ["data=glue", *SMALL_LABELS[1:]]
NAMES = {"eins": "=one", "zwei": "no", "drei": "$3$ 猫", "vier": "${four}"}
HELD_OUT = [(text, NAMES[label]) for text, label in labelled(40, seed=1)]
HELD_OUT += [("=1+1 Zürich\u2028", "no"), ("", "=one")]


def columns(run, split):
    return [[record[key] for record in run.records(split)] for key in ("label", "prediction")]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    train = [(text, NAMES[label]) for text, label in labelled(300)]
    for name, rows in (("train", train), ("test", HELD_OUT)):
        write_rows(folder / f"{name}.tsv", [("text", "label"), *rows])
    places = [f"data.path={folder}", f"cache_dir={folder}/cache", f"run_dir={folder}/run"]
    main(["train", *SMALL_LABELS, "trainer.max_steps=40", *places])
    return Run(folder / "run")


@pytest.mark.filterwarnings("ignore:The y_prob")  # they are written to six places
def test_scores_equal_scikit_learns_on_the_written_predictions(trained, capsys):
    assert [(r["text"], r["label"]) for r in trained.records("test")] == HELD_OUT
    for split in ("valid", "test"):
        truth, answers = columns(trained, split)
        chances = [list(record["probabilities"].values()) for record in trained.records(split)]
        assert 0.25 < metrics.accuracy_score(truth, answers) < 1
        assert trained.summary[split] == pytest.approx(
            {
                "rows": len(truth),
                "loss": metrics.log_loss(truth, chances),
                "accuracy": metrics.accuracy_score(truth, answers),
                "f1": metrics.f1_score(truth, answers, average="macro"),
                "matthews": metrics.matthews_corrcoef(truth, answers),
            },
            abs=1e-4,
        )
    main(["evaluate", f"run={trained.path}", f"input={trained.path.parent}/test.tsv", *EXACTLY])
    assert json.loads(capsys.readouterr().out)["input"] == trained.summary["test"]


def test_each_class_has_a_line_and_tensorboard_the_confusion_matrix(trained):
    expected = metrics.classification_report(
        *columns(trained, "test"), output_dict=True, zero_division=0
    )
    with (trained.path / "predictions/test_classes.csv").open(encoding="utf-8") as file:
        _, *lines = csv.reader(file)
    assert [line[0] for line in lines] == ["$3$ 猫", "${four}", "'=one", "no"]
    for name, *values in lines:
        assert list(map(float, values)) == pytest.approx([*expected[name.lstrip("'")].values()])
    images = EventAccumulator(str(trained.path / "tensorboard")).Reload().Tags()["images"]
    assert sorted(images) == ["test/picture", "valid/picture"]


def test_predict_writes_names_and_probabilities_in_input_order(trained, monkeypatch, capsysbinary):
    predict = ["predict", f"run={trained.path}", *EXACTLY]
    expected = [{k: v for k, v in r.items() if k != "label"} for r in trained.records("test")]
    lines = write_rows("in.txt", [[text] for text, _ in HELD_OUT])
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(lines.read_bytes())))
    for name in ("-", lines, trained.path.parent / "test.tsv"):
        main([*predict, f"input={name}"])
        written = capsysbinary.readouterr().out.decode().splitlines()
        assert list(map(json.loads, written)) == expected

    main([*predict, "input=in.txt", "output=out.CSV"])
    with open("out.CSV", encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["prediction"].lstrip("'") for row in rows] == [r["prediction"] for r in expected]
    assert rows[-2]["text"] == "'=1+1 Zürich\u2028"
    assert float(rows[0]["probability of no"]) == expected[0]["probabilities"]["no"]


def test_init_from_keeps_each_known_class_whatever_its_place(trained, capsys, run_expecting_error):
    keys = ["data=classify", f"init_from={trained.path}"]
    keys += ["data.labels=[new,'no','=one','$3$ 猫']", "trainer.max_steps=0", *EXACTLY]
    known = [row for row in HELD_OUT if row[1] != NAMES["vier"]]
    for name, rows in (("train", known[:9]), ("test", known[9:])):
        write_rows(f"{name}.tsv", [("text", "label"), *rows])
    main(["train", *keys, "data.path=.", "run_dir=next"])
    assert "weights for 3 of 4" in capsys.readouterr().out
    before = {record["text"]: record["probabilities"] for record in trained.records("test")}
    for record in Run(Path("next")).records("test"):
        odds = [p["no"] / p["=one"] for p in (record["probabilities"], before[record["text"]])]
        assert odds[0] == pytest.approx(odds[1], rel=0.01)
    assert "leave that key out" in run_expecting_error("evaluate", "run=next", "data.labels=[a,b]")


def test_of_very_many_classes_only_the_most_probable_are_written(train_labels, monkeypatch):
    monkeypatch.setattr(classify, "_MAX_LISTED_CLASSES", 3)
    monkeypatch.setattr(classify, "_TOP_CLASS_COUNT", 2)
    record = (run := train_labels()).records("test")[0]
    assert [*record["probabilities"]][:-1] == [record["prediction"]]
    Path("in.jsonl").write_text(json.dumps({"text": "one\rtwo"}))
    main(["predict", f"run={run.path}", "input=in.jsonl", "output=out.csv"])
    with open("out.csv", newline="") as file:
        (row,) = csv.DictReader(file)
    assert (row["text"], float(row["probability"]) >= 0.25) == ("one\rtwo", True)


def test_regression_on_pairs_keeps_its_scale_and_equals_scipy(
    train_labels, label_file, run_expecting_error
):
    rows = [(de, en, str(1000.5 + 100 * de.count("eins"))) for de, en in pairs(200)]
    write_rows(label_file, [("a", "b", "label"), *rows], ",")
    run = train_labels("data.text=a", "data.text_pair=b", "trainer.max_steps=60")
    truth, answers = columns(run, "test")
    scores = run.summary["test"]
    assert 0.5 < scores["pearson"] == pytest.approx(stats.pearsonr(truth, answers).statistic)
    assert scores["spearman"] == pytest.approx(stats.spearmanr(truth, answers).statistic)
    assert 100 > scores["rmse"] == pytest.approx(metrics.root_mean_squared_error(truth, answers))

    write_rows("in.txt", [(r["text"], r["text_pair"]) for r in run.records("test")])
    main(["predict", f"run={run.path}", "input=in.txt", "output=predictions/in.jsonl", *EXACTLY])
    assert [record["prediction"] for record in Run(Path()).records("in")] == pytest.approx(answers)
    write_rows("in.txt", [["alone"]])
    assert "line 1 is not a pair" in run_expecting_error(
        "predict", f"run={run.path}", "input=in.txt"
    )


@pytest.mark.parametrize("rows", [2, 5, 17])
def test_a_few_rows_train(rows, train_labels, label_file):
    write_rows(label_file, [("text", "label"), *((f"{n}", "ab"[n % 2]) for n in range(rows))], ",")
    assert train_labels().summary["steps"] == 6


@pytest.mark.parametrize("data", ["glue", "classify"])
def test_the_samples_say_so_and_are_learnt(data, capsys):
    main(["train", f"data={data}", "run_dir=run", "trainer.max_steps=400", "trainer.eval_every=0"])
    output = capsys.readouterr().out
    assert "built-in sample" in output.splitlines()[0]
    assert "also trained on" not in output
    assert Run(Path("run")).summary["valid"]["matthews"] > 0.5


def test_mrpc_has_the_f1_of_its_positive_class(real_data):
    main(["train", *GLUE, f"data.path={real_data}/glue/MRPC", "run_dir=run"])
    truth, answers = columns(run := Run(Path("run")), "valid")
    f1 = metrics.f1_score(truth, answers, pos_label="equivalent")
    assert 0 < run.summary["valid"]["f1"] == pytest.approx(f1)


def test_a_sweep_becomes_a_submission_of_each_tasks_best_run(capsys, run_expecting_error):
    tasks = ["cola", "stsb", "mnli", "rte"]
    grid = ["-m", f"data.task={','.join(tasks)}", "optim.lr=0.001,0.5", "run_dir=sweep"]
    main(["train", *GLUE, f"data.path={official_layout('glue')}", *grid])
    assert "Best in each task" in capsys.readouterr().out
    winners = [row for row in table("sweep") if row["best"]]
    cola, stsb, mnli, rte = (Run(Path("sweep", row["jobs"])) for row in winners)
    assert [run.summary["monitor"] for run in (cola, stsb, rte)] == [
        "matthews",
        "spearman",
        "accuracy",
    ]
    assert mnli.summary["test_mismatched"] == mnli.summary["test"] == {"rows": 7}
    assert mnli.summary["valid_mismatched"]["accuracy"] == metrics.accuracy_score(
        *columns(mnli, "valid_mismatched")
    )
    scores = [-1, 7, 2.34567]
    lines = [json.dumps({"index": n, "prediction": score}) for n, score in enumerate(scores)]
    (stsb.path / "predictions/test.jsonl").write_text("\n".join(lines))

    main(["export", "run=sweep", "output=out"])
    assert "SST-2.tsv (data.task=sst2), MRPC.tsv" in capsys.readouterr().out
    expected = {
        "CoLA.tsv": [int(r["prediction"] == "acceptable") for r in cola.records("test")],
        "STS-B.tsv": ["0.000", "5.000", "2.346"],
        "MNLI-m.tsv": [r["prediction"] for r in mnli.records("test")],
        "MNLI-mm.tsv": [r["prediction"] for r in mnli.records("test_mismatched")],
        "AX.tsv": [r["prediction"] for r in mnli.records("ax")],
        "RTE.tsv": [r["prediction"] for r in rte.records("test")],
    }
    with zipfile.ZipFile("out/submission.zip") as archive:
        assert {name: archive.read(name).decode() for name in archive.namelist()} == {
            name: "index\tprediction\n" + "".join(f"{n}\t{x}\n" for n, x in enumerate(answers))
            for name, answers in expected.items()
        }
    assert "overwrite=true" in run_expecting_error("export", "run=sweep", "output=out")
    assert "no finished run" in run_expecting_error("export", "run=glue")
