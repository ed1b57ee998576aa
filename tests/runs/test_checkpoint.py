import resource
import signal

import pytest
import torch
from launching import finish, start

from samestep.errors import UserError
from samestep.runs import checkpoint
from samestep.runs.checkpoint import Checkpoint


def test_a_full_disk_leaves_the_previous_checkpoint(tmp_path):
    path = tmp_path / "last.safetensors"
    Checkpoint({"w": torch.ones(3)}, {"w/mean": torch.zeros(3)}, {"step": 1}).save(path)
    limits, handler = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(UserError, match="could not be written"):
            Checkpoint({"w": torch.ones(100_000)}, {}, {"step": 2}).save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    kept = Checkpoint.load(path)
    assert (kept.metadata, kept.weights["w"].tolist(), list(kept.optimizer)) == (
        {"step": 1},
        [1] * 3,
        ["w/mean"],
    )
    assert [file.name for file in tmp_path.iterdir()] == [path.name]


def test_a_kill_during_a_save_leaves_the_previous_checkpoint(tmp_path):
    Checkpoint({"w": torch.ones(3)}, {}, {"step": 1}).save(tmp_path / "last")
    killed_while_writing = """
import pathlib, resource, signal, torch
from samestep.runs.checkpoint import Checkpoint
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
Checkpoint({"w": torch.ones(100_000)}, {}, {"step": 2}).save(pathlib.Path("last"))
"""
    finish(process := start("-c", killed_while_writing), succeeds=False)
    assert process.returncode == -signal.SIGXFSZ
    assert Checkpoint.load(tmp_path / "last").metadata == {"step": 1}


def test_a_pickle_is_not_a_checkpoint(tmp_path):
    torch.save({"w": torch.ones(3)}, tmp_path / "best.safetensors")
    with pytest.raises(UserError, match="damaged"):
        Checkpoint.load(tmp_path / "best.safetensors")


def test_a_newer_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as newer:
        newer.setattr(checkpoint, "FORMAT", checkpoint.FORMAT + 1)
        Checkpoint({"w": torch.ones(3)}, {}, {}).save(tmp_path / "best.safetensors")
    with pytest.raises(UserError, match="newer samestep"):
        Checkpoint.load(tmp_path / "best.safetensors")


@pytest.mark.parametrize("part", [b'"step\\": 7', bytes(torch.tensor([1.5]).numpy())])
def test_one_changed_byte_is_noticed(part, tmp_path):
    path = tmp_path / "last.safetensors"
    Checkpoint({"weight": torch.tensor([1.5, 2])}, {"count": torch.tensor(3)}, {"step": 7}).save(
        path
    )
    whole = path.read_bytes()
    assert Checkpoint.load(path).optimizer["count"] == 3
    path.write_bytes(whole.replace(part, part[:-1] + b"8"))
    with pytest.raises(UserError, match="its checksum differs"):
        Checkpoint.load(path)
