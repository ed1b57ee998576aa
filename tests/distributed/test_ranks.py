"""The same steps, and the same metrics, on any number of processes."""

import shutil

import pytest
import sharding_checks
import torch
import torch.nn.functional as F
from factories import Ragged, build_language_model
from launching import SMALL, TRAIN, Run, finish, launch, start, table, write_triplets

from samestep.cli import main
from samestep.distributed.context import DistributedContext


def compute_example_loss(task, row):
    """The summed loss of one row alone, so with no padding."""
    batch = Ragged(0).gather(Ragged(row + 1).keys(0, 0)[-1:])
    logits = task.model(torch.tensor(batch["inputs"]))[0]
    return F.cross_entropy(logits, torch.tensor(batch["targets"][0]), reduction="sum"), len(logits)


def compute_reference_gradient(rows):
    task = build_language_model()
    losses, counts = zip(*(compute_example_loss(task, row) for row in rows), strict=True)
    (sum(losses) / sum(counts)).backward()
    return torch.cat([parameter.grad.flatten() for parameter in task.parameters()])


@pytest.mark.parametrize(
    "ranks", [1, 2, *(pytest.param(n, marks=pytest.mark.slow) for n in (3, 4))]
)
@pytest.mark.usefixtures("pair_file", "label_file")
def test_ragged_rows_tails_and_tiny_data_equal_a_plain_loop(ranks, tmp_path):
    if ranks == 1:
        actual = [sharding_checks.run_lm_checks(DistributedContext())]
    else:
        write_triplets(tmp_path / "triplets.tsv", 24)
        launch(sharding_checks.__file__, tmp_path, ranks=ranks)
        saved = [torch.load(tmp_path / f"rank{rank}.pt") for rank in range(ranks)]
        actual = [lm_results for lm_results, *_ in saved]
        # One process is compared with plain loops in tasks/.
        expected_tensors, texts = sharding_checks.run_seq2seq_checks(DistributedContext(), tmp_path)
        expected_labels = sharding_checks.run_classifier_checks(DistributedContext(), tmp_path)
        expected_embeddings = sharding_checks.run_embedding_checks(DistributedContext(), tmp_path)
        for _, (rank_tensors, rank_texts), rank_labels, rank_embeddings in saved:
            torch.testing.assert_close(rank_embeddings, expected_embeddings, atol=1e-4, rtol=1e-4)
            torch.testing.assert_close(rank_labels, expected_labels)
            torch.testing.assert_close(rank_tensors, expected_tensors)
            assert rank_texts == texts
    task = build_language_model()
    for gradients, outputs in actual:
        for (rows, _), steps in gradients.items():
            batches = [range(start, min(start + 8, rows)) for start in range(0, rows, 8)]
            torch.testing.assert_close(
                steps, torch.stack(list(map(compute_reference_gradient, batches)))
            )
        for (rows, _), losses in outputs.items():
            expected = torch.stack([compute_example_loss(task, row)[0] for row in range(rows)])
            torch.testing.assert_close(losses, expected)


@pytest.mark.slow
def test_four_ranks_that_start_apart_share_a_directory_and_agree_with_one(
    train, text_file, tmp_path
):
    """test_resume_ranks.py compares two and three ranks over the same thirty steps."""
    script = tmp_path / "late.py"
    script.write_text(
        "import os, runpy, time\n"
        "time.sleep(2 * (os.environ['RANK'] == '1'))\n"
        f"runpy.run_path({str(TRAIN)!r}, run_name='__main__')\n"
    )
    settings = ["optim=adamw", "loader.batch_size=14", "model.layers=2"]
    settings += ["trainer.max_steps=30", "trainer.eval_every=10"]
    alone = train(*settings)
    output = launch(script, f"data.path={text_file}", *SMALL, *settings, ranks=4)

    (directory,) = (tmp_path / "outputs").iterdir()
    assert len(alone.losses()) == 30
    for split in ("train", "valid", "test"):
        assert Run(directory).losses(split) == pytest.approx(alone.losses(split), abs=1e-4)
    assert output.count("Run directory") == 1


@pytest.mark.slow
def test_four_launches_at_once_make_four_directories(text_file, tmp_path):
    for process in [start(TRAIN, f"data.path={text_file}", *SMALL) for _ in range(4)]:
        finish(process)
    runs = [Run(directory) for directory in (tmp_path / "outputs").iterdir()]
    assert len(runs) == 4
    assert all(run.losses() == runs[0].losses() for run in runs)


def test_a_sweep_on_two_ranks_equals_solo_runs_and_outlives_a_diverged_job(
    train, text_file, tmp_path
):
    settings = [f"data.path={text_file}", *SMALL, "loader.micro_batches=2"]
    grid = ["-m", "seed=0,1", "optim.lr=1e30,0.02"]
    output = launch("-m", "samestep", "train", *settings, *grid, ranks=2, succeeds=False)
    (sweep,) = (tmp_path / "outputs").iterdir()
    assert sorted(path.name for path in sweep.glob("*/")) == ["0", "1", "2", "3"]
    for seed, job in enumerate("13"):
        solo = train("loader.micro_batches=2", f"seed={seed}", "optim.lr=0.02")
        assert Run(sweep / job).losses() == pytest.approx(solo.losses(), abs=1e-4)
    assert [(row["finished"], row["failed"]) for row in table(sweep)] == [("0", "2"), ("2", "0")]
    assert output.count("* best") == 1


@pytest.mark.slow
def test_a_raise_on_one_rank_ends_a_sweep_with_its_cause(text_file):
    failing = "data.objective._target_=factories.FailsOnRank1"
    arguments = [f"data.path={text_file}", *SMALL, failing, "-m", "seed=0,1"]
    output = launch(TRAIN, *arguments, ranks=2, succeeds=False)
    assert "Job 0 failed: Rank 1 failed: RuntimeError: the cause on rank one" in output
    assert "#1" not in output


@pytest.mark.slow
def test_early_stopping_and_the_clock_end_all_ranks_at_one_step(text_file, tmp_path, capsys):
    # Validation text of other letters gets worse as training goes on, so patience runs out.
    (tmp_path / "other.txt").write_text("QZ" * 100)
    limits = ["trainer.max_steps=1000000", "trainer.max_minutes=0.02", "trainer.patience=2,null"]
    arguments = [f"data.path={text_file}", "data.valid=other.txt", *SMALL, "trainer.eval_every=2"]
    launch(TRAIN, "-m", *arguments, *limits, "run_dir=sweep", ranks=2)

    early_stopped, timed = Run(tmp_path / "sweep/0"), Run(tmp_path / "sweep/1")
    assert early_stopped.summary["steps"] == early_stopped.summary["best_step"] + 4
    assert early_stopped.summary["steps"] < timed.summary["steps"] < 1000000
    # Both ranks tested the best weights, which only rank 0 had stored.
    main(
        [
            "evaluate",
            f"run={early_stopped.path}",
            "split=test",
            "trainer.precision=fp32",
            "trainer.device=cpu",
        ]
    )
    assert f'"loss": {early_stopped.summary["test"]["loss"]}'[:14] in capsys.readouterr().out


def test_bad_input_under_torchrun_is_said_once():
    output = launch(TRAIN, "data.path=missing.txt", ranks=2, succeeds=False)
    assert output.count("matches no file") == 1


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="compiling for a CPU needs a C++ compiler")
def test_a_compiled_run_on_two_ranks_saves_the_weights_of_a_plain_one(train, text_file, tmp_path):
    settings = ["model.dropout=0", "optim=adamw"]
    compiling = ["trainer.compile=true", "run_dir=compiled"]
    launch(TRAIN, f"data.path={text_file}", *SMALL, *settings, *compiling, ranks=2)
    weights = [run.checkpoint().weights for run in (Run(tmp_path / "compiled"), train(*settings))]
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)
