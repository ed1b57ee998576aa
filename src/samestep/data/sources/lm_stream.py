"""`data=lm_stream`: running text that is too large to tokenise first, read shard by shard."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import NonNegativeInt

from samestep.data import shards, text
from samestep.data.cache import Cache, Facts
from samestep.data.contracts import SPLITS, Data, size_note
from samestep.data.corpus import TextCorpus, TrainingText
from samestep.data.decoding import COMPRESSED
from samestep.data.files import describe, format_of
from samestep.data.fingerprint import digest, get_entry_id
from samestep.data.remote import File, Remote
from samestep.data.samples.python_docs import sample_shards
from samestep.data.sources.running_text import RunningText, recipe
from samestep.data.sources.splits import HELD_OUT
from samestep.data.stream import Stream
from samestep.data.token_ids import FORMATS as ID_FORMATS
from samestep.data.tokenizer import Tokenizers, one_tokenizer
from samestep.data.windows import TiledWindows
from samestep.errors import UserError
from samestep.settings import TokenizerSettings

_BYTES_A_TOKEN, _PACKED_BYTES_A_TOKEN = 4, 1.5  # roughly, to choose a model
_SAMPLE_STEPS = 400


class _Survey(NamedTuple):
    files: dict[str, list[File]]
    sizes: list[int | None]  # of the training shards
    held_out: list[int]  # the characters at the start of each
    corpora: dict[str, TextCorpus]  # of "train", only a sample
    notes: list[str]


class StreamSource(RunningText):
    """The keys of conf/data/lm_stream.yaml."""

    shuffle_buffer: NonNegativeInt

    def prepare(self, tokenizer: TokenizerSettings | Tokenizers, cache: Cache) -> Data:
        files, sizes, held_out, corpora, notes = self._survey(cache)
        tokenizer = corpora.pop("train").training_text().tokenizer(tokenizer, cache)
        train = files["train"]
        tokens = int(sum(map(_tokens_in, train, sizes, strict=True)))
        how = self.text, self.encoding, tokenizer, self.seq_len, self.shuffle_buffer
        splits: dict[str, Any] = {"train": Stream(train, held_out, *how, tokens)}
        notes.append(
            f"train {sum(filter(None, sizes)):>13,} bytes   {describe(train)}, as a stream"
        )
        entries = {}
        for name, corpus in corpora.items():
            rows = splits[name] = self._tiles(name, corpus, tokenizer)
            entries[name] = get_entry_id(rows.stream.path.parent)
            where = describe(files[name]) if name in files else "held out from the starts of shards"
            notes.append(size_note(name, rows.tokens, "token", where, width=13))
        notes.append(f"Vocabulary of {tokenizer.vocab_size:,}, windows of {self.seq_len}.")
        length = {"trainer.max_steps": _SAMPLE_STEPS} if self.runs_the_sample else {}
        return Data(
            splits=splits,
            tokenizer=tokenizer,
            task_args={"vocab_size": tokenizer.vocab_size, "context": self.seq_len},
            recipe=recipe([splits["train"]]) | length,
            fingerprint=digest([sizes, held_out, entries, sorted(cache.hashes.values())]),
            files={Path(f.name): digest([f.name, n]) for f, n in zip(train, sizes, strict=True)},
            notes=notes,
        )

    def training_text(self, cache: Cache) -> TrainingText:
        return self._survey(cache).corpora["train"].training_text()

    def prepare_input(self, path: Path, tokenizer: Tokenizers | None, cache: Cache) -> TiledWindows:
        files, source = self._input(path, text.FORMATS)
        corpus = TextCorpus.read(files, source.text, self.encoding, cache)
        return self._tiles("input", corpus, one_tokenizer(tokenizer))

    def _survey(self, cache: Cache) -> _Survey:
        files, notes = self._files(cache)
        train = files["train"]
        if ids := [file for file in train if format_of(file) in ID_FORMATS]:
            raise UserError(f"{ids[0]} holds token ids, which need no stream; use data=lm_window.")
        versions = shards.sizes_and_versions(train)
        shares = {s: share or HELD_OUT for s, share in self.shares_to_hold_out(files).items()}
        if sum(shares.values()) >= 1:
            raise UserError("data.valid_fraction and data.test_fraction leave nothing to train on.")

        def write(folder: Path) -> Facts:
            return shards.write_heads(
                folder, train, lambda f: text.read_pieces([f], self.text, self.encoding), shares
            )

        key = [list(map(repr, train)), versions, self.text, self.encoding, shares]
        folder, facts = cache.entry("heads", key, write)
        corpora = {}
        for split in SPLITS:
            if facts["characters"].get(split):
                corpora[split] = TextCorpus.read([folder / f"{split}.jsonl"], None, "utf-8", cache)
            elif split in files:
                local = _on_this_machine(files[split], cache)
                corpora[split] = TextCorpus.read(local, self.text, self.encoding, cache)
        return _Survey(files, [size for size, _ in versions], facts["held_out"], corpora, notes)

    def _files(self, cache: Cache) -> tuple[dict[str, list[File]], list[str]]:
        if self.runs_the_sample:
            note = (
                "Using the built-in sample, Python's reference. For your shards: data.path=FOLDER"
            )
            return {"train": list(sample_shards(cache))}, [note]
        return shards.find_shards(self.path, self.named)


def _tokens_in(file: File, size: int | None) -> float:
    packed = file.name.lower().endswith((*COMPRESSED, ".parquet"))
    return (10**9 if size is None else size) / (_PACKED_BYTES_A_TOKEN if packed else _BYTES_A_TOKEN)


def _on_this_machine(files: Sequence[File], cache: Cache) -> list[Path]:
    def copied(file: Remote) -> Path:
        def write(folder: Path) -> Facts:
            file.copy_to(folder / file.name)
            return {}

        return cache.entry("copy", [file.url, file.size_and_version()], write)[0] / file.name

    return [copied(file) if isinstance(file, Remote) else file for file in files]
