"""Checkpoints: safetensors files with a JSON header, so that loading one executes no code."""

import json
import zlib
from collections import Counter
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

import samestep
from samestep.distributed import rendezvous
from samestep.distributed.context import DistributedContext
from samestep.errors import UserError
from samestep.runs import migrations
from samestep.runs.atomic_io import atomic_write, copy_directory_permissions

FORMAT = 5  # raising it needs a step in `migrations.migrate_checkpoint`
TensorDict = dict[str, torch.Tensor]
_TensorSpecs = dict[str, tuple[torch.Size, torch.dtype]]


@dataclass(frozen=True)
class Checkpoint:
    """The state of a run at one step."""

    weights: TensorDict
    optimizer: TensorDict  # empty in a weights-only checkpoint
    metadata: dict[str, Any]  # stored under the header key "facts"

    def save(self, path: Path) -> None:
        """Write the checkpoint atomically, so a kill or a full disk leaves the previous file."""
        sections = {"weights": self.weights, "optimizer": self.optimizer}
        tensors = {
            f"{section}/{name}": tensor
            for section, state in sections.items()
            for name, tensor in state.items()
        }
        tensors = {name: tensor.cpu() for name, tensor in _clone_shared_tensors(tensors).items()}
        header = {
            "format": FORMAT,
            "versions": {
                "samestep": samestep.__version__,
                "torch": torch.__version__,
                "tokenizers": version("tokenizers"),
            },
            "facts": self.metadata,
            "checksum": _compute_checksum(tensors, self.metadata),
        }
        with atomic_write(path, SafetensorError) as temporary_path:
            save_file(tensors, temporary_path, metadata={"samestep": json.dumps(header)})
            copy_directory_permissions(temporary_path, path.parent)

    def load_model_state(self, model: torch.nn.Module, remedy: str) -> None:
        """Load the weights into `model`. On a mismatch, raise a `UserError` ending in `remedy`."""
        try:
            model.load_state_dict(self.weights)
        except RuntimeError as error:
            detail = str(error).splitlines()[-1].strip().partition(":")[0]
            raise UserError(f"The weights do not fit the model ({detail}); {remedy}.") from error

    @classmethod
    def load(cls, path: Path) -> Checkpoint:
        """Read a checkpoint onto the CPU, verify it, and migrate it to the current format.

        Raises:
            UserError: The file is missing, damaged, or of a newer format.
        """
        sections: dict[str, TensorDict] = {"weights": {}, "optimizer": {}}
        try:
            with safe_open(path, "pt") as file:
                header = json.loads(file.metadata()["samestep"])
                format_version = header["format"]
                if format_version > FORMAT:
                    raise UserError(
                        f"{path} has format {format_version}, from a newer samestep; upgrade."
                    )
                tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            metadata = header["facts"]
            has_checksum = migrations.has_checksum(format_version)
            if has_checksum and header["checksum"] != _compute_checksum(tensors, metadata):
                raise ValueError("its checksum differs")
            for key, tensor in tensors.items():
                section, name = key.split("/", 1)
                sections[section][name] = tensor
            weights, optimizer, metadata = migrations.migrate_checkpoint(
                format_version, sections["weights"], sections["optimizer"], metadata
            )
        except FileNotFoundError:
            raise UserError(f"{path} does not exist; the run has not saved it.") from None
        except (SafetensorError, ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"{path} is damaged ({error}); replace it with a copy of another checkpoint."
            ) from error
        return cls(weights, optimizer, metadata)


def broadcast_checkpoint(
    checkpoint: Checkpoint | None, context: DistributedContext
) -> Checkpoint | None:
    """Return rank 0's `checkpoint`, or its None, on every rank. Other ranks' values are ignored.

    The CPU tensors are sent one by one, since pickling them would need several times their memory.
    """
    if context.world_size == 1:
        return checkpoint

    def describe_checkpoint() -> tuple[list[_TensorSpecs], dict[str, Any]] | None:
        if checkpoint is None:
            return None
        specs = [
            {name: (tensor.shape, tensor.dtype) for name, tensor in state.items()}
            for state in (checkpoint.weights, checkpoint.optimizer)
        ]
        return specs, checkpoint.metadata

    if (description := rendezvous.broadcast_from_main(describe_checkpoint)) is None:
        return None
    if checkpoint is None or not context.is_main_process:
        specs, metadata = description
        weights, optimizer = (
            {name: torch.empty(shape, dtype=dtype) for name, (shape, dtype) in section.items()}
            for section in specs
        )
        checkpoint = Checkpoint(weights, optimizer, metadata)
    for tensor in (*checkpoint.weights.values(), *checkpoint.optimizer.values()):
        if tensor.numel():  # as bytes, since gloo does not support every dtype
            context.broadcast(tensor.contiguous().view(-1).view(torch.uint8))
    return checkpoint


def load_checkpoint_on_all_ranks(path: Path, context: DistributedContext) -> Checkpoint:
    """Read the checkpoint at `path` on rank 0, and return it on every rank."""
    checkpoint = broadcast_checkpoint(
        rendezvous.call_on_main(lambda: Checkpoint.load(path)), context
    )
    assert checkpoint is not None
    return checkpoint


def _compute_checksum(tensors: TensorDict, metadata: dict[str, Any]) -> int:
    checksum = zlib.crc32(json.dumps([metadata, sorted(tensors)]).encode())
    for name in sorted(tensors):
        content = tensors[name].detach().flatten().view(torch.uint8).numpy()
        checksum = zlib.crc32(content.data, checksum)
    return checksum


def _clone_shared_tensors(tensors: TensorDict) -> TensorDict:
    """Return contiguous tensors that share no storage, which safetensors requires."""
    reference_counts = Counter(tensor.untyped_storage().data_ptr() for tensor in tensors.values())
    unshared = {}
    for name, tensor in tensors.items():
        is_shared = reference_counts[tensor.untyped_storage().data_ptr()] > 1
        unshared[name] = (tensor.clone() if is_shared else tensor).contiguous()
    return unshared
