"""Tests that need a GPU. They are skipped without one."""

import json

import pytest
import torch
from faults import STEP, send
from launching import SMALL, TRAIN, Run, launch
from pretrained_models import build_random_model, compute_loss_and_gradients

from samestep.cli import main
from samestep.models.packing import PackingOptions
from samestep.training.step import TrainingEngine

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
CUDA = ["trainer.device=cuda", "trainer.cuda_graphs=auto"]
BF16 = "trainer.precision=bf16"
TRAIN_FIXTURES = ["train", "train_pairs", "train_labels", "train_tuples"]


@pytest.fixture(params=TRAIN_FIXTURES)
def train_task(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def replays(monkeypatch):
    """A list that gains an item with each replay of a CUDA graph."""
    calls, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: calls.append(replay(graph)))
    return calls


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.1)])
def test_cuda_matches_the_cpu_with_dropout(train_task, precision, tolerance, replays):
    cpu = train_task("trainer.max_steps=20")
    cuda = train_task("trainer.max_steps=20", *CUDA, f"trainer.precision={precision}", "loader=gpu")
    assert replays
    for split in ("train", "valid"):
        assert cuda.losses(split) == pytest.approx(cpu.losses(split), abs=tolerance)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.1)])
def test_default_settings_on_cuda_match_the_cpu(train_task, precision, tolerance):
    cuda = train_task("trainer.device=cuda", f"trainer.precision={precision}")
    assert cuda.losses() == pytest.approx(train_task().losses(), abs=tolerance)


def test_fp16_reaches_the_loss_of_fp32(train_task, replays):
    fp32, fp16 = (
        train_task("trainer.max_steps=60", *CUDA, f"trainer.precision={name}")
        for name in ("fp32", "fp16")
    )
    assert fp16.losses("valid") == pytest.approx(fp32.losses("valid"), abs=0.15)


@pytest.mark.parametrize("micro_batches", [1, 3])
@pytest.mark.parametrize("optim", ["muon", "adamw"])
def test_replayed_steps_match_eager_steps(train_task, optim, micro_batches, replays):
    overrides = [*CUDA, f"optim={optim}", f"loader.micro_batches={micro_batches}"]
    replayed = train_task(*overrides, "trainer.max_steps=30")
    replay_count = len(replays)
    eager = train_task(*overrides, "trainer.max_steps=30", "trainer.cuda_graphs=false")
    assert len(replays) == replay_count > 20
    assert replayed.losses() == pytest.approx(eager.losses(), abs=1e-3)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_compiled_steps_match_eager_steps(train_task, precision, replays, capsys):
    overrides = [*CUDA, f"trainer.precision={precision}", "trainer.max_steps=20"]
    eager, compiled = (train_task(*overrides, f"trainer.compile={on}") for on in (False, True))
    assert "capture is off" not in capsys.readouterr().out
    tolerance = 1e-3 if precision == "fp32" else 0.1
    assert compiled.losses() == pytest.approx(eager.losses(), abs=tolerance)


@pytest.mark.parametrize(
    "model_type", ["builtin", "bert", "modernbert", "gpt2", "llama", "qwen3", "builtin_seq2seq"]
)
def test_varlen_attention_matches_masked_attention(model_type):
    model = build_random_model(model_type).cuda()
    with torch.autocast("cuda", torch.bfloat16):
        varlen, masked = (
            compute_loss_and_gradients(model, PackingOptions(static_shapes=True, varlen=is_varlen))
            for is_varlen in (True, False)
        )
    assert model.supports_varlen
    assert varlen[0].item() == pytest.approx(masked[0].item(), rel=0.02, abs=0.05)
    assert (varlen[1] - masked[1]).norm() < 0.1 * masked[1].norm()


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        *((name, []) for name in ["bert", "roberta", "distilbert", "modernbert", "deberta-v2"]),
        *((name, []) for name in ["big_bird", "gpt2", "llama", "t5"]),
        *((name, ["trainer.compile=true"]) for name in ["bert", "llama"]),
    ],
)
def test_a_pretrained_model_matches_the_cpu(model_type, overrides, saved, request, replays, capsys):
    if model_type in ("gpt2", "llama"):
        data = [f"data.path={request.getfixturevalue('text_file')}", "data.seq_len=16"]
    elif model_type == "t5":
        data = ["data=seq2seq", f"data.path={request.getfixturevalue('pair_file')}"]
        data += ["loader.batch_size=8", "data.objective.beam_size=1"]
    else:
        data = ["data=classify", f"data.path={request.getfixturevalue('label_file')}"]
        data += ["data.max_length=32"]
    shared = ["train", *data, "model=pretrained", f"model.name={saved(model_type)}"]
    shared += ["trainer.log_every=1", "trainer.max_steps=20"]
    main([*shared, "trainer.device=cpu", "trainer.precision=fp32", "run_dir=cpu"])
    expected = Run(request.getfixturevalue("tmp_path") / "cpu")
    for precision, tolerance in (("fp32", 2e-3), ("bf16", 0.15)):
        main([*shared, *overrides, *CUDA, f"trainer.precision={precision}", f"run_dir={precision}"])
        actual = Run(expected.path.with_name(precision))
        assert actual.losses() == pytest.approx(expected.losses(), abs=tolerance)
    assert "capture is off" not in capsys.readouterr().out
    assert bool(replays) == (model_type not in ("big_bird", "deberta-v2"))


def test_auto_selects_the_gpu_and_its_run_opens_on_a_cpu(train, capsys):
    run = train("trainer.device=auto", "trainer.precision=auto")
    assert "on cuda" in capsys.readouterr().out
    assert run.lines("train")[-1]["peak_memory_mb"] > 0
    main(["evaluate", f"run={run.path}", "trainer.device=cpu"])
    loss = json.loads(capsys.readouterr().out)["valid"]["loss"]
    assert loss == pytest.approx(run.summary["valid"]["loss"], abs=0.02)


def test_beam_search_on_cuda_matches_the_cpu(train_pairs, pair_file, tmp_path):
    run = train_pairs("trainer.max_steps=60")
    for device in ("cpu", "cuda"):
        paths = [f"run={run.path}", f"input={pair_file}", f"output={device}.txt"]
        main(["predict", *paths, f"trainer.device={device}", "trainer.precision=fp32"])
    assert (tmp_path / "cuda.txt").read_text() == (tmp_path / "cpu.txt").read_text()


def test_divergence_in_a_replayed_step_is_reported(train, run_expecting_error):
    overrides = [*CUDA, "optim=adamw", "optim.lr=1e6", "trainer.max_steps=60"]
    assert "diverged" in run_expecting_error(
        "train", *train.settings, *overrides, "trainer.eval_every=0"
    )


@pytest.mark.parametrize("task_name", ["ReadsLossOnHost", "CallsPaddedLoss"])
@pytest.mark.parametrize("micro_batches", [1, 2])
def test_a_step_that_cannot_be_captured_runs_eagerly(train, task_name, micro_batches, capsys):
    overrides = [*CUDA, f"data.objective._target_=factories.{task_name}"]
    overrides += [f"loader.micro_batches={micro_batches}"]
    expected = train(*overrides)
    assert "CUDA graphs: off" in capsys.readouterr().out
    actual = train(*overrides, "trainer.cuda_graphs=true")
    assert capsys.readouterr().out.count("training continues eagerly") == 1
    assert actual.losses() == pytest.approx(expected.losses(), abs=1e-4)


@pytest.mark.parametrize("cuda_graphs", [False, True])
@pytest.mark.parametrize("micro_batches", [1, 2])
def test_a_step_never_waits_for_the_gpu(train_task, monkeypatch, cuda_graphs, micro_batches):
    train_step = TrainingEngine.train_step

    def train_step_without_sync(*arguments):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return train_step(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(TrainingEngine, "train_step", train_step_without_sync)
    overrides = [f"trainer.cuda_graphs={cuda_graphs}", f"loader.micro_batches={micro_batches}"]
    assert train_task(*CUDA, BF16, *overrides).summary["steps"] == 6


def test_an_interrupted_run_resumes_on_the_gpu(train, inject_before_call, tmp_path):
    overrides = [*CUDA, "loader=gpu", "trainer.max_steps=24"]
    expected = train(*overrides)
    inject_before_call(*STEP, send("SIGTERM"), call=13)
    with pytest.raises(SystemExit, match="143"):
        train(*overrides, "run_dir=run")
    main(["train", "resume=run"])
    assert Run(tmp_path / "run").losses() == pytest.approx(expected.losses(), abs=1e-4)


@pytest.mark.parametrize("optim", ["muon", "adamw"])
def test_two_ranks_with_graphs_match_one(train, text_file, tmp_path, optim):
    overrides = [*CUDA, f"optim={optim}", "trainer.max_steps=30"]
    output = launch(TRAIN, f"data.path={text_file}", *SMALL, *overrides, "run_dir=two", ranks=2)
    assert "CUDA graphs: on" in output
    assert "capture is off" not in output
    one, two = train(*overrides), Run(tmp_path / "two")
    for split in ("train", "valid"):
        assert two.losses(split) == pytest.approx(one.losses(split), abs=2e-4)
