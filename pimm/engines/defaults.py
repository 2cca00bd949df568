"""From a command line to a config that is ready to train, for a script of your own."""

import argparse
from typing import Any

from pimm.config import Config, load_config
from pimm.config.arguments import add_config_arguments, add_launch_arguments
from pimm.config.check import config_problems, unwritten_problems
from pimm.engines.build.preflight import component_problems
from pimm.engines.build.setup import default_setup
from pimm.parallel.parallel import pick_device
from pimm.utils.errors import ConfigError
from pimm.utils.logger import get_root_logger

__all__ = ["check_components", "default_argument_parser", "default_config_parser", "default_setup", "pick_device"]


def default_argument_parser(epilog: str | None = None) -> argparse.ArgumentParser:
    """The flags of `pimm train`, for a script of your own."""
    parser = argparse.ArgumentParser(epilog=epilog)
    add_config_arguments(parser)
    add_launch_arguments(parser)
    return parser


def default_config_parser(file_path: str, options: Any = None) -> Config:
    """`load_config`, and then a check of each component's type and arguments."""
    get_root_logger()
    cfg = load_config(file_path, options)
    check_components(cfg)
    return cfg


def check_components(cfg: Config) -> None:
    """Raise a `ConfigError` that lists every missing key, unknown type and unknown argument."""
    if problems := [*config_problems(cfg), *unwritten_problems(cfg), *component_problems(cfg)]:
        raise ConfigError("\n".join(problems))
