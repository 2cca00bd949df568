"""The command-line flags that name a config, override it and spread it over ranks."""

import argparse
from typing import Any

from pimm.config.options import parse_options
from pimm.utils.errors import ConfigError

_CONFIG_HELP = "a config's path, or a shipped one's name (digits/point_cls)"


class _ConfigFile(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, values: Any, flag: str | None = None) -> None:
        if values is not None:
            namespace.config_file = values


class _Options(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, values: Any, flag: str | None = None) -> None:
        try:
            namespace.options = {**(namespace.options or {}), **parse_options(values)}
        except ConfigError as error:
            parser.error(str(error))


def add_config_arguments(parser: argparse.ArgumentParser, what: str = _CONFIG_HELP) -> None:
    """The config, with or without `--config-file` before it, and `--options`."""
    _add_config(parser, what)
    add_options(parser)


def add_config_words(parser: argparse.ArgumentParser) -> None:
    """The same flags, with `options` left as the words that were typed, to be passed on."""
    _add_config(parser, _CONFIG_HELP)
    add_options(parser, "extend")
    parser.set_defaults(options=[])


def _add_config(parser: argparse.ArgumentParser, what: str) -> None:
    either = parser.add_mutually_exclusive_group(required=True)
    either.add_argument("config", nargs="?", metavar="CONFIG", action=_ConfigFile, help=what)
    either.add_argument("--config-file", metavar="FILE", help="the same")


def add_options(parser: argparse.ArgumentParser, action: Any = _Options) -> None:
    parser.add_argument(
        "--options",
        nargs="+",
        action=action,
        metavar="KEY=VALUE",
        help="overrides, such as optimizer.lr=1e-3; +KEY=VALUE adds a key; may be repeated",
    )


def add_trust_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--trust-code", action="store_true", help="import the code that someone else's run names")


def add_weight_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags of every command that loads a run's weights."""
    parser.add_argument("--weights", choices=("best", "last"), help="which checkpoint (default: the run's result)")
    parser.add_argument(
        "--ema",
        action=argparse.BooleanOptionalAction,
        help="take the averaged weights, or the live ones (default: as the run's result)",
    )
    add_trust_argument(parser)


def add_launch_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--num-gpus", type=int, default=1, metavar="N", help="ranks per machine, on the CPU without CUDA"
    )
    parser.add_argument("--num-machines", type=int, default=1, metavar="N", help="machines in the job")
    parser.add_argument("--machine-rank", type=int, default=0, metavar="I", help="this machine's number, from 0")
    parser.add_argument(
        "--dist-url", default="auto", metavar="URL", help="tcp://HOST:PORT of machine 0; auto is a free local port"
    )
