"""Text to token ids and back, on top of the `tokenizers` library."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, NoReturn, overload

import numpy as np
import tokenizers

from samestep.errors import UserError

FILE, SOURCE_FILE = "tokenizer.json", "source_tokenizer.json"
END_OF_TEXT = "<|endoftext|>"
_END_NAMES = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
_UNKNOWN_NAMES = ("<unk>", "[UNK]", "<UNK>")


class Tokenizer:
    """Encodes text as it stands: nothing is added or cut, and no text becomes a control token."""

    def __init__(self, backend: tokenizers.Tokenizer, serialized: str | None = None) -> None:
        """Wrap `backend`. `serialized` is the JSON text it was parsed from, to keep as `json`."""
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = True
        self._backend = backend
        self.json = str(backend.to_str()) if serialized is None else serialized
        if isinstance(model := backend.model, tokenizers.models.BPE):
            model.dropout = None  # it draws from a generator that cannot be seeded
            if not (model.unk_token or model.byte_fallback or '"ByteLevel"' in self.json):
                model.unk_token = _UNKNOWN_NAMES[0]  # or it would drop the letters that it lacks

    @classmethod
    def load(cls, name: str | Path) -> Tokenizer:
        """From a tokenizer.json or its folder, a .txt of words, or a model on the hub."""
        path = Path(name) / FILE if Path(name).is_dir() else Path(name)
        with _failing_as(
            f"No tokenizer could be loaded from {name} (); set tokenizer.name to a {FILE}, or to "
            "a model on the hub that has one and that you may read."
        ):
            if path.suffix.lower() == ".txt":
                text = path.read_text(encoding="utf-8-sig")
                return cls.of_words(text.removesuffix("\n").split("\n"))
            is_file = path.suffix == ".json" or path.exists()
            read = (
                tokenizers.Tokenizer.from_file if is_file else tokenizers.Tokenizer.from_pretrained
            )
            if not (backend := read(str(path if is_file else name))).get_vocab_size():
                raise ValueError("its vocabulary is empty")
            return cls(backend)

    @classmethod
    def load_verbatim(cls, path: Path) -> Tokenizer:
        """Load a run's tokenizer file, and keep its exact text as `json`.

        That text is hashed into the data fingerprint. Serializing it again would change the last
        digits of a Unigram model's scores.
        """
        with _failing_as(f"{path} is damaged (); restore it from a copy."):
            return _from_json(path.read_bytes().decode())

    @classmethod
    def of_words(cls, words: list[str]) -> Tokenizer:
        """Id `i` is `words[i]`, and white space parts the words of a text."""
        vocab = {word: number for number, word in enumerate(words)}
        if len(vocab) < len(words):
            twice = next(word for number, word in enumerate(words) if vocab[word] != number)
            raise ValueError(f"it lists {twice!r} twice")
        unknown = next((name for name in _UNKNOWN_NAMES if name in vocab), _UNKNOWN_NAMES[0])
        backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, unknown))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        return cls(backend)

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_json, (self.json,)  # the backend's pickle lacks what `__init__` sets

    @property
    def files(self) -> dict[str, str]:
        """What a run folder keeps of it, by name."""
        return {FILE: self.json}

    def save(self, folder: Path) -> None:
        (folder / FILE).write_text(self.json, encoding="utf-8")

    def copy_of_backend(self) -> tokenizers.Tokenizer:
        return _from_json(self.json)._backend

    @cached_property
    def vocab_size(self) -> int:
        return int(max(self._backend.get_vocab().values())) + 1

    def token_to_id(self, token: str) -> int | None:
        return self._backend.token_to_id(token)

    def id_to_token(self, number: int) -> str | None:
        return self._backend.id_to_token(number)

    @cached_property
    def end_id(self) -> int | None:
        """The token that stands between documents, if there is one."""
        ids = map(self.token_to_id, _END_NAMES)
        return next((found for found in ids if found is not None), None)

    @cached_property
    def unknown_id(self) -> int | None:
        """The token for what it cannot spell, if there is one."""
        model = json.loads(self.json)["model"]
        name = model.get("unk_token")
        return self.token_to_id(name) if name else model.get("unk_id")

    @cached_property
    def primer_id(self) -> int:
        """What a model reads before the first token of a text: a line break, if there is one."""
        with suppress(UserError, IndexError):
            return int(self.encode("\n")[-1])
        return self.end_id or 0

    @overload
    def encode(self, texts: str) -> np.ndarray: ...  # type: ignore[overload-overlap]
    @overload
    def encode(self, texts: Sequence[str]) -> list[np.ndarray]: ...
    def encode(self, texts: Sequence[str]) -> np.ndarray | list[np.ndarray]:
        """The ids of one text, or of each of several, computed on all cores."""
        if isinstance(texts, str):
            return self.encode([texts])[0]
        with _failing_as(
            "The tokenizer cannot encode this text (); give its vocabulary a token for unknown "
            f"words, such as {_UNKNOWN_NAMES[0]}."
        ):
            encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, dtype=np.int64) for encoding in encodings]

    def __call__(self, *texts: object, **options: object) -> NoReturn:
        raise UserError(
            "This is samestep's tokenizer, not one of transformers; call its encode, "
            "or load an AutoTokenizer in your own code."
        )

    def marks_around(self, texts: int) -> list[list[int]] | None:
        """The ids that its own model expects before, between and after one text or two, if any."""
        with _failing_as("The tokenizer cannot put its marks around a text (); mend its file."):
            text = self.decode([self.vocab_size // 2])
            word = self._backend.encode(text, add_special_tokens=False)
            framed = self._backend.post_process(word, word if texts == 2 else None)
        marks: list[list[int]] = [[]]
        for is_mark, run in groupby(
            zip(framed.special_tokens_mask, framed.ids, strict=True), key=itemgetter(0)
        ):
            if is_mark:
                marks[-1] += [number for _, number in run]
            else:
                marks.append([])
        return marks if len(marks) == texts + 1 and any(marks) else None

    def decode(self, ids: Sequence[int], with_marks: bool = False) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=not with_marks))


def _from_json(text: str) -> Tokenizer:
    return Tokenizer(tokenizers.Tokenizer.from_str(text), serialized=text)


@contextmanager
def _failing_as(message: str) -> Iterator[None]:
    """The library raises plain `Exception`s, and where it panics, a `BaseException`."""
    try:
        yield
    except BaseException as error:
        if not (isinstance(error, Exception) or type(error).__name__ == "PanicException"):
            raise
        reason = str(error).partition("\n")[0]
        raise UserError(message.replace("()", f"({reason})")) from error


@dataclass(frozen=True)
class TokenizerPair:
    """Those of a source and a target. With a joint vocabulary they are one object."""

    source: Tokenizer
    target: Tokenizer

    @classmethod
    def of(cls, given: Tokenizers) -> TokenizerPair:
        return given if isinstance(given, TokenizerPair) else cls(given, given)

    @property
    def joint(self) -> bool:
        return self.source is self.target

    @property
    def files(self) -> dict[str, str]:
        return self.target.files | ({} if self.joint else {SOURCE_FILE: self.source.json})


Tokenizers = Tokenizer | TokenizerPair


def both_tokenizers(stored: Tokenizers | None) -> TokenizerPair:
    """An earlier run's, for a task that has a source and a target."""
    if stored is None:
        raise UserError(f"This run has lost its {FILE}; restore it.")
    return TokenizerPair.of(stored)


def one_tokenizer(stored: Tokenizers | None) -> Tokenizer:
    """An earlier run's, for a task that has only one."""
    if not (pair := both_tokenizers(stored)).joint:
        raise UserError("That run has a source and a target vocabulary; add data=seq2seq.")
    return pair.target


def end_of(tokenizer: Tokenizer) -> int:
    """The id that ends every row: the tokenizer's own, or else the one after its last."""
    return tokenizer.vocab_size if tokenizer.end_id is None else tokenizer.end_id


def id_count(tokenizer: Tokenizer) -> int:
    return max(tokenizer.vocab_size, end_of(tokenizer) + 1)
