import os
import pickle
import time
from functools import partial

import numpy as np
import pytest
from factories import BYTES, build_slowly, source, text_of
from hypothesis import given
from hypothesis import strategies as st
from launching import finish, start

from samestep.data.cache import Cache
from samestep.data.store import TokenFile
from samestep.settings import TokenizerSettings

BUILDER = """
import functools, pathlib, factories
from samestep.data.cache import Cache
build = functools.partial(factories.build_slowly, log="log")
folder, _ = Cache(pathlib.Path("cache")).entry("toy", 1, build)
print((folder / "file").read_text())
"""


def entries(cache):
    return {path: path.stat().st_mtime_ns for path in cache.root.glob("*/*")}


def test_an_unchanged_rerun_builds_nothing(text_file, cache):
    settings = TokenizerSettings(kind="bpe")
    first = source(text_file).prepare(settings, cache)
    built = entries(cache)
    assert source(text_file).prepare(settings, Cache(cache.root)).fingerprint == first.fingerprint
    assert entries(cache) == built


def test_an_edit_of_equal_size_with_the_time_restored_rebuilds(text_file, cache):
    before, stat = source(text_file).prepare(BYTES, cache), text_file.stat()
    text_file.write_text("X" + text_file.read_text()[1:])
    os.utime(text_file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    after = source(text_file).prepare(BYTES, Cache(cache.root))
    assert text_of(after, "train").startswith("X")
    assert after.fingerprint != before.fingerprint


def test_a_changed_tokenizer_file_rebuilds(text_file, cache, tmp_path):
    counts = []
    for size in (260, 290):
        fitted = source(text_file).prepare(TokenizerSettings(kind="bpe", vocab_size=size), cache)
        fitted.tokenizer.save(tmp_path)
        loaded = source(text_file).prepare(
            TokenizerSettings(kind="pretrained", name=str(tmp_path)), cache
        )
        counts.append(loaded.splits["train"].tokens)
    assert counts[0] > counts[1]


@pytest.mark.parametrize(
    "damage",
    [lambda b: b[: len(b) // 2], lambda b: b.replace(b"1", b"2").replace(b"e", b"f"), None],
)
def test_a_damaged_file_of_any_entry_is_rebuilt(damage, text_file, cache):
    source(text_file).prepare(BYTES, cache)
    whole = {path: path.read_bytes() for path in entries(cache)}
    for path, content in whole.items():
        path.write_bytes(damage(content)) if damage else path.unlink()
        source(text_file).prepare(BYTES, cache)
        assert path.read_bytes() == content
    assert len(whole) > 6


@pytest.mark.slow
def test_four_cold_starts_build_once(tmp_path):
    outputs = [finish(process) for process in [start("-c", BUILDER, PAUSE="1") for _ in range(4)]]
    assert outputs == ["whole\n"] * 4
    assert (tmp_path / "log").read_text() == "built\n"


def test_a_killed_builder_leaves_nothing_usable(tmp_path, cache):
    process = start("-c", BUILDER, PAUSE="100")
    while not (tmp_path / "log").exists() and process.poll() is None:
        time.sleep(0.02)
    process.kill()
    finish(process, succeeds=False)
    folder, _ = cache.entry("toy", 1, partial(build_slowly, log="log"))
    assert (folder / "file").read_text() == "whole"
    assert (tmp_path / "log").read_text() == "built\n" * 2


@pytest.mark.parametrize(("vocab_size", "size"), [(256, 1), (257, 2), (65_536, 2), (70_001, 4)])
@given(data=st.data())
def test_ids_round_trip_in_the_narrowest_type(vocab_size, size, data, tmp_path_factory):
    chunks = [*data.draw(st.lists(st.lists(st.integers(0, vocab_size - 1)))), [vocab_size - 1]]
    stream = TokenFile(tmp_path_factory.mktemp("store") / "ids", vocab_size)
    stream.write(np.array(chunk, dtype=np.int64) for chunk in chunks)
    assert stream.ids.tolist() == [value for chunk in chunks for value in chunk]
    assert stream.ids.itemsize == size


def test_a_split_pickles_without_its_tokens(text_file, cache):
    text_file.write_text(text_file.read_text() * 30)
    rows = source(text_file).prepare(BYTES, cache).splits["train"]
    batch = rows.gather(rows.keys(0, 0)[:3])
    pickled = pickle.dumps(rows)
    assert len(pickled) < 1000
    np.testing.assert_equal(pickle.loads(pickled).gather(rows.keys(0, 0)[:3]), batch)
