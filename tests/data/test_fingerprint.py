"""Fingerprint version 1 is frozen. The expected values are those that release 0.7.0 computes."""

import json

import pytest
from glue_files import official_layout
from launching import ROOT, write_triplets

from samestep.api.jobs import job_from

STORED_RUNS = ROOT / "tests/stored_runs"
GOLDEN_FINGERPRINTS = {
    "data.path=format_1/text.txt data.seq_len=16": ("99ded09cacea97cb374be60a93f3cbc8"),
    "data.path=format_4_token_ids/ids.npy data.vocab_size=256 data.seq_len=16": (
        "001c5be6f48707e7e0b7c0b2d5b6ec5a"
    ),
    "data=lm_stream data.path=format_3_stream/data data.seq_len=16": (
        "0d59fa35894244d5f1ccfc8637b96942"
    ),
    "data=seq2seq data.path=format_2_pairs/rows.tsv": ("d933c56ecae90205f6100a1e86c0dfc2"),
    "data=seq2seq data.path=format_4_aligned/data data.source=de data.target=en data.prefix=go": (
        "3b8fa06bec4d44a809595d515f6e99ca"
    ),
    "data=classify data.path=format_2_labels/rows.tsv": ("46700c1d24babcbb01438f5bb8cb6de8"),
    "data=glue data.path=glue data.task=cola": ("6caed23fbb3cc0f0a8a7c6636080afd2"),
    "data=glue data.path=glue data.task=mnli": ("54af5948301f04417a698e0f89457be9"),
    "data=glue data.path=glue data.task=stsb": ("45191681f8435c96a6b6af949b2614d9"),
    "data=pairs data.path=triplets.tsv data.negative=negative": (
        "30b2f37dd3771615b9948c0284ec42fd"
    ),
    "data=pairs data.path=triplets.tsv data.where='score>=1'": ("da68bf0704e2c40caa9bf0d80e61f39d"),
}


def compute_fingerprint(overrides):
    overrides = overrides.replace("=format_", f"={STORED_RUNS}/format_").split()
    return job_from([*overrides, "tokenizer=byte"], {}, None, None).read_data()[1].fingerprint


@pytest.mark.parametrize("cache_format", [1, 2])
@pytest.mark.parametrize("overrides", GOLDEN_FINGERPRINTS)
def test_fingerprint_matches_golden_value(overrides, cache_format, monkeypatch):
    monkeypatch.setattr("samestep.data.cache.FORMAT", cache_format)
    official_layout("glue")
    write_triplets("triplets.tsv", 60)
    assert compute_fingerprint(overrides) == GOLDEN_FINGERPRINTS[overrides]


def test_new_cache_format_uses_separate_entries(cache, monkeypatch):
    previous_directory = cache.sample({"a.txt": "a"})
    monkeypatch.setattr("samestep.data.cache.FORMAT", 99)
    assert cache.sample({"a.txt": "a"}) != previous_directory


def test_run_metadata_has_the_fingerprint_version(train):
    run = train()
    assert json.loads((run.path / "facts.json").read_bytes())["fingerprint_version"] == 1
    assert run.checkpoint().metadata["fingerprint_version"] == 1
