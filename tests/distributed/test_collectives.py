"""The collectives on two processes. This file is also the script that each process runs."""

import sys

import pytest
import torch
import torch.distributed as dist
from launching import launch

from samestep.distributed import rendezvous
from samestep.distributed.context import init_distributed
from samestep.distributed.signals import SignalState, StopMonitor
from samestep.runs.checkpoint import Checkpoint, broadcast_checkpoint


def check_tensor_collectives(context):
    rank = context.rank
    assert (context.backend, context.world_size) == ("gloo", 2)
    assert context.all_reduce_sum(torch.tensor([1.0 + rank])).tolist() == [3.0]
    sparse = torch.sparse_coo_tensor([[rank, 2, 2]], torch.ones(3, 2), (4, 2))
    context.all_reduce_sum(sparse)
    assert sparse.to_dense()[:, 0].tolist() == [1, 1, 4, 0]
    assert context.all_gather(torch.tensor(rank)).tolist() == [0, 1]
    matrix = torch.arange(6.0).view(2, 3).T
    expected = torch.stack([matrix, matrix + 1])
    torch.testing.assert_close(context.all_gather(matrix + rank), expected)
    parameter = torch.nn.Parameter(matrix + rank)
    context.broadcast(parameter)
    assert torch.equal(parameter, matrix)


def check_control_messages(context):
    assert context.all_gather_object(context.rank) == [0, 1]
    assert rendezvous.broadcast_from_main(lambda: context.rank) == 0
    monitor = StopMonitor(SignalState(15 * context.rank), context, 0)
    monitor.synchronize_state()
    assert monitor.signal_number == 15


def check_checkpoint_broadcast(context):
    weights = {"transposed": torch.arange(6.0).view(2, 3).T, "mask": torch.tensor([True, False])}
    optimizer = {"step": torch.tensor(7), "empty": torch.zeros(0, 2)}
    expected = Checkpoint(weights, optimizer, {"step": 7})
    actual = broadcast_checkpoint(expected if context.is_main_process else None, context)
    torch.testing.assert_close((actual.weights, actual.optimizer), (weights, optimizer))
    assert actual.metadata == expected.metadata
    assert broadcast_checkpoint(None, context) is None


@pytest.mark.parametrize("default_backend", ["none", "cuda:gloo"])
def test_collectives_do_not_depend_on_the_default_group(default_backend):
    """Like "nccl", the backend "cuda:gloo" rejects CPU tensors, but it starts without a GPU."""
    assert launch(__file__, default_backend, ranks=2).count("passed") == 2


if __name__ == "__main__":
    if sys.argv[1] != "none":
        dist.init_process_group(sys.argv[1])
    torch.cuda.device_count = lambda: 8  # as NVML reports even if the driver is unusable
    context = init_distributed("cpu", "fp32")
    check_tensor_collectives(context)
    check_control_messages(context)
    check_checkpoint_broadcast(context)
    print("passed")
