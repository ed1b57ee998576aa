"""From overrides to a `Job`: inside a Hydra application, or with none."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.plugins.config_source import ConfigSource
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from samestep import config, defaults, overrides, sources
from samestep.commands.job import Job
from samestep.commands.start import find_start
from samestep.config import Tree
from samestep.errors import UserError
from samestep.hydra_errors import FAULTS, OVERLAYS, in_our_words
from samestep.settings import Resuming

# Hydra misses `# @package` after the byte order mark that Windows editors write.
_read_header = ConfigSource._get_header_dict
ConfigSource._get_header_dict = staticmethod(  # type: ignore[method-assign]
    lambda config_text: _read_header(config_text.removeprefix("\ufeff"))
)


def compose_job(arguments: Sequence[str], conf_dir: Path) -> Job:
    """For one run, from the arguments of `samestep train`."""
    typed, folder = overrides.split_config_dir(arguments)
    if flag := next((each for each in typed if each.startswith("-")), None):
        raise UserError(f"{flag} is only for samestep train; leave it out.")
    search = [f"hydra.searchpath=[{overrides.quote(f'file://{folder}')}]"] if folder else []
    with _own_hydra(conf_dir):
        try:
            whole = hydra.compose("config", overrides.for_hydra(typed, search), True)
        except FAULTS as error:
            raise in_our_words(error, conf_dir, folder) from error
        with open_dict(whole):
            state = whole.pop("hydra")
        return job_of(*resolved(whole, conf_dir), state, conf_dir)


def resolved(composed: DictConfig, conf_dir: Path) -> tuple[Tree, Resuming]:
    try:
        tree = cast(Tree, OmegaConf.to_container(composed, resolve=True, throw_on_missing=True))
    except OmegaConfBaseException as error:
        raise in_our_words(error, conf_dir) from error
    if group := next((name for name in OVERLAYS if name in tree), None):
        raise UserError(
            f"That {group} file lacks its header; make `# @package _global_` its line 1."
        )
    return tree, config.parse(Resuming, {key: tree.pop(key) for key in Resuming.model_fields})


def job_of(tree: Tree, how: Resuming, state: Any, conf_dir: Path) -> Job:
    """`state` is Hydra's own part of the configuration."""
    typed = overrides.typed_values(state.overrides.task)
    sources.expand(tree, conf_dir)
    defaults.prefer_typed(tree, typed, conf_dir)
    earlier_run = how.resume is not None or tree["init_from"] is not None
    start = find_start(tree, how, _chosen(tree, typed, conf_dir) if earlier_run else {})
    folders = [s.path for s in state.runtime.config_sources if "command-line" in s.provider]
    config.find_code_dir(start.tree, [*folders, str(Path.cwd())])
    return Job(start, typed, state.runtime.choices.get("optim"), conf_dir)


def _chosen(tree: Tree, typed: dict[str, str], conf_dir: Path) -> dict[str, Any]:
    """The values that the user set: by their keys, or through an option such as `optim=adamw`."""
    values = config.flatten(tree)
    keys = set(typed)
    if groups := [key for key in typed if (conf_dir / key).is_dir()]:
        usual = config.flatten(cast(Tree, OmegaConf.to_container(hydra.compose("config"))))
        keys |= {key for key in values if key != "run_dir" and values[key] != usual.get(key)}
        for file in (conf_dir / group / f"{typed[group]}.yaml" for group in groups):
            if file.is_file():
                keys |= {k for k, v in defaults.option_values(file).items() if v is not None}
    return {key: value for key, value in values.items() if key in keys}


@contextmanager
def _own_hydra(conf_dir: Path) -> Iterator[None]:
    """Hydra is global, and the caller may be a Hydra application itself."""
    theirs = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_dir(str(conf_dir), version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = theirs
