"""The `pimm` command. Each module here is one subcommand, with `add_arguments(parser)` and `run(args)`.

Its docstring is its help. It imports torch inside `run` only, so that a mistyped flag is answered at once.
"""

import argparse
import os
import pkgutil
import signal
import sys
import time
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import Any, NoReturn

import pimm
from pimm.utils.errors import ConfigError, StorageError, format_error, suggest
from pimm.utils.logger import get_root_logger, printable, show
from pimm.utils.redaction import redact_command

_STYLE: dict[str, Any] = dict(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter)
_EXAMPLE = """To begin:
  pimm init my-project
  pimm train --config-file my-project/config.py --options save_path=run
  pimm report run
"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, printable(f"{self.prog}: {' '.join(redact_command(message.split(' ')))}\n"))


def commands() -> dict[str, ModuleType]:
    return {
        own.name.removesuffix("_"): import_module(f"{__name__}.{own.name}") for own in pkgutil.iter_modules(__path__)
    }


def summary_of(module: ModuleType) -> str:
    """The first line of a command's docstring, after the command's name."""
    text = (module.__doc__ or "").partition("\n")[0].partition(": ")[2]
    return text[:1].upper() + text[1:]


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command. Returns the exit status: 0 done, 2 a wrong command or config, 1 a failure, 128 + a signal."""
    words = list(sys.argv[1:] if argv is None else argv)
    parser = _Parser(prog="pimm", description="Train PyTorch models from a Python config.", epilog=_EXAMPLE, **_STYLE)
    parser.add_argument("--version", action="version", version=pimm.__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in commands().items():
        summary, examples = summary_of(module), (module.__doc__ or "").partition("\n")[2].strip("\n")
        command = subparsers.add_parser(name, help=summary, description=summary, epilog=examples, **_STYLE)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    try:
        _catch_typos(parser, subparsers.choices, words)
        args = parser.parse_args(words or ["--help"])
        get_root_logger().propagate = False
        return args.run(args)
    except SystemExit as leaving:
        if not isinstance(leaving.code, int | None):
            raise
        return leaving.code or 0
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except ConfigError as error:
        _let_first_rank_speak()
        show(printable("\n".join([f"pimm: {error}", *getattr(error, "__notes__", ())])), True)
        return 2
    except StorageError as error:
        show(printable("\n".join([f"pimm: StorageError: {error}", *getattr(error, "__notes__", ())])), True)
        return 1
    except Exception as error:
        rank = f"Rank {os.environ['RANK']} failed:\n" if "RANK" in os.environ else ""
        show(printable(rank + format_error(error)), True)
        return 1
    finally:
        get_root_logger().propagate = True


def _catch_typos(parser: _Parser, commands: dict[str, _Parser], words: list[str]) -> None:
    if not words or words[0].startswith("-"):
        return
    if words[0] not in commands:
        parser.error(f"unknown command {words[0]!r}.{suggest(words[0], commands)} See pimm --help.")
    command = commands[words[0]]
    for flag in (word.partition("=")[0] for word in words[1:] if word.startswith("--") and word != "--"):
        if flag not in command._option_string_actions:
            command.error(f"unknown flag {flag}.{suggest(flag, command._option_string_actions)}")


def _let_first_rank_speak() -> None:
    """Ranks usually share a mistake. If rank 0 has it too, the launcher ends this one before it repeats the message."""
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("LOCAL_RANK") != "0":
        signal.signal(signal.SIGTERM, lambda *_: os._exit(2))
        time.sleep(10)
