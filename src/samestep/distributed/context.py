"""This process's rank, device and precision, and the collectives on tensors."""

import os
import re
from dataclasses import dataclass, field
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor

from samestep import process
from samestep.distributed import rendezvous
from samestep.errors import UserError

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_CUDA_ARCHITECTURE = re.compile(r"(sm|compute)_(\d+)(\d)[a-z]?")  # such as sm_86 or compute_120


@dataclass(frozen=True)
class DistributedContext:
    """One rank of a launch. With `world_size` 1, the collectives do not communicate."""

    rank: int = 0
    world_size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    dtype: torch.dtype = torch.float32  # of matrix multiplications; weights are always float32
    backend: Literal["nccl", "gloo"] | None = None  # for tensors on `device`; None for one process

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def autocast(self) -> torch.autocast:
        """Return a context manager that autocasts to `dtype`, and is disabled for float32."""
        enabled = self.dtype != torch.float32
        return torch.autocast(
            self.device.type,
            dtype=self.dtype if enabled else None,
            enabled=enabled,
            # CUDA graph capture does not support the cache of cast weights.
            cache_enabled=False if self.device.type == "cuda" else None,
        )

    def seed(self, seed: int) -> None:
        """Seed torch's default generators for the CPU and for `device`."""
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """Sum `tensor` over the ranks in place, and return it. A CPU tensor may be sparse."""
        if self.world_size > 1:
            dist.all_reduce(tensor, group=self._select_group(tensor))
        return tensor

    def all_reduce_max(self, tensor: Tensor) -> Tensor:
        """Take the elementwise maximum of `tensor` over the ranks in place, and return it."""
        if self.world_size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self._select_group(tensor))
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Return every rank's `tensor`, detached, with shape (world_size, *tensor.shape)."""
        tensor = tensor.detach()
        if self.world_size == 1:
            return tensor.unsqueeze(0)
        gathered = tensor.new_empty((self.world_size, *tensor.shape))
        dist.all_gather(list(gathered), tensor.contiguous(), group=self._select_group(tensor))
        return gathered

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Overwrite `tensor` with the values of rank 0 in place, and return it."""
        if self.world_size > 1:
            target = tensor.detach()
            buffer = target.contiguous()
            dist.broadcast(buffer, src=0, group=self._select_group(tensor))
            if buffer is not target:
                target.copy_(buffer)
        return tensor

    def all_gather_object[T](self, value: T) -> list[T]:
        """Return every rank's picklable `value`, in rank order."""
        return rendezvous.all_gather_object(value) if self.world_size > 1 else [value]

    def _select_group(self, tensor: Tensor) -> dist.ProcessGroup:
        if self.backend == "nccl" and not tensor.is_cpu:
            return rendezvous.init_nccl_group()
        return rendezvous.init_process_groups().gloo_group


def init_distributed(device: str, precision: str) -> DistributedContext:
    """Select this rank's device, and agree with the other ranks on the dtype and the backend.

    Args:
        device: The value of `trainer.device`.
        precision: The value of `trainer.precision`.
    """
    rank, world_size = process.rank(), process.world_size()
    with rendezvous.synchronize_errors():
        local = create_local_context(device, precision, world_size)
        if local.device.type == "cuda":
            torch.cuda.set_device(local.device)
    if world_size == 1:
        return local
    gathered = rendezvous.all_gather_object((local.dtype, _get_nccl_device_id(local.device)))
    dtypes, device_ids = zip(*gathered, strict=True)
    # Each rank updates its own copy of the weights, so different dtypes would make them diverge.
    dtype = local.dtype if len(set(dtypes)) == 1 else torch.float32
    if None in device_ids or len(set(device_ids)) < world_size:  # NCCL rejects a shared GPU
        return DistributedContext(rank, world_size, local.device, dtype, "gloo")
    rendezvous.init_nccl_group()
    return DistributedContext(rank, world_size, local.device, dtype, "nccl")


def create_local_context(device: str, precision: str, world_size: int = 1) -> DistributedContext:
    """Return a single-process context, on the device that a rank of `world_size` would select."""
    selected_device = _select_device(device, world_size)
    dtype = _select_auto_dtype(selected_device) if precision == "auto" else _DTYPES[precision]
    return DistributedContext(device=selected_device, dtype=dtype)


def has_native_bf16(device: torch.device) -> bool:
    """Return whether `device` multiplies bfloat16 in hardware. Emulation is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def _select_auto_dtype(device: torch.device) -> torch.dtype:
    if has_native_bf16(device):
        return torch.bfloat16
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0):
        return torch.float16
    return torch.float32


def _select_device(name: str, world_size: int) -> torch.device:
    if name in ("auto", "cuda") and torch.cuda.is_available():
        local_rank = int(os.getenv("LOCAL_RANK", process.rank()))
        device = torch.device("cuda", local_rank % torch.cuda.device_count())
        _check_compute_capability(device)
        return device
    # MPS has no collectives.
    if name in ("auto", "mps") and world_size == 1 and torch.backends.mps.is_available():
        return torch.device("mps")
    if name in ("auto", "cpu"):
        return torch.device("cpu")
    raise UserError(f"trainer.device={name} is not available here; use trainer.device=auto.")


def _check_compute_capability(device: torch.device) -> None:
    """Raise `UserError` if this build of torch has no kernels that run on the GPU."""
    matches = [
        m for name in torch.cuda.get_arch_list() if (m := _CUDA_ARCHITECTURE.fullmatch(name))
    ]
    if not matches:  # not an NVIDIA build
        return
    major, minor = torch.cuda.get_device_capability(device)
    for match in matches:
        is_ptx, built_for = match[1] == "compute", (int(match[2]), int(match[3]))
        # A binary runs within its major version. PTX is compiled for any later GPU.
        if built_for <= (major, minor) and (is_ptx or built_for[0] == major):
            return
    raise UserError(
        f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(device)} "
        f"(compute capability {major}.{minor}); install a build that supports sm_{major}{minor} "
        "from pytorch.org, or set trainer.device=cpu."
    )


def _get_nccl_device_id(device: torch.device) -> str | None:
    """Return the UUID that identifies a GPU across nodes, or None if NCCL cannot use `device`."""
    if device.type != "cuda" or not dist.is_nccl_available():
        return None
    return str(torch.cuda.get_device_properties(device).uuid)
