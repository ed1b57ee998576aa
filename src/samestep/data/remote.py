"""Files behind URLs, through fsspec."""

import io
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, cast
from urllib.parse import unquote, urlsplit

lazy import aiohttp
lazy import fsspec

from samestep.errors import UserError

_URL = re.compile(r"[a-z][a-z0-9+]+://", re.IGNORECASE)
_SECRETS = re.compile(r"(?<=://)[^/@]*@|\?.*")  # a password, or a signed query
_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
_VERSIONS = ("ETag", "etag", "Last-Modified", "LastModified", "mtime", "blob_id")
_PATIENCE = 120  # seconds of silence from a server


def is_url(name: str) -> bool:
    return bool(_URL.match(name))


def is_folder(name: str) -> bool:
    """A URL says so by its last character."""
    return name.endswith("/") if is_url(name) else os.path.isdir(name)


def shown(url: str) -> str:
    return _SECRETS.sub("", url)


@dataclass(frozen=True)
class Remote:
    """What the readers need of a `Path`."""

    url: str

    def __str__(self) -> str:
        return shown(self.url)

    @property
    def path(self) -> PurePosixPath:
        parts = urlsplit(self.url)
        return PurePosixPath("/", parts.netloc.rpartition("@")[2] + unquote(parts.path))

    @property
    def name(self) -> str:
        return self.path.name

    def size_and_version(self) -> tuple[int | None, list[str]]:
        with _reaching(self.url) as (system, path):
            facts = system.info(path)
        if facts.get("mimetype") == "text/html" and self.path.suffix not in (".html", ".htm"):
            raise UserError(f"{self} is a web page; name a file, or end a folder's URL with /.")
        return facts["size"], [str(facts[key]) for key in _VERSIONS if key in facts]

    @contextmanager
    def open(self, mode: str) -> Iterator[BinaryIO]:
        with _reaching(self.url) as (system, path):
            # Ranges keep no connection waiting while a run trains. Without them there is no choice.
            how = {} if _takes_ranges(system, path) else {"block_size": 0}
            with system.open(path, mode, **how) as file:
                yield cast(BinaryIO, io.BufferedReader(file, 1 << 18))

    def copy_to(self, path: Path) -> None:
        with self.open("rb") as file, path.open("wb") as copy:
            shutil.copyfileobj(file, copy)


File = Path | Remote


@contextmanager
def on_disk(file: File) -> Iterator[Path]:
    """For a reader that moves about in its file."""
    if isinstance(file, Path):
        yield file
        return
    with tempfile.TemporaryDirectory() as folder:
        file.copy_to(path := Path(folder, "copy"))
        yield path


def expand(url: str) -> list[Remote]:
    """The files that a URL stands for: by a range such as {00..15}, a `*`, or a final `/`."""
    if numbers := _RANGE.search(url):
        first, last = numbers.groups()
        names = (f"{number:0{len(first)}}" for number in range(int(first), int(last) + 1))
        return [file for name in names for file in expand(_RANGE.sub(name, url, count=1))]
    if "*" not in shown(url) and not url.endswith("/"):
        return [Remote(url)]
    with _reaching(url) as (system, path):
        found = system.glob(path if "*" in path else f"{path.rstrip('/')}/**", detail=True)
        names = (name for name, facts in sorted(found.items()) if facts["type"] == "file")
        return [Remote(name if is_url(name) else system.unstrip_protocol(name)) for name in names]


def _takes_ranges(system: Any, path: str) -> bool:
    try:
        with system.open(path, block_size=1, cache_type="none") as file:
            file.seek(1)
            file.read(1)
    except ValueError:
        return False
    return True


@contextmanager
def _reaching(url: str) -> Iterator[tuple[Any, str]]:
    """Its file system, and its path there."""
    # aiohttp's own limit is on a whole reply, which a run may read for hours.
    timeout = aiohttp.ClientTimeout(sock_connect=_PATIENCE, sock_read=_PATIENCE)
    # A server may call a .gz file's packing its own, and a signature covers the query as it is.
    client = {"timeout": timeout, "trust_env": True}
    client["auto_decompress"] = not urlsplit(url).path.lower().endswith(".gz")
    web = {"client_kwargs": client, "encoded": "%" in urlsplit(url).query}
    try:
        yield fsspec.url_to_fs(url, **web if url.lower().startswith("http") else {})
    except UserError, UnicodeError, MemoryError:
        raise
    except Exception as error:  # each kind of store has its own
        cause = error.__cause__ if isinstance(error, FileNotFoundError) else None
        reason = shown(str(cause or error)) or type(cause or error).__name__
        raise UserError(f"{shown(url)} cannot be read ({reason}); check the URL.") from error
