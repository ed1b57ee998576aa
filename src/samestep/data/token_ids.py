"""Token ids that were made elsewhere: `.npy` files, or raw `.bin` files as nanoGPT writes them."""

import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

import numpy as np

from samestep.data import vocabularies
from samestep.data.cache import Cache, Facts
from samestep.data.files import contents, describe, format_of
from samestep.data.store import TokenFile
from samestep.data.tokenizer import Tokenizer, Tokenizers
from samestep.errors import UserError

FORMATS = (".npy", ".bin")
_CHUNK = 1 << 20


@dataclass(frozen=True)
class IdCorpus:
    """Ids `start` to `stop` of those in `files`."""

    files: list[Path]
    bin_dtype: str
    vocab_size: int
    cache: Cache
    start: int = 0
    stop: int = 0

    @classmethod
    def read(cls, files: list[Path], bin_dtype: str, vocab_size: int, cache: Cache) -> IdCorpus:
        corpus = cls(files, bin_dtype, vocab_size, cache)
        if not (count := sum(len(_map(file, bin_dtype)) for file in files)):
            raise UserError(f"There are no ids in {describe(files)}; name a file that has some.")
        return replace(corpus, stop=count)

    def __len__(self) -> int:
        return self.stop - self.start

    def tokenise(self, tokenizer: Tokenizer | None, count_bytes: bool) -> tuple[TokenFile, int]:
        """The stream, primer first, and the size of its text in UTF-8 bytes, or else 0."""

        def build(folder: Path) -> Facts:
            stream = TokenFile(folder / "ids", self.vocab_size)
            stream.write(self._chunks(tokenizer.primer_id if tokenizer else 0))
            if tokenizer and count_bytes:
                return {"bytes": len(tokenizer.decode(stream.ids[1:].tolist()).encode())}
            return {"bytes": 0}

        options = [self.bin_dtype, self.vocab_size, self.start, self.stop, count_bytes]
        key = [contents(self.files, self.cache), options, tokenizer and tokenizer.json]
        folder, facts = self.cache.entry("tokens", key, build)
        return TokenFile(folder / "ids", self.vocab_size), facts["bytes"]

    def _chunks(self, primer: int) -> Iterator[np.ndarray]:
        yield np.array([primer])
        position = 0
        for file in self.files:
            ids = _map(file, self.bin_dtype)
            wanted = ids[max(0, self.start - position) : max(0, self.stop - position)]
            position += len(ids)
            for start in range(0, len(wanted), _CHUNK):
                chunk = wanted[start : start + _CHUNK]
                if len(strays := chunk[(chunk < 0) | (chunk >= self.vocab_size)]):
                    raise UserError(
                        f"{file} holds the id {strays[0]}, outside a vocabulary of "
                        f"{self.vocab_size}; check the vocabulary and data.bin_dtype."
                    )
                yield chunk


def tokenizer_beside(file: Path) -> Tokenizer | None:
    """The characters of the `meta.pkl` that nanoGPT writes next to its ids, if there is one."""
    meta = file.with_name("meta.pkl")
    if not meta.is_file():
        return None
    try:
        with meta.open("rb") as stream:
            characters = _PlainData(stream).load()["itos"]
        return vocabularies.from_characters([characters[i] for i in range(len(characters))])
    except (pickle.UnpicklingError, EOFError, LookupError, TypeError) as error:
        raise UserError(
            f"{meta} is not a plain table of characters ({error}); "
            "name the vocabulary with tokenizer=pretrained or data.vocab_size."
        ) from error


def refuse_other_vocabulary(files: Iterable[Path], tokenizer: Tokenizers) -> None:
    for file in files:
        own = tokenizer_beside(file) if format_of(file) in FORMATS else None
        if own and own.files != tokenizer.files:
            raise UserError(
                f"The ids of {file} stand for other characters than the model's; give it the text."
            )


class _PlainData(pickle.Unpickler):
    """Reads numbers, strings and containers. Anything else in a pickle can run code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it calls {module}.{name}")


def _map(file: Path, bin_dtype: str) -> np.ndarray:
    try:
        if format_of(file) != file.suffix.lower():
            raise ValueError("it is compressed")
        if format_of(file) == ".bin":
            return np.memmap(file, bin_dtype, mode="r")
        ids: np.ndarray = np.load(file, mmap_mode="r")
        if ids.ndim != 1 or ids.dtype.kind not in "iu":
            raise ValueError(f"it holds {ids.dtype} of shape {ids.shape}")
        return ids
    except (ValueError, EOFError) as error:
        raise UserError(
            f"{file} cannot be read as token ids ({error}); it must be one flat array of integers."
        ) from error
