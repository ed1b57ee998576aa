"""Fit a tokenizer to training text. Each kind can spell any text, so none has an unknown token."""

from collections import Counter
from collections.abc import Callable, Iterable

import tokenizers
from tokenizers import Regex, decoders, models, pre_tokenizers, trainers

from samestep.data.tokenizer import END_OF_TEXT, Tokenizer

# A word with the space before it, a few digits, punctuation, or white space. Marks (\p{M}) are the
# vowels of many scripts. The bound keeps text without spaces from being one enormous word.
_WORD = r" ?[\p{L}\p{M}]{1,32}| ?\p{N}{1,3}| ?[^\s\p{L}\p{M}\p{N}]{1,32}|\s{1,32}(?!\S)|\s"
_BYTES = [chr(byte) if byte < 128 else f"<0x{byte:02X}>" for byte in range(256)]
_LARGEST_BY_DEFAULT, _RAREST_BY_DEFAULT = 8192, 24  # tokens; times that one is seen


def fit(kind: str, texts: Iterable[str], vocab_size: int | None) -> Tokenizer:
    """A tokenizer of at most `vocab_size` tokens: 256 bytes, an end token, and what it learns.

    Without a size, a token must be common enough for a model to learn it. So the vocabulary grows
    with the text, in any script.
    """
    rarest = _RAREST_BY_DEFAULT if vocab_size is None else 2
    backend = _KINDS[kind](texts, (vocab_size or _LARGEST_BY_DEFAULT) - 1, rarest)
    backend.add_special_tokens([END_OF_TEXT])
    return Tokenizer(backend)


def from_characters(characters: list[str]) -> Tokenizer:
    """The tokenizer in which id `i` is `characters[i]`, for ids that were made elsewhere."""
    return Tokenizer(_spelling(characters))


def _byte(texts: Iterable[str], size: int, rarest: int) -> tokenizers.Tokenizer:
    return _spelling(_BYTES)


def _char(texts: Iterable[str], size: int, rarest: int) -> tokenizers.Tokenizer:
    counts: Counter[str] = Counter()
    for text in texts:
        if not text.isascii():
            counts.update(text)
    return _spelling(_bytes_and_commonest(counts, size))


def _word(texts: Iterable[str], size: int, rarest: int) -> tokenizers.Tokenizer:
    splitter = _word_splitter()
    counts = Counter(word for text in texts for word, _ in splitter.pre_tokenize_str(text))
    # Rare words are spelt out, which teaches the model to spell new ones. So their characters
    # compete for a place.
    for word, count in list(counts.items()):
        if count < rarest:
            counts[word] -= count
            counts.update(word * count)
    backend = _spelling(_bytes_and_commonest(counts, size), whole_words=True)
    backend.pre_tokenizer = splitter
    return backend


def _bpe(texts: Iterable[str], size: int, rarest: int) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(models.BPE())
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([_word_splitter(), to_bytes])
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        min_frequency=rarest,
        initial_alphabet=to_bytes.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    return backend


def _word_splitter() -> pre_tokenizers.Split:
    return pre_tokenizers.Split(Regex(_WORD), behavior="isolated")


def _bytes_and_commonest(counts: Counter[str], size: int) -> list[str]:
    learnt = [token for token, _ in (+counts).most_common() if len(token.encode()) > 1]
    return (_BYTES + learnt)[:size]


def _spelling(tokens: list[str], whole_words: bool = False) -> tokenizers.Tokenizer:
    """Looks up characters, and the bytes of those it lacks; with `whole_words`, words first."""
    vocab = {token: number for number, token in enumerate(tokens)}
    model = models.BPE(vocab, [], byte_fallback=True, ignore_merges=whole_words)
    backend = tokenizers.Tokenizer(model)
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return backend


_KINDS: dict[str, Callable[[Iterable[str], int, int], tokenizers.Tokenizer]] = {
    "byte": _byte,
    "char": _char,
    "word": _word,
    "bpe": _bpe,
}
