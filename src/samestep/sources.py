"""From the `data` group to its source: one, or a mixture of several that are each ordinary."""

import copy
import difflib
from collections.abc import Sized
from pathlib import Path
from typing import Any

import yaml

from samestep import config
from samestep.config import Tree
from samestep.data import samplers
from samestep.data.contracts import Data, MixableSource
from samestep.data.mixing import about
from samestep.data.remote import is_url, shown
from samestep.data.sources.mix import Member
from samestep.errors import UserError
from samestep.keys import SPLIT_KEYS

_MIX = "samestep.data.sources.mix.MixSource"
_STREAM = "samestep.data.sources.lm_stream.StreamSource"
_FILES = ("data.path", *SPLIT_KEYS)
_OF_A_MEMBER = ("weight", "sampler", "only")
_OWN_VOCABULARY = ("data.vocabulary", "data.source_tokenizer")
_SAMPLE = {"paraphrases": "in_batch", "scored": "cosent", "labelled": "labels"}


def is_mixture(tree: Tree) -> bool:
    return config.get(tree, "data._target_") == _MIX


def expand(tree: Tree, conf_dir: Path) -> None:
    """Give a mixture its sample if it has no sources, and the one objective of them all."""
    if not is_mixture(tree):
        return
    data = tree["data"]
    given = data["sources"] or {}
    if given.keys() <= _SAMPLE.keys() and not any(
        config.get(given, f"{n}._target_") for n in given
    ):
        if data["path"] is not None:
            raise UserError("data=mix has no sources; list them as conf/experiment/mix.yaml does.")
        pairs = yaml.safe_load((conf_dir / "data/pairs.yaml").read_bytes())
        data["sources"] = {
            n: pairs | {"loss": loss} | given.get(n, {}) for n, loss in _SAMPLE.items()
        }
    objectives = {}
    for name, source in data["sources"].items():
        if not isinstance(source, dict) or not {"_target_", "objective"} <= source.keys():
            raise UserError(
                f"data.sources.{name} is of no kind; check its name, or add to the defaults list "
                f"a line such as `- /data@data.sources.{name}: lm_window`."
            )
        objectives[name] = source.pop("objective") | data["objective"]
    (first, data["objective"]), *others = objectives.items()
    for name, objective in others:
        if objective != data["objective"]:
            raise UserError(
                f"The sources {first} and {name} differ in their task or its options; "
                "mix sources of one task, and set its options in data.objective."
            )


def own_trees(tree: Tree) -> dict[str, Tree]:
    """For each source of a mixture, the configuration of a run on it alone."""
    trees = {}
    for name, keys in tree["data"]["sources"].items() if is_mixture(tree) else ():
        data = {key: value for key, value in keys.items() if key not in _OF_A_MEMBER}
        trees[name] = own = tree | {"data": data | {"objective": tree["data"]["objective"]}}
        if (folder := tree["data"]["path"]) is not None:
            with about(name):
                config.make_paths_absolute(own, folder)
    return trees


def check(tree: Tree) -> None:
    """`config.check`, for each source too."""
    config.check(tree)
    trees = own_trees(tree)
    named = [name for name, own in trees.items() if any(config.get(own, k) for k in _FILES)]
    for name, own in trees.items():
        with about(name):
            for key in own["data"]:
                if meant := difflib.get_close_matches(key, _OF_A_MEMBER, n=1, cutoff=0.7):
                    raise config.unknown_key(f"data.{key}", [f"data.{meant[0]}"])
            config.check(own)
            if not isinstance(config.instantiate(own, "data"), MixableSource):
                raise UserError("it cannot be mixed; use lm_window, lm_stream, seq2seq or pairs.")
            if name not in named and (named or tree["data"]["path"]):
                raise UserError("it names no file; add data.path.")
            if any(config.get(own, key) not in (None, "joint") for key in _OWN_VOCABULARY):
                raise UserError(
                    f"all share one tokenizer; leave out {' and '.join(_OWN_VOCABULARY)}."
                )
            _refuse_urls(own)
    if trees:
        source(tree)
    else:
        _refuse_urls(tree)


def _refuse_urls(tree: Tree) -> None:
    for key in _FILES:
        if is_url(url := str(config.get(tree, key))) and not _is_stream(tree):
            raise UserError(f"{key}={shown(url)} is a URL; download it, or use data=lm_stream.")


def _is_stream(tree: Tree) -> bool:
    return config.get(tree, "data._target_") == _STREAM


def _streams(tree: Tree) -> list[str]:
    """The names of those that are trained on."""
    trained = source(tree).trained if is_mixture(tree) else ()
    trees = {name: own for name, own in own_trees(tree).items() if name in trained}
    return [name for name, own in (trees or {"": tree}).items() if _is_stream(own)]


def refuse_a_sampler_for_a_stream(tree: Tree) -> None:
    if not (streams := _streams(tree)):
        return
    if is_mixture(tree):
        mixture = source(tree)
        if mixture.strategy not in (None, "weighted") or not mixture.sources[streams[0]].weight:
            raise UserError(
                f"The stream {streams[0]} has no known length to share the steps by; "
                "give each source a weight, and leave out data.strategy."
            )
        ordered = all(mixture.sources[name].sampler in (None, "sequential") for name in streams)
    else:
        kind = config.get(tree, "sampler._target_")
        ordered = kind in (None, f"{samplers.__name__}.Sequential")
        if config.get(tree, "loader.max_tokens"):
            raise UserError(
                "A stream's windows are all equally long; set loader.batch_size instead."
            )
    if not ordered:
        raise UserError(
            "That sampler needs random access, but a stream is read from the front; "
            "leave it out, since data.shuffle_buffer does the shuffling."
        )


def refuse_a_stream_without_end(tree: Tree) -> None:
    if _streams(tree):
        is_sample = not (is_mixture(tree) or any(config.get(tree, key) for key in _FILES))
        _refuse_no_end(tree, has_own_end=is_sample)


def refuse_an_iterable_without_end(tree: Tree, data: Data) -> None:
    """Only once it is built does a data set of the user's show that it is an iterable."""
    if config.get(tree, "data._target_") == config.CUSTOM and not isinstance(
        data.splits["train"], Sized
    ):
        _refuse_no_end(tree, has_own_end=False)


def _refuse_no_end(tree: Tree, has_own_end: bool) -> None:
    steps, epochs, minutes = (config.get(tree, key) for key in config.LIMITS)
    if steps is None and minutes is None and (epochs or not has_own_end):
        raise UserError(
            "A stream's length is unknown, so the run and its schedule have no end; "
            "add trainer.max_steps or trainer.max_minutes."
        )
    if epochs and (is_mixture(tree) or epochs % 1):
        raise UserError(
            "trainer.max_epochs counts only whole passes of a single stream; leave it out."
        )


def source(tree: Tree) -> Any:
    """The `Source`."""
    found = config.instantiate(tree, "data")
    members = {}
    for name, own in own_trees(tree).items():
        keys = {key: tree["data"]["sources"][name].get(key) for key in _OF_A_MEMBER}
        with about(name):
            keys["source"] = config.instantiate(own, "data")
            members[name] = config.parse(Member, keys, "data.")
    return found.model_copy(update={"sources": members}) if members else found


def sampler(tree: Tree) -> Any:
    """The `Sampler` or, for a mixture, that of each source."""
    shared = config.instantiate(tree, "sampler")
    if not is_mixture(tree):
        return shared
    chosen, trees = {}, own_trees(tree)
    for name, member in source(tree).trained.items():
        chosen[name] = samplers.BY_NAME[member.sampler]() if member.sampler else shared
        counts_rows = member.sampler not in (None, "token_budget") and not _is_stream(trees[name])
        if counts_rows and config.get(tree, "loader.batch_size") is None:
            raise UserError(f"data.sources.{name}.sampler counts rows; add loader.batch_size.")
    return chosen


def as_one_source(tree: Tree, name: str | None) -> Tree:
    """For reading an input as a mixture's source does: the named one, or else the first."""
    trees = own_trees(tree)
    if name is None and len({config.get(own, "data.prefix") for own in trees.values()}) > 1:
        raise UserError(f"The sources have different prefixes; add source= one of {list(trees)}.")
    if name is not None and name not in trees:
        raise UserError(f"This run has no source {name}; its mixture has {list(trees) or 'none'}.")
    return copy.deepcopy(trees[name or next(iter(trees))]) if trees else tree


def first_source(tree: Tree) -> Any:
    """The `Source`, or one of a mixture's. All of those can do the same."""
    return config.instantiate(next(iter(own_trees(tree).values()), tree), "data")
