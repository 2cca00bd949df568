"""The command-line flags that name a config, override it and spread it over ranks."""

import argparse
from typing import Any

from pimm.config.options import parse_options
from pimm.utils.errors import ConfigError


class _Options(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, values: Any, flag: str | None = None) -> None:
        try:
            namespace.options = {**(namespace.options or {}), **parse_options(values)}
        except ConfigError as error:
            parser.error(str(error))


def add_config_arguments(parser: argparse.ArgumentParser, options_action: Any = _Options) -> None:
    parser.add_argument(
        "--config-file",
        required=True,
        metavar="FILE",
        help="a config's path, or a shipped one's name (digits/point_cls)",
    )
    parser.add_argument(
        "--options",
        nargs="+",
        action=options_action,
        metavar="KEY=VALUE",
        help="overrides, such as optimizer.lr=1e-3; +KEY=VALUE adds a key; may be repeated",
    )


def add_config_words(parser: argparse.ArgumentParser) -> None:
    """The same flags, with `options` left as the words that were typed, to be passed on."""
    add_config_arguments(parser, "extend")
    parser.set_defaults(options=[])


def add_launch_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--num-gpus", type=int, default=1, metavar="N", help="ranks per machine, on the CPU without CUDA"
    )
    parser.add_argument("--num-machines", type=int, default=1, metavar="N", help="machines in the job")
    parser.add_argument("--machine-rank", type=int, default=0, metavar="I", help="this machine's number, from 0")
    parser.add_argument(
        "--dist-url", default="auto", metavar="URL", help="tcp://HOST:PORT of machine 0; auto is a free local port"
    )
