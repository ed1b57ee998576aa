"""What CUDA graphs and compilation need of a step, checked without a GPU."""

from contextlib import ExitStack
from copy import copy
from itertools import islice

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from samestep.cli import main
from samestep.models.packing import PackingOptions
from samestep.tensors import map_leaves
from samestep.training.execution import decide_compilation, decide_cuda_graphs
from samestep.training.loggers import LoggerGroup
from samestep.training.state import StoppingCriteria
from samestep.training.trainer import Trainer

TASKS = {
    "lm": [],
    "seq2seq": ["data=seq2seq"],
    "classify": ["data=classify"],
    "embed": ["data=pairs"],
    "next_token": ["data=custom", "data.dataset._target_=own_code_samples.Noisy"],
    "bert": ["data=classify", "data.max_length=32"],
    "modernbert": ["data=classify", "data.max_length=32"],
    "gpt2": ["data.seq_len=16"],
    "llama": ["data.seq_len=16"],
    "t5": ["data=seq2seq"],
}
BUILTIN_TASKS = list(TASKS)[:5]


class TrainerBuilt(BaseException):
    """Carries the trainer out of `samestep train`."""


@pytest.fixture
def build_trainer(monkeypatch, saved):
    def raise_trainer(trainer):
        raise TrainerBuilt(trainer)

    def build_trainer(name, *overrides):
        model = ["model.layers=2", "model.width=16", "model.dropout=0.1"]
        if name not in BUILTIN_TASKS:
            model = ["model=pretrained", f"model.name={saved(name)}"]
        with pytest.raises(TrainerBuilt) as caught:
            main(["train", *TASKS[name], *model, "trainer.device=cpu", *overrides])
        return caught.value.args[0]

    monkeypatch.setattr(Trainer, "fit", raise_trainer)
    return build_trainer


def get_signature(batch):
    return repr(map_leaves(batch, torch.Tensor, lambda tensor: tuple(tensor.shape)))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", TASKS)
def test_a_step_has_no_data_dependent_shape_and_reads_no_value(name, precision, build_trainer):
    """Under `FakeTensorMode`, either would raise."""
    trainer = build_trainer(name, f"trainer.precision={precision}")
    assert trainer.task.is_capturable()

    class FakeTensorRunner:
        def run(self, function, *inputs):
            # transformers skips its checks of tensor values in the same way during a capture.
            with FakeTensorMode(allow_non_fake_inputs=True) as mode:
                return function(*map_leaves(inputs, torch.Tensor, mode.from_tensor))

    trainer.engine.use_static_shapes()
    trainer.engine.graph_runner = FakeTensorRunner()
    result = trainer.engine.train_step(1, next(iter(trainer.loaders.train)), 1.0)
    assert result.values.shape == (5,)
    assert result.values.fake_mode


@pytest.mark.parametrize(
    "name", ["seq2seq", "classify", "embed", "next_token", "lm", "bert", "llama"]
)
def test_each_block_compiles_as_one_graph_for_all_buckets(name, build_trainer, monkeypatch):
    graphs, compile_function = [], torch.compile

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph.forward

    def compile_with_recorder(function, **options):
        return compile_function(function, backend=record_graph, fullgraph=True, **options)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", compile_with_recorder)
    batch_size = 16 if name == "next_token" else 48
    trainer = build_trainer(name, "trainer.compile=true", f"loader.batch_size={batch_size}")
    engine, signatures, graph_counts = trainer.engine, set(), []
    batches = [batch for _ in range(2) for batch in islice(trainer.loaders.train, 6)]
    with ExitStack() as stack:
        trainer.logger = LoggerGroup()
        trainer._configure_execution(batches[0], stack)
        for step, (micro_batch,) in enumerate(batches, 1):
            if not trainer.task.has_fixed_length:  # Fewer examples fall into another bucket.
                count = max(4, micro_batch.info.size // (1 + step % 3))
                micro_batch.tensors = {key: x[:count] for key, x in micro_batch.tensors.items()}
                micro_batch.batch_slice = slice(count)
            batch = trainer.task.prepare_batch(micro_batch.tensors, engine.packing_options)
            signatures.add(get_signature(batch))
            engine.train_step(step, [micro_batch], 1.0)
            graph_counts.append(len(graphs))
    assert len(signatures) > 1 or trainer.task.has_fixed_length
    # One graph for the blocks, one for the loss of a vocabulary, and one for a decoder's blocks.
    expected_count = {"seq2seq": 3, "next_token": 2, "lm": 2, "llama": 2}.get(name, 1)
    assert set(graph_counts) == {expected_count}


@pytest.mark.parametrize("varlen", [True, False])
@pytest.mark.parametrize("dataset", ["SST-2", "Multi30k"])
def test_an_epoch_needs_at_most_16_shapes(dataset, varlen, build_trainer, real_data):
    if dataset == "SST-2":
        overrides = ["data=glue", "data.task=sst2", f"data.path={real_data}/glue/SST-2"]
    else:
        overrides = ["data=seq2seq", f"data.path={real_data}/multi30k", "data.source=de"]
        overrides += ["data.target=en"]
    trainer = build_trainer("lm", *overrides)
    options = PackingOptions(static_shapes=True, varlen=varlen)
    batches = (
        trainer.task.prepare_batch(batch.tensors, options) for (batch,) in trainer.loaders.train
    )
    assert len(set(map(get_signature, batches))) <= 16


@pytest.mark.slow
def test_compiled_steps_match_eager_steps_with_dropout(train_pairs):
    eager, compiled = (train_pairs(f"trainer.compile={enabled}") for enabled in (False, True))
    assert compiled.losses() == pytest.approx(eager.losses(), abs=1e-4)
    torch.testing.assert_close(
        compiled.checkpoint().weights, eager.checkpoint().weights, atol=1e-3, rtol=0
    )


def test_auto_weighs_the_length_of_the_run(build_trainer, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    for name in ("which", "find_spec"):
        monkeypatch.setattr(f"samestep.training.execution.{name}", lambda _: True)
    trainer = build_trainer("lm", "trainer.compile=auto", "trainer.cuda_graphs=auto")

    def decide(max_steps, max_seconds=None, task=trainer.task, **changes):
        config = trainer.config.trainer.model_copy(update=changes)
        arguments = (
            config,
            task,
            torch.device("cuda"),
            StoppingCriteria(max_steps, max_seconds, None),
        )
        return decide_cuda_graphs(*arguments).enabled, decide_compilation(*arguments, 1e8).enabled

    assert decide(5) == (False, False)
    assert decide(500) == decide(None, 30) == decide(10**6, 30) == (True, False)
    assert decide(10**6) == decide(None, 3600) == (True, True)
    assert decide(10**6, compile=False, cuda_graphs=False) == (False, False)
    subclass_task = copy(trainer.task)
    subclass_task.__class__ = type("Custom", (type(trainer.task),), {})
    assert decide(10**6, task=subclass_task) == (False, False)
    assert decide(5, task=subclass_task, compile=True, cuda_graphs=True) == (True, True)
