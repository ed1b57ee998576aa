"""The choice of device, precision and backend, on mocked GPUs."""

from types import SimpleNamespace

import pytest
import torch

from samestep.distributed import rendezvous
from samestep.distributed.context import DistributedContext, create_local_context, init_distributed
from samestep.errors import UserError

ARCHITECTURES = ["sm_75", "sm_80", "sm_90a", "sm_100", "compute_120"]


@pytest.fixture
def mock_gpus(monkeypatch):
    """Return a function that installs GPUs with the given compute capabilities."""

    def install(*capabilities, architectures=ARCHITECTURES):
        functions = {
            "is_available": lambda: True,
            "device_count": lambda: len(capabilities),
            "get_arch_list": lambda: architectures,
            "get_device_capability": lambda device: capabilities[device.index],
            "get_device_name": lambda device: "Mock GPU",
            "get_device_properties": lambda device: SimpleNamespace(uuid=f"gpu-{device.index}"),
            "set_device": lambda device: None,
        }
        for name, function in functions.items():
            monkeypatch.setattr(torch.cuda, name, function)
        monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)

    return install


@pytest.fixture
def mock_second_rank(monkeypatch):
    """Return a function that adds a rank 1, and returns the list of NCCL groups created."""

    def install(dtype, device_id):
        def all_gather_object(value, use_long_timeout=False):
            return [value, None if use_long_timeout else (dtype, device_id)]

        nccl_groups = []
        monkeypatch.setenv("WORLD_SIZE", "2")
        monkeypatch.setattr(rendezvous, "all_gather_object", all_gather_object)
        monkeypatch.setattr(rendezvous, "init_nccl_group", lambda: nccl_groups.append("nccl"))
        return nccl_groups

    return install


@pytest.mark.parametrize(
    ("capability", "precision", "expected"),
    [
        ((7, 5), "auto", torch.float16),
        ((8, 0), "auto", torch.bfloat16),
        ((8, 9), "auto", torch.bfloat16),
        ((13, 0), "auto", torch.bfloat16),
        ((9, 0), "fp16", torch.float16),
        ((9, 0), "fp32", torch.float32),
    ],
)
def test_dtype_follows_precision_and_compute_capability(capability, precision, expected, mock_gpus):
    mock_gpus(capability)
    assert create_local_context("auto", precision).dtype == expected


def test_auto_precision_is_fp32_below_compute_capability_7(mock_gpus):
    mock_gpus((6, 1), architectures=["sm_60"])
    assert create_local_context("auto", "auto").dtype == torch.float32


@pytest.mark.parametrize("variable", ["LOCAL_RANK", "RANK"])
def test_rank_uses_the_capability_of_its_own_gpu(variable, mock_gpus, monkeypatch):
    mock_gpus((8, 0), (7, 5))
    monkeypatch.setenv(variable, "1")
    context = create_local_context("cuda", "auto")
    assert (context.device, context.dtype) == (torch.device("cuda", 1), torch.float16)


@pytest.mark.parametrize("capability", [(6, 0), (7, 0), (11, 0)])
def test_gpu_without_kernels_is_reported_with_a_remedy(capability, mock_gpus):
    mock_gpus(capability)
    with pytest.raises(UserError, match=rf"capability {capability[0]}\.0.*trainer\.device=cpu"):
        create_local_context("auto", "auto")


@pytest.mark.parametrize(
    ("device_id", "expected"), [("gpu-1", "nccl"), ("gpu-0", "gloo"), (None, "gloo")]
)
def test_nccl_requires_a_distinct_gpu_on_every_rank(
    device_id, expected, mock_gpus, mock_second_rank
):
    mock_gpus((8, 0))  # one visible GPU, as with torchrun's --virtual-local-rank
    nccl_groups = mock_second_rank(torch.bfloat16, device_id)
    context = init_distributed("auto", "auto")
    assert (context.backend, context.dtype) == (expected, torch.bfloat16)
    assert len(nccl_groups) == (expected == "nccl")


def test_ranks_with_different_dtypes_use_fp32(mock_gpus, mock_second_rank):
    mock_gpus((8, 0))
    mock_second_rank(torch.float16, "gpu-1")
    assert init_distributed("auto", "auto").dtype == torch.float32


@pytest.mark.parametrize("has_bf16", [False, True])
def test_cpu_device_calls_no_cuda_function(has_bf16, mock_second_rank, monkeypatch):
    expected = torch.bfloat16 if has_bf16 else torch.float32
    mock_second_rank(expected, "gpu-0")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bf16})
    for name in ("is_available", "device_count", "get_device_properties", "set_device"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: pytest.fail("called CUDA"))
    context = init_distributed("cpu", "auto")
    assert (context.backend, context.dtype) == ("gloo", expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_autocast_multiplies_in_the_context_dtype(dtype):
    with DistributedContext(dtype=dtype).autocast():
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == dtype


def test_autocast_disables_the_weight_cache_on_cuda(monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda device_type, **options: options)
    options = DistributedContext(device=torch.device("cuda"), dtype=torch.float16).autocast()
    assert options == {"dtype": torch.float16, "enabled": True, "cache_enabled": False}


def test_single_process_has_no_backend():
    context = init_distributed("cpu", "fp32")
    assert context.backend is None
    assert context.all_gather(torch.ones(3)).shape == (1, 3)
