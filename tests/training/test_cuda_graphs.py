"""Capture and replay on a CPU, through an emulation of `torch.cuda.CUDAGraph`.

Like a real graph, it repeats the recorded operators on the recorded memory and runs no Python, so
any value that a capture wrongly freezes changes the losses. tests/test_cuda.py uses a real one.
"""

from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from samestep.tensors import map_leaves
from samestep.training.execution import Decision


class EmulatedGraph(TorchDispatchMode):
    replay_count = 0

    def capture_begin(self, pool, capture_error_mode):
        self.calls, self.backups = [], []
        self.__enter__()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("called a synchronizing CUDA operation")
        if operator._schema.is_mutable:
            tensors = filter(torch.is_tensor, tree_leaves((args, kwargs)))
            self.backups += [(tensor.data, tensor.clone()) for tensor in tensors]
        output = operator(*args, **kwargs)
        if operator.namespace == "aten" and not operator.is_view:
            # Recording `.data` keeps the memory, and leaves autograd's reference counts alone.
            self.calls.append(
                (operator, *map_leaves((args, kwargs, output), torch.Tensor, get_data))
            )
        return output

    def capture_end(self):
        self.__exit__(None, None, None)
        for tensor, backup in reversed(self.backups):  # A capture executes nothing.
            if 0 not in tensor.stride() or tensor.numel() <= 1:
                tensor.copy_(backup)

    def replay(self):
        EmulatedGraph.replay_count += 1
        for operator, args, kwargs, recorded in self.calls:
            pairs = zip(tree_leaves(recorded), tree_leaves(operator(*args, **kwargs)), strict=True)
            for destination, value in pairs:
                if torch.is_tensor(value):
                    destination.copy_(value)


def get_data(tensor):
    return tensor.data


@pytest.fixture
def enable_graphs(monkeypatch):
    def enable_graphs(peak_memory=1):
        replacements = {
            "CUDAGraph": EmulatedGraph,
            "stream": lambda _: nullcontext(),
            "get_device_properties": lambda _: Mock(total_memory=100),
            "max_memory_allocated": lambda _: peak_memory,
        }
        unused = ["Stream", "current_stream", "graph_pool_handle"]
        for name in [*unused, "get_sync_debug_mode", "set_sync_debug_mode"]:
            replacements[name] = Mock()
        cuda = Mock(**replacements)
        monkeypatch.setattr("samestep.training.cuda_graphs.torch", Mock(cuda=cuda))
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
        monkeypatch.setattr(EmulatedGraph, "replay_count", 0)
        decision = Decision(True, "emulated")
        monkeypatch.setattr("samestep.training.trainer.decide_cuda_graphs", lambda *_: decision)

    return enable_graphs


@pytest.mark.parametrize("micro_batches", [1, 3])
@pytest.mark.parametrize("fixture", ["train", "train_pairs", "train_labels", "train_tuples"])
def test_replayed_steps_match_eager_steps(fixture, micro_batches, request, enable_graphs):
    train = request.getfixturevalue(fixture)
    overrides = ["trainer.max_steps=20", "trainer.eval_every=8"]
    overrides += [f"loader.micro_batches={micro_batches}"]
    expected = train(*overrides)
    enable_graphs()
    actual = train(*overrides)
    assert EmulatedGraph.replay_count >= 12 * micro_batches
    for split in ("train", "valid"):
        assert actual.losses(split) == pytest.approx(expected.losses(split), abs=1e-4)
    assert actual.lines("train")[-1]["tokens_seen"] == expected.lines("train")[-1]["tokens_seen"]


@pytest.mark.parametrize("micro_batches", [1, 2])
@pytest.mark.parametrize(
    ("overrides", "peak_memory", "reason"),
    [
        (["data.objective._target_=factories.ReadsLossOnHost"], 1, "synchronizing"),
        ([], 50, "over 40% of GPU memory"),
    ],
)
def test_a_failed_capture_logs_one_line_and_trains_eagerly(
    overrides, peak_memory, reason, micro_batches, train, enable_graphs, capsys
):
    overrides = [*overrides, f"loader.micro_batches={micro_batches}"]
    expected = train(*overrides)
    enable_graphs(peak_memory)
    actual = train(*overrides)
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "eagerly" in line)
    assert reason in line
    assert actual.losses() == expected.losses()
