"""`pimm config`: print a config with its bases, overrides and defaults resolved.

Example:
  pimm config config.py --options lr=1e-4
"""

import argparse

from pimm.config.arguments import add_config_arguments, add_trust_argument
from pimm.utils.logger import printable, show

_JOB_KEYS = ("save_path", "resume", "overwrite", "wandb_run_id")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    add_trust_argument(parser)


def run(args: argparse.Namespace) -> int:
    from pimm.config import dump_config, load_config
    from pimm.config.runtime import REQUIRED

    cfg = load_config(args.config_file, args.options, args.trust_code)
    if any("." in key for key in args.options or ()) and all(key in cfg for key in REQUIRED):
        from pimm.engines.defaults import check_components  # Only a component's class can tell a mistyped argument.

        check_components(cfg)
    job = [f"{key} = {cfg[key] if isinstance(cfg[key], bool | None) else str(cfg[key])!r}" for key in _JOB_KEYS]
    show(printable(dump_config(cfg) + "\n".join(job)))
    return 0
