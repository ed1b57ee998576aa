"""Continuing under torchrun: on other numbers of processes, after restarts, on two nodes."""

import re
import shlex
import shutil
import socket

import pytest
from launching import FAULTY, SMALL, TORCHRUN, TRAIN, Run, finish, launch, start

from samestep.cli import main

THIRTY = ["optim=adamw", "loader.batch_size=14", "trainer.max_steps=30", "trainer.eval_every=5"]


def assert_follows(run, whole):
    for split in ("train", "valid", "test"):
        assert run.losses(split) == pytest.approx(whole.losses(split), abs=1e-4)


@pytest.mark.slow
def test_killed_on_two_stopped_on_three_and_finished_on_one(train_stream, tmp_path):
    """With a stream and a table in a mixture, whose position is the hardest to keep."""
    settings = [*THIRTY, "loader.num_workers=1"]
    arguments = [*train_stream.settings, *settings, "run_dir=run"]
    launch(FAULTY, *arguments, ranks=2, succeeds=False, FAULT="step 13 SIGKILL")
    run = Run(tmp_path / "run")
    assert run.step == 10

    # torchrun passes the signal on to each rank's whole group, so to the loader workers too.
    forwarding = "--signals-to-handle=SIGTERM,SIGINT,SIGUSR1"
    fault = "step 7 SIGUSR1 to-torchrun"
    output = launch(forwarding, FAULTY, "resume=run", ranks=3, succeeds=False, FAULT=fault)
    assert "Stopped by SIGUSR1. Step 17 is saved." in output
    command = shlex.split(re.search("To continue:\n(.*)", output)[1])
    assert command[1:] == [
        "--nproc_per_node=3",
        forwarding,
        "-m",
        "samestep",
        "train",
        "resume=run",
    ]

    main(command[-2:])
    assert_follows(run, train_stream(*settings))


@pytest.mark.slow
def test_torchrun_restarts_each_job_of_a_sweep_in_its_directory_bitwise(text_file, tmp_path):
    """Three ranks, since with more than two the order of a sum matters."""
    twice = [f"data.path={text_file}", *SMALL, "trainer.eval_every=2", "model.layers=2"]
    twice += ["-m", "seed=0", "trainer.checkpoint_minutes=5,6"]
    output = launch("--max-restarts=1", FAULTY, *twice, ranks=3, FAULT="step 10 SIGKILL")
    assert "0 is already complete" in output
    assert "Resuming after step 2" in output
    (sweep,) = (tmp_path / "outputs").iterdir()
    Run(sweep / "1").assert_equals(Run(sweep / "0"))


@pytest.fixture
def nodes(text_file, tmp_path):
    """Start a torchrun agent in each of two directories, with its own data and cache."""
    directories = [tmp_path / "first", tmp_path / "second"]
    for directory in directories:
        directory.mkdir()
        shutil.copy(text_file, directory)

    def nodes(*arguments, succeeds=True, **env):
        with socket.create_server(("127.0.0.1", 0)) as unused:
            port = unused.getsockname()[1]
        meeting = [*TORCHRUN, "--nnodes=2", "--master_addr=127.0.0.1", f"--master_port={port}"]
        agents = [
            start(*meeting, f"--node_rank={n}", *arguments, cwd=cwd, SAMESTEP_CACHE="cache", **env)
            for n, cwd in enumerate(directories)
        ]
        return [finish(agent, succeeds) for agent in agents]

    return nodes


@pytest.mark.slow
def test_two_nodes_continue_from_a_directory_that_only_the_first_has(nodes, train, tmp_path):
    settings = [*THIRTY, "tokenizer=bpe", "data.path=text.txt"]
    fault = {"FAULT": "step 8 SIGTERM", "succeeds": False}  # only the second machine is pre-empted
    assert "Step 8 is saved" in nodes(FAULTY, *SMALL, *settings, "run_dir=run", **fault)[0]

    shutil.rmtree(tmp_path / "second/cache")
    again = ["resume=run", "data.path=text.txt", "cache_dir=cache"]
    output = nodes("--max-restarts=2", FAULTY, *again, FAULT="step 9 SIGKILL")[0]
    assert "Resuming after step 15" in output
    assert not (tmp_path / "second/run").exists()
    assert list((tmp_path / "second/cache").glob("tokens-*/ids"))
    assert_follows(Run(tmp_path / "first/run"), train(*settings))


@pytest.mark.slow
def test_nodes_with_different_data_or_a_misplaced_run_are_rejected(nodes, train, tmp_path):
    train("run_dir=second/sweep/1")
    with open(tmp_path / "second/text.txt", "a") as file:
        file.write("A dog.")
    sweep = ["data.path=text.txt", *SMALL, "-m", "seed=0,1", "run_dir=sweep"]
    output = nodes(TRAIN, *sweep, succeeds=False)[0]
    assert "Rank 1 differs from rank 0: the data has changed (text.txt differs)" in output
    assert "The machine of rank 1 has the run" in output
    assert not list(tmp_path.glob("first/sweep/*/config.yaml"))


@pytest.mark.slow
def test_a_single_rank_is_restarted_in_its_directory_too(text_file, tmp_path):
    arguments = [FAULTY, f"data.path={text_file}", *SMALL, "trainer.checkpoint_every=1"]
    output = launch(
        *TORCHRUN, "--standalone", "--max-restarts=1", *arguments, FAULT="step 4 SIGKILL"
    )
    assert "Resuming after step 3" in output
    assert len(list((tmp_path / "outputs").iterdir())) == 1


@pytest.mark.slow
def test_run_resumes_on_more_ranks_and_saves_when_torchrun_is_killed(train):
    run = train()
    longer = [f"resume={run.path}", "trainer.max_steps=12"]
    output = launch(FAULTY, *longer, ranks=2, succeeds=False, FAULT="step 2 SIGKILL to-torchrun")
    assert "Step 8 is saved" in output
    main(["train", *longer])
    assert (run.step, run.config["loader"]["micro_batches"]) == (12, None)
