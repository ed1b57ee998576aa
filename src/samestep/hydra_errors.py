"""Hydra's and OmegaConf's complaints, as sentences that say what to type."""

import re
from pathlib import Path

import yaml
from hydra.errors import HydraException, OverrideParseException
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from samestep import config, defaults
from samestep.errors import UserError
from samestep.settings import Resuming, RunSettings

OVERLAYS = ("experiment", "debug")
FAULTS = (HydraException, OmegaConfBaseException, ValueError, yaml.YAMLError)


def in_our_words(error: Exception, conf_dir: Path, own_dir: Path | None = None) -> UserError:
    """`own_dir` is the user's `--config-dir`."""
    message, folders = str(error), [conf_dir, *filter(None, [own_dir])]
    if isinstance(error, UnicodeDecodeError):  # which does not say of what
        for file in (file for folder in folders for file in folder.glob("*/*.yaml")):
            if error.object in file.read_bytes():
                return UserError(f"{file} is not UTF-8 text; save it as that.")
    if isinstance(error, yaml.MarkedYAMLError) and (mark := error.problem_mark):
        return UserError(
            f"{mark.name}, line {mark.line + 1} is not YAML ({error.problem}); mend it."
        )
    if isinstance(error, MissingMandatoryValue):
        return UserError(f"{error.full_key} has no value; add {error.full_key}=VALUE.")
    if found := re.match(r"Could not override '([^']+)'", message):
        owners: dict[str, list[str]] = {}
        for file in sorted(conf_dir.glob("*/*.yaml")):
            for key in defaults.option_values(file) if file.parent.name not in OVERLAYS else ():
                owners.setdefault(key, []).append(f"{file.parent.name}={file.stem}")
        if (key := found[1]) in owners:
            own = f"+{key}" if "objective" in key else key.replace(".", ".sources.NAME.", 1)
            mixed = f" A mixture takes {own}." if key.startswith("data.") else ""
            return UserError(
                f"{key} is a key of {' and '.join(owners[key])}; add that, or leave it out.{mixed}"
            )
        return config.unknown_key(key, [*owners, *RunSettings.model_fields, *Resuming.model_fields])
    if found := re.search(r"Could not find '(\w+)/([^']*)'", message):
        files = [file for folder in folders for file in (folder / found[1]).glob("*.*")]
        if odd := [file for file in files if file.stem == found[2]]:
            return UserError(f"Hydra does not see {odd[0]}; rename it to {found[2]}.yaml.")
        names = sorted({file.stem for file in files if file.suffix == ".yaml"})
        return UserError(f"There is no {found[1]}={found[2]}; choose from {', '.join(names)}.")
    if found := re.match(r"Ambiguous value for argument '(.*)'", message):
        return UserError(f"{found[1]} lists several values; add -m to run each of them.")
    if found := re.match(r"Error parsing override '(.*)'\nmissing EQUAL", message):
        return UserError(f"Cannot read {found[1]!r}; write key=value, and quote any spaces.")
    if isinstance(error, OverrideParseException):
        return UserError(
            f"{error.override!r} cannot be read; close its brackets, and quote its texts "
            """as in "data.labels=['é','b c']"."""
        )
    if message.startswith("No trials are completed"):  # from Optuna
        return UserError("No trial gave a validation score: all failed, or there is no such split.")
    cause = f" ({str(error.__cause__).splitlines()[0]})" if error.__cause__ else ""
    return UserError(f"The configuration cannot be read: {message.splitlines()[0]}{cause}")
