"""Upgrade what earlier releases stored to the current format, as it is read.

No other module knows an earlier format. Each format has a run in tests/stored_runs.

| Format | Added |
| --- | --- |
| 2 | facts.json, swept.json, `init_from`, `data_files`, and the summary's `monitor` |
| 3 | The trainer state of streams and mixtures |
| 4 | The checkpoint's checksum |
| 5 | `parameter_roles`, per-parameter optimizer state under torch's names, `TrainerState` |
"""

from collections import defaultdict
from typing import Any

lazy from torch import Tensor, nn

# Format 1 has no facts.json. Its run metadata is in the first of these checkpoints that exists.
METADATA_FALLBACK_CHECKPOINTS = ("last", "best")

# The values that reproduce the behavior of a run that was stored before the key existed.
_TOP_LEVEL_DEFAULTS: dict[str, Any] = {"init_from": None, "code_dir": None}
_GROUP_DEFAULTS: dict[str, dict[str, Any]] = {
    "trainer": {
        "checkpoint_minutes": 5,
        "keep_checkpoints": 0,
        "cuda_graphs": False,
        "profile": False,
    },
}
_SUMMARY_DEFAULTS = {"monitor": "loss", "higher_is_better": False}
_FORMAT_4_STATE_FIELDS = {
    "batches_into_epoch": "batch_index",
    "within": "sampler_state",
    "unlogged": "pending_source_losses",
    "seconds": "elapsed_seconds",
    "best": "best_metrics",
    "since_best": "evaluations_since_best",
}
_FORMAT_4_OPTIMIZER_KEYS = {
    "mean": "exp_avg",
    "square": "exp_avg_sq",
    "steps": "step",
    "last_used": "last_step",
}


def migrate_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return a stored configuration with the keys that its release lacked."""
    groups = {name: defaults | config[name] for name, defaults in _GROUP_DEFAULTS.items()}
    return _TOP_LEVEL_DEFAULTS | config | groups


def migrate_summary(summary: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a summary.json with the keys that its release lacked."""
    return _SUMMARY_DEFAULTS | summary


def migrate_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    """Return run metadata, from facts.json or a checkpoint's header, with the current keys."""
    metadata = {key: value for key, value in metadata.items() if key != "micro_batches"}
    if "data_fingerprint" in metadata:
        metadata.setdefault("fingerprint_version", 1)
    return metadata


def has_checksum(format_version: int) -> bool:
    """Return whether the header of a checkpoint of this format has a checksum."""
    return format_version >= 4


def migrate_checkpoint(
    format_version: int,
    weights: dict[str, Tensor],
    optimizer: dict[str, Tensor],
    metadata: dict[str, Any],
) -> tuple[dict[str, Tensor], dict[str, Tensor], dict[str, Any]]:
    """Return a checkpoint's weights, optimizer state and metadata in the current format.

    Every loaded checkpoint passes through this function, after its checksum has been verified.
    """
    if format_version < 2:
        # Format 1 never saved with a validation pending, and did not record the data files.
        progress = metadata["progress"]
        added = {"seconds": progress["train_seconds"], "validated_step": progress["step"]}
        metadata = metadata | {"progress": progress | added, "data_files": None}
    if format_version < 5 and "progress" in metadata:  # An export has no trainer state.
        state = {_FORMAT_4_STATE_FIELDS.get(k, k): v for k, v in metadata["progress"].items()}
        metadata = metadata | {"progress": state | {"tokens_seen": None if state["step"] else 0}}
    return weights, optimizer, migrate_metadata(metadata)


def migrate_optimizer_state(
    model: nn.Module, optimizer: dict[str, Tensor], metadata: dict[str, Any]
) -> tuple[dict[str, str], dict[str, Tensor]]:
    """Return a checkpoint's parameter roles and optimizer state in the current format.

    This step needs the model, whose parameter order is that of format 4's stacked Muon momentum.
    Keys that do not fit the model are kept, so that loading reports them.
    """
    if "parameter_roles" in metadata:
        return metadata["parameter_roles"], optimizer
    roles, state = _assign_format_4_roles(model), {}
    for key, tensor in optimizer.items():
        name, _, suffix = key.rpartition("/")
        state[f"{name}/{_FORMAT_4_OPTIMIZER_KEYS.get(suffix, suffix)}"] = tensor
    names_by_shape = defaultdict(list)
    for name, role in roles.items():
        if role == "hidden":
            names_by_shape[tuple(sorted(model.get_parameter(name).shape))].append(name)
    for shape, names in names_by_shape.items():
        # The buffers of one shape were transposed to be wide, and stored under the first name.
        key = f"{names[0]}/velocities"
        if key in state and state[key].shape == (len(names), *shape):
            for name, buffer in zip(names, state.pop(key), strict=True):
                is_wide = model.get_parameter(name).shape == shape
                state[f"{name}/momentum_buffer"] = buffer if is_wide else buffer.T
    return roles, state


def _assign_format_4_roles(model: nn.Module) -> dict[str, str]:
    """Formats 1 to 4 found heads by name, and took every matrix as (out_features, in_features)."""
    roles = {}
    for name, parameter in model.named_parameters():
        module_name = name.rpartition(".")[0]
        if not parameter.requires_grad:
            continue
        if isinstance(module := model.get_submodule(module_name), nn.Embedding):
            roles[name] = "sparse_embedding" if module.sparse else "embedding"
        elif module_name.endswith(("head", "classifier", "out_proj")):
            roles[name] = "head"
        else:
            roles[name] = "hidden" if parameter.ndim == 2 else "other"
    return roles


def is_untagged_curves_figure(file_name: str, png_header: bytes) -> bool:
    """Return whether this is a curves.png of release 0.7 or earlier, which has no tag.

    Matplotlib drew those at 120 dpi, 11 inches wide, and 4.5 inches high plus 0.11 for each group.
    """
    if file_name != "curves.png" or b"tEXtSoftware\0Matplotlib" not in png_header:
        return False
    width, height = int.from_bytes(png_header[16:20]), int.from_bytes(png_header[20:24])
    group_count = round((height / 120 - 4.5) / 0.11)
    return width == 1320 and group_count > 0 and abs(height - 120 * (4.5 + 0.11 * group_count)) <= 1
