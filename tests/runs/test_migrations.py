"""What earlier releases stored is read in the current format."""

from launching import ROOT

from samestep.runs.checkpoint import Checkpoint
from samestep.runs.directory import RunDirectory

STORED_RUNS = ROOT / "tests/stored_runs"


def test_format_1_gets_the_keys_that_it_lacks():
    run = RunDirectory(STORED_RUNS / "format_1")
    config = run.read_config()
    assert (config["init_from"], config["code_dir"]) == (None, None)
    assert (config["trainer"]["cuda_graphs"], config["trainer"]["profile"]) == (False, False)
    assert run.read_summary()["monitor"] == "loss"
    progress = Checkpoint.load(run.get_checkpoint_path("last")).metadata["progress"]
    assert progress["validated_step"] == progress["step"]


def test_unversioned_fingerprint_is_version_1():
    run = RunDirectory(STORED_RUNS / "format_4_glue")
    for metadata in (
        run.read_metadata(),
        Checkpoint.load(run.get_checkpoint_path("last")).metadata,
    ):
        assert metadata["fingerprint_version"] == 1
        assert "micro_batches" not in metadata
