"""From `data.path` and the split keys to the files of each split."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from samestep.data.cache import Cache, is_entry
from samestep.data.decoding import COMPRESSED
from samestep.data.remote import File
from samestep.errors import UserError
from samestep.terminal import plural

_SPLIT_OF = {"train": "train", "test": "test"} | dict.fromkeys(
    ("valid", "validation", "val", "dev"), "valid"
)
_SPLIT_WORD = re.compile(rf"(?<![^\W\d_])({'|'.join(_SPLIT_OF)})(?![^\W\d_])")
_CAMPAIGN = re.compile(r"(test|tst|dev)\d{4}")  # newstest2014
_NUMBERING = re.compile(r"\d+-of-\d+.*|[\d._ -]")
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)(\.|$)|meta\.pkl$", re.IGNORECASE)


def format_of(path: File) -> str:
    """The suffix that says what a file holds: `.jsonl` for `News.JSONL.gz`."""
    return without_compression(Path(path.name)).suffix.lower()


def ends_in(path: Path, ending: str) -> bool:
    """`.de.txt` ends both `Train.DE.txt.gz` and `de.txt`. "" ends a name with no suffix."""
    name = f".{without_compression(path).name}".lower()
    return name.endswith(ending.lower()) if ending else not format_of(path)


def find_splits(
    path: str | None,
    named: dict[str, str],
    formats: tuple[str, ...],
    cache: Cache,
    read_with: Callable[[Path], list[Path]] = lambda file: [file],
    strict: bool = False,
) -> tuple[dict[str, list[Path]], list[str]]:
    """The files of "train" and of each other split that has its own, and notes for the log.

    `named` holds what was given as data.train, data.valid and data.test. Without data.train, the
    training files are those of `path` that no other split claims, by its key or by their names.
    A folder gives its files of these `formats`, and `read_with` all that belongs to one of them.
    `strict` is for data that comes with its test sets, under any names: none may be trained on.
    """
    base = Path(path) if path and Path(path).is_dir() else Path()
    splits = {key: expand(base / name, f"data.{key}", formats)[0] for key, name in named.items()}
    notes = []
    if "train" not in splits:
        files, others = expand(Path(path := training_path(path, named)), "data.path", formats)
        claimed = list(splits.values())
        for split, found in split_by_name(files, strict).items():
            if free := not_among(found, claimed, Path.resolve):
                splits.setdefault(split, free)
        if "train" not in splits:
            raise only_held_out(path)
        read = (read_with(first) for found in splits.values() for first in found)
        notes = unread_note(files + others, read, lambda f: without_compression(f.resolve()))
        if len(files) > 1 and (odd := [file for file in splits["train"] if _sounds_held_out(file)]):
            if strict:
                raise UserError(
                    f"{odd[0]} is named like held-out data; say what to train on with data.train, "
                    "which may be a glob."
                )
            notes.append(f"Trained on, despite the name: {describe(odd)}.")
    elif path and not Path(path).is_dir():
        raise UserError("data.train and data.path both name training files; leave one out.")
    return splits, notes + _drop_copies(
        splits, lambda file: " ".join(map(cache.content_hash, read_with(file)))
    )


def training_path(path: str | None, named: Mapping[str, str]) -> str:
    """`data.path`, which is needed where `data.train` is not among the `named`."""
    if path is None:
        raise UserError(f"data.{min(named)} is set, but no training text is; add data.path.")
    return path


def only_held_out(path: str) -> UserError:
    return UserError(f"data.path={path} holds only held-out files; add training text.")


def not_among[F: File](
    files: list[F], groups: Iterable[list[F]], place: Callable[[F], Path]
) -> list[F]:
    """The files that are in none of the groups. Two with the same `place` are one."""
    taken = {place(file) for group in groups for file in group}
    return [file for file in files if place(file) not in taken]


def unread_note[F: File](
    files: list[F], read: Iterable[list[F]], place: Callable[[F], Path]
) -> list[str]:
    if unread := not_among(files, read, place):
        return [f"Not read: {describe(unread)}. data.train or a glob chooses files."]
    return []


def _drop_copies(splits: dict[str, list[Path]], content: Callable[[Path], str]) -> list[str]:
    """Keep one of each training file, since a copy would put its text among the held-out text."""
    notes = []
    originals: dict[str, Path] = {}
    for file in splits["train"]:
        originals.setdefault(content(file), file)
    if copies := len(splits["train"]) - len(originals):
        repeat = plural(copies, "repeats another", "repeat others")
        notes.append(f"Not read: {copies:,} of the training files, which {repeat}.")
    splits["train"] = list(originals.values())
    for split in splits.keys() - {"train"}:
        for file in splits[split]:
            if content(file) in originals:
                raise UserError(
                    f"The text of {file} is in both data.train and data.{split}; "
                    "give each its own files."
                )
    return notes


def contents(files: list[Path], cache: Cache) -> list[tuple[str, str]]:
    """All that a cache key needs of some files: how each is read, and what it holds."""
    return [(format_of(file), cache.content_hash(file)) for file in files]


def expand(pattern: Path, key: str, formats: tuple[str, ...]) -> tuple[list[Path], list[Path]]:
    """The sorted files that a file name, folder or glob stands for, and those it passes over."""
    if pattern.is_file():
        return [pattern], []
    if pattern.is_dir():
        found = _matches(pattern, "**/*")
        if wanted := data_among(found, formats):
            others = set(found) - set(wanted)
            return wanted, sorted(file for file in others if not _ABOUT_THE_DATA.match(file.name))
        raise UserError(
            f"{key}={pattern} holds no {', '.join(filter(None, formats))} files; "
            f"name others with a glob, such as '{key}={pattern / '*.py'}'."
        )
    # Brackets in the name of a folder that exists are not a pattern.
    root = next(parent for parent in pattern.parents if parent.is_dir())
    if found := _matches(root, str(pattern.relative_to(root))):
        return found, []
    raise UserError(f"{key}={pattern} matches no file or folder; check the path.")


def data_among(files: list[Path], formats: tuple[str, ...]) -> list[Path]:
    """Those of a folder's files that it gives."""
    files = [file for file in files if not _ABOUT_THE_DATA.match(file.name)]
    return [file for file in files if any(ends_in(file, end) for end in formats)]


def existing(path: Path) -> Path | None:
    """The file of that name in any case, compressed or not."""
    files = path.parent.iterdir() if path.parent.is_dir() else ()
    found = [file for file in files if without_compression(file).name.lower() == path.name.lower()]
    return min(found, key=lambda file: (file.name != path.name, len(file.name)), default=None)


def describe(files: Sequence[File]) -> str:
    return str(files[0]) + (f" and {len(files) - 1:,} more" if len(files) > 1 else "")


def _matches(root: Path, pattern: str) -> list[Path]:
    paths = (root / name for name in glob.iglob(pattern, root_dir=root, recursive=True))
    files = sorted(path for path in paths if path.is_file())
    folders = {
        folder for parent in {file.parent for file in files} for folder in (parent, *parent.parents)
    }
    ours = set(filter(_is_our_output, folders - {root, *root.parents}))
    return [file for file in files if ours.isdisjoint(file.parents)] if ours else files


def _is_our_output(folder: Path) -> bool:
    """A run, a sweep or a cache entry among the data would change the data by being written."""
    is_run = (folder / "config.yaml").exists() and (folder / "train.log").exists()
    return is_run or (folder / "multirun.yaml").exists() or is_entry(folder)


def without_compression(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in COMPRESSED else path


def _sounds_held_out(file: Path) -> bool:
    name = file.name.lower()
    return bool(set(_SPLIT_WORD.findall(name)) - {"train"} or _CAMPAIGN.search(name))


def split_by_name(files: list[Path], strict: bool) -> dict[str, list[Path]]:
    """Keep valid.txt and test/part1.txt out of training, and wiki.test beside wiki.train.

    A longer name counts only beside its twin, so acid-test.txt is an ordinary file.
    """
    root = Path(os.path.commonpath([file.parent for file in files]))
    marks = {file: mark for file in files if (mark := _mark(file.relative_to(root)))}
    training = {rest for split, rest in marks.values() if split == "train"}
    held = {
        file: (split, rest)
        for file, (split, rest) in marks.items()
        if split != "train" and (not rest or rest in training)
    }
    twins = {("train", rest) for _, rest in held.values()}
    train = [file for file in marks if marks[file] in twins]
    if strict and not train:
        train = [file for file in marks if marks[file][0] == "train"]
    splits = {"train": train or [file for file in files if file not in held]}
    if not splits["train"]:
        return {"train": files}
    for file, (split, _) in held.items():
        splits.setdefault(split, []).append(file)
    return splits


def _mark(name: Path) -> tuple[str, str] | None:
    """The split that a folder or file in `name` is called after, and the rest of that name."""
    for part in map(str.lower, without_compression(name).parts):
        if word := _SPLIT_WORD.search(part):
            after = os.path.splitext(f"_{part[word.end() :]}")[0]
            return _SPLIT_OF[word[1]], _NUMBERING.sub("", part[: word.start()] + after)
    return None
