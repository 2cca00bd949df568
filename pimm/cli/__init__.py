"""The `pimm` command. Each module here is one subcommand, with `add_arguments(parser)` and `run(args)`.

Its docstring is its help. It imports torch inside `run` only, so that a mistyped flag is answered at once.
"""

import argparse
import math
import os
import pkgutil
import re
import signal
import sys
import time
from collections.abc import Callable, Sequence
from importlib import import_module
from itertools import takewhile
from types import ModuleType
from typing import Any, NoReturn

import pimm
from pimm.utils.errors import ConfigError, format_error, is_expected, short_message, suggest
from pimm.utils.logger import get_root_logger, printable, show
from pimm.utils.redaction import redact_command

_STYLE: dict[str, Any] = dict(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter)
_OVERRIDE = re.compile(r"\+?[\w.]+=")
# How many words follow a flag, by its `nargs`.
_VALUES_TAKEN: dict[Any, float] = {None: 1, "?": 1, "+": math.inf, "*": math.inf}
_EXAMPLE = """To begin:
  pimm init my-project
  pimm train my-project/config.py --options save_path=run
  pimm report run
"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, printable(f"{self.prog}: {' '.join(redact_command(message.split(' ')))}\n"))

    def parse_words(self, words: list[str]) -> argparse.Namespace:
        """`parse_args`, with a hint for a mistyped flag and for an override that lacks its `--options`."""
        flags = self._option_string_actions
        values_left = 0.0
        for word in takewhile(lambda word: word != "--", words):
            name, has_value, _ = word.partition("=")
            if word.startswith("--") and name not in flags:
                self.error(f"unknown flag {name}.{suggest(name, flags)}")
            if name in flags:
                values_left = 0 if has_value else _VALUES_TAKEN.get(flags[name].nargs, 0)
            elif values_left:
                values_left -= 1
            elif "--options" in flags and _OVERRIDE.match(word) and not os.path.exists(word):
                self.error(f"{word} needs --options before it, as in: --options {word}")
        return self.parse_args(words)


def commands() -> dict[str, ModuleType]:
    names = [module.name for module in pkgutil.iter_modules(__path__)]
    return {name.removesuffix("_"): import_module(f"{__name__}.{name}") for name in names}


def summary_of(module: ModuleType) -> str:
    """The first line of a command's docstring, after the command's name."""
    text = (module.__doc__ or "").partition("\n")[0].partition(": ")[2]
    return text[:1].upper() + text[1:]


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command. Returns the exit status: 0 done, 2 a wrong command or config, 1 a failure, 128 + a signal."""
    try:
        get_root_logger().propagate = False
        return _run(list(sys.argv[1:] if argv is None else argv))
    except SystemExit as leaving:
        if not isinstance(leaving.code, int | None):
            raise
        return leaving.code or 0
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except ConfigError as error:
        _let_first_rank_speak()
        show(printable(f"pimm: {short_message(error)}"), is_warning=True)
        return 2
    except Exception as error:
        rank = f"Rank {os.environ['RANK']} failed:\n" if "RANK" in os.environ else ""
        text = f"pimm: {type(error).__name__}: {short_message(error)}" if is_expected(error) else format_error(error)
        show(printable(rank + text), is_warning=True)
        return 1
    finally:
        get_root_logger().propagate = True


def _run(words: list[str]) -> int:
    modules = commands()
    if not words or words[0] not in modules:
        _answer_without_command(modules, words)
    module = modules[words[0]]
    examples = (module.__doc__ or "").partition("\n")[2].strip("\n")
    parser = _Parser(prog=f"pimm {words[0]}", description=summary_of(module), epilog=examples, **_STYLE)
    module.add_arguments(parser)
    if not getattr(module, "HAS_LATE_FLAGS", False):
        return module.run(parser.parse_words(words[1:]))

    def parse_again(add_flags: Callable[[argparse.ArgumentParser], None]) -> argparse.Namespace:
        add_flags(parser)
        return parser.parse_words(words[1:])

    args = parser.parse_known_args(words[1:])[0]
    args.parse_again = parse_again
    return module.run(args)


def _answer_without_command(modules: dict[str, ModuleType], words: list[str]) -> NoReturn:
    parser = _Parser(prog="pimm", description="Train PyTorch models from a Python config.", epilog=_EXAMPLE, **_STYLE)
    parser.add_argument("--version", action="version", version=pimm.__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in modules.items():
        subparsers.add_parser(name, help=summary_of(module))
    if not words or words[0].startswith("-"):
        parser.parse_args(words[:1] or ["--help"])
    parser.error(f"unknown command {words[0]!r}.{suggest(words[0], modules)} See pimm --help.")


def _let_first_rank_speak() -> None:
    """Ranks usually share a mistake. If rank 0 has it too, the launcher ends this one before it repeats the message."""
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("LOCAL_RANK") != "0":
        signal.signal(signal.SIGTERM, lambda *_: os._exit(2))
        time.sleep(10)
