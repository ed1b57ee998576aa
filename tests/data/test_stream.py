import gzip
import json
import os
import random
import re
import threading
import tracemalloc
from compression import zstd
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import duckdb
import pytest
from factories import BYTES, build_loader_config, stream_source, text_of

from samestep.data import shards, text
from samestep.data.cache import Cache
from samestep.data.loader import Loader
from samestep.data.samplers import Sequential
from samestep.distributed.context import DistributedContext
from samestep.errors import UserError

UNPACKED = {"": bytes, ".gz": gzip.compress, ".zst": zstd.compress}


def documents(shard, count=12):
    draw = random.Random(shard)
    return [f"{shard}.{n}:" + " é" * draw.choice([0, 3, 9, 70]) for n in range(count)]


def write(name, texts):
    path = Path(name)
    path.parent.mkdir(exist_ok=True)
    lines = "".join(f"{json.dumps({'text': each})}\n" for each in texts).encode()
    if path.suffix == ".parquet":
        duckdb.execute(f"copy (select unnest(?) as text) to '{path}'", [texts])
    else:
        path.write_bytes(UNPACKED[path.suffix.replace(".jsonl", "")](lines))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Four shards, each in another format. Documents span pieces, and pieces span blocks."""
    monkeypatch.setattr(text, "PIECE", 64)
    for number, suffix in enumerate([".jsonl", ".jsonl.gz", ".jsonl.zst", ".parquet"]):
        write(f"data/part-{number}{suffix}", documents(number))
    return tmp_path / "data"


def loader_of(path, context=None, seed=0, workers=0, **keys):
    data = stream_source(path, **keys).prepare(BYTES, Cache.at(None))
    settings = build_loader_config(batch_size=5, num_workers=workers)
    return Loader(
        data.splits["train"], Sequential(), settings, seed, context or DistributedContext()
    )


def windows(share):
    """Each row's number, its first input and its targets."""
    found = []
    for micro in (micro for micro in share if not micro.is_dummy):
        inputs, targets = micro.tensors["inputs"], micro.tensors["targets"]
        assert (inputs[:, 1:] == targets[:, :-1]).all()
        lengths = micro.tensors.get("lengths", [None] * len(targets))
        rows = zip(
            micro.example_indices.tolist(), inputs[:, 0].tolist(), targets, lengths, strict=True
        )
        found += [(row, first, ids[:length].tolist()) for row, first, ids, length in rows]
    return found


def documents_in(loader):
    """Of one pass, put together again."""
    rows = sorted(row for share in loader for row in windows(share))
    assert [number for number, _, _ in rows] == list(range(len(rows)))
    assert [first for _, first, _ in rows[1:]] == [ids[-1] for _, _, ids in rows[:-1]]
    ids = [token for _, _, targets in rows for token in targets]
    return bytes(token % 256 for token in ids).decode().split("\0")  # the end token is 256


@pytest.mark.parametrize("buffer", [0, 1, 100, 10_000])
def test_a_pass_has_every_token_once_in_full_batches(folder, buffer):
    loader, whole = loader_of(folder, shuffle_buffer=buffer), [documents(n) for n in range(4)]
    assert {share[0].info.size for share in list(loader)[:-1]} == {5}
    found = documents_in(loader)
    assert sorted(found[at : at + 12] for at in range(0, 48, 12)) == whole
    assert buffer or found == [document for shard in whole for document in shard]


@pytest.mark.parametrize("size", range(38, 43))
def test_a_pass_may_end_at_any_place_of_a_block(size):
    Path("a.txt").write_text(whole := ("abcdefg " * 6)[:size])
    assert documents_in(loader_of("a.txt", shuffle_buffer=40)) == [whole]


def test_passes_and_seeds_have_their_own_orders_with_any_workers(folder):
    def passes(**how):
        loader = loader_of(folder, shuffle_buffer=200, **how)
        return [list(map(windows, loader)) for _ in range(2)]

    first, second = passes()
    assert passes(workers=2) == [first, second]
    assert first != second != passes(seed=1)[0]
    assert [row for row, _, _ in first[0]] != list(range(5))


def test_a_place_continues_on_three_ranks_without_opening_earlier_shards(folder, monkeypatch):
    whole = list(loader_of(folder, shuffle_buffer=100))
    opened, read = [], text.read_pieces
    monkeypatch.setattr(text, "read_pieces", lambda f, *how: opened.extend(f) or read(f, *how))
    ranks = [
        loader_of(folder, DistributedContext(rank, 3), shuffle_buffer=100) for rank in range(3)
    ]
    assert not [file for file in opened if folder in file.parents]
    counts = []
    for done, share in list(enumerate(whole[:-1], 1))[::3]:  # a block has two batches
        opened.clear()
        for loader in ranks:
            loader.seek(*json.loads(json.dumps(share[0].info.next_position)))
        rest = [windows(sum(shares, [])) for shares in zip(*ranks, strict=True)]  # noqa: RUF017
        assert rest == list(map(windows, whole[done:]))
        counts.append(len(set(opened)))
    assert counts == sorted(counts, reverse=True)
    assert set(counts) == {1, 2, 3, 4}


def test_other_text_of_the_same_size_at_the_place_is_refused():
    Path("a.txt").write_text("abc " * 100)
    loader = loader_of("a.txt", shuffle_buffer=200)
    loader.seek(*next(iter(loader))[0].info.next_position)
    Path("a.txt").write_text("abd " * 100)
    with pytest.raises(UserError, match="not what this run was reading"):
        list(loader)


def test_held_out_text_is_never_trained_on_and_shapes_nothing(folder, cache, monkeypatch):
    monkeypatch.setattr(shards, "_SAMPLE", 1000)
    fractions = {"valid_fraction": 0.2, "test_fraction": 0.1, "shuffle_buffer": 0}
    data = stream_source(folder, **fractions).prepare(BYTES, cache)
    held_out = text_of(data, "valid") + text_of(data, "test")
    trained = "".join(documents_in(loader_of(folder, **fractions)))
    assert len(held_out) == 300
    assert sorted(held_out + trained) == sorted("".join("".join(documents(n)) for n in range(4)))


def test_a_link_is_held_out_by_its_own_name_and_files_passed_over_are_counted(cache):
    """As in the hub's cache, where each file is a link to one that is named by its hash."""
    for folder in ("blobs", "data"):
        Path(folder).mkdir()
    for blob, name in (("1.txt", "train.txt"), ("2.txt", "valid.txt"), ("3.txt", "more.csv")):
        Path("blobs", blob).write_text(f"The text of {name}")
        Path("data", name).symlink_to(Path("..", "blobs", blob))
    data = stream_source("data").prepare(BYTES, cache)
    assert [shard.name for shard in data.splits["train"].shards] == ["train.txt"]
    assert text_of(data, "valid") == "The text of valid.txt"
    assert "Not read: data/more.csv" in data.notes[0]
    with pytest.raises(UserError, match="is in both"):
        stream_source(train="data/train.txt", valid="blobs/1.txt").prepare(BYTES, cache)


def test_an_edit_is_seen_though_the_size_and_the_time_stay(cache):
    file, found = Path("a.txt"), []
    for word in ("abc ", "abd "):
        file.write_text(word * 100)
        os.utime(file, (0, 0))
        found.append(stream_source(file, valid_fraction=0.1).prepare(BYTES, Cache(cache.root)))
    assert [text_of(data, "valid")[:3] for data in found] == ["abc", "abd"]
    assert found[0].fingerprint != found[1].fingerprint


def test_ten_times_the_text_takes_no_more_memory(monkeypatch):
    monkeypatch.setattr("samestep.data.groups.CHARACTERS", 20_000)
    peaks = []
    for count in (5, 50):
        Path(f"{count}.txt").write_text("some words. " * 2000 * count)
        loader = loader_of(f"{count}.txt", seq_len=512, shuffle_buffer=20_000)
        tracemalloc.start()
        assert sum(1 for _ in loader) > 9 * count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


class Files(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


class Ranges(Files):
    def do_GET(self):
        if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            return super().do_GET()
        part = Path(self.translate_path(self.path)).read_bytes()[
            int(wanted[1]) : int(wanted[2]) + 1
        ]
        self.send_response(206)
        self.send_header("Content-Length", str(len(part)))
        self.end_headers()
        self.wfile.write(part)


class CutsShort(Files):
    def copyfile(self, file, reply):
        reply.write(file.read(100))


@pytest.fixture
def serve(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("fsspec.implementations.http.DEFAULT_BLOCK_SIZE", 500)
    servers = []

    def serve(handler):
        server = ThreadingHTTPServer(("127.0.0.1", 0), partial(handler, directory=tmp_path))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        servers.append(server)
        return f"http://127.0.0.1:{server.server_port}"

    yield serve
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.mark.parametrize("handler", [Files, Ranges])
def test_urls_give_the_steps_of_the_files(folder, serve, handler, cache):
    url = serve(handler)
    write("data/valid.jsonl.gz", ["held out"])
    (folder / "README.md").write_text("About the data.")
    expected = list(map(windows, loader_of(folder)))
    for pattern in ("data/", "data/part-*"):
        assert list(map(windows, loader_of(f"{url}/{pattern}"))) == expected
    assert text_of(stream_source(f"{url}/data/").prepare(BYTES, cache), "valid") == "held out"

    for number in (9, 10):
        Path(f"{number:02}.txt").write_text(f"text {number} " * 50_000)
    found = documents_in(loader_of(url + "/{09..10}.txt?key=1", seq_len=4096, shuffle_buffer=0))
    assert found == [f"text {number} " * 50_000 for number in (9, 10)]
    assert len(loader_of(url + "/09.txt?part={0..2}").rows.shards) == 3


def test_a_signed_url_is_sent_as_typed_and_a_gz_file_is_unpacked_once(serve):
    class Store(Files):
        def send_head(self):
            return super().send_head() if self.path.endswith("?s=a%2Fb") else self.send_error(403)

        def end_headers(self):
            self.send_header("Content-Encoding", "gzip")
            super().end_headers()

    write("data/a.jsonl.gz", ["signed " * 9])
    assert documents_in(loader_of(f"{serve(Store)}/data/a.jsonl.gz?s=a%2Fb")) == ["signed " * 9]


def test_a_missing_or_broken_url_is_named_without_its_secrets(folder, serve):
    url = serve(Files).replace("//", "//me:secret@")
    with pytest.raises(UserError, match=r"//127.0.0.1:\d+/gone.txt cannot be read .404") as caught:
        loader_of(f"{url}/gone.txt?signature=secret")
    with pytest.raises(UserError, match="is a web page"):
        loader_of(f"{serve(Files)}/data")
    assert "secret" not in str(caught.value)
    with pytest.raises(UserError, match=r"part-0\.jsonl cannot be read"):
        loader_of(f"{serve(CutsShort)}/data/part-0.jsonl")
