"""The `samestep` command."""

import os
import sys
from importlib import import_module
from pathlib import Path

from samestep import __version__, help, installed, process
from samestep.distributed.signals import TrainingInterrupted
from samestep.errors import UserError


def main(arguments: list[str] | None = None, conf_dir: Path | None = None) -> None:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    process.set_up()
    try:
        _dispatch(command, rest, conf_dir or installed.conf_dir())
    except KeyboardInterrupt:
        sys.exit(130)
    except TrainingInterrupted as stop:
        sys.exit(128 + stop.signal)
    except BrokenPipeError:  # as in `samestep evaluate run=DIR | head`
        os._exit(141)
    except Exception as error:
        process.fail(error)


def _dispatch(command: str, arguments: list[str], conf_dir: Path) -> None:
    if command in ("-h", "--help"):
        print(help.USAGE)
    elif command == "--version":
        print(f"samestep {__version__}")
    elif command not in help.COMMANDS:
        raise UserError(f"There is no command {command!r}; samestep --help lists them.")
    elif "-h" in arguments or "--help" in arguments:
        print(help.of(command, conf_dir))
    elif command in ("train", "prepare"):
        with process.importing():
            from samestep import hydra_app
        hydra_app.run(command, arguments, conf_dir)
    elif command == "inspect":
        with process.importing():
            from samestep.commands import inspect
            from samestep.hydra_compose import compose_job
        inspect.main(arguments, lambda typed: compose_job(typed, conf_dir))
    else:
        with process.importing():
            from samestep.keys import as_values

            module = import_module(f"samestep.commands.{command}")
        module.main(as_values(arguments))
