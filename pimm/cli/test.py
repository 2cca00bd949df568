"""`pimm test`: score trained weights on data.test, and write the predictions.

Examples:
  pimm test --config-file run/config.py
  pimm test --config-file config.py --options weight=run/model/model_last.pth
"""

import argparse
from typing import Any

from pimm.cli.train import add_arguments

__all__ = ["add_arguments", "run"]


def run(args: argparse.Namespace) -> int:
    from pimm.engines.launch import launch

    launch(_test, args.num_gpus, args.num_machines, args.machine_rank, args.dist_url, (args.config_file, args.options))
    return 0


def _test(config_file: str, options: Any) -> None:
    from pimm.config import load_config

    cfg = load_config(config_file, options)

    from pimm.engines.run.tested import uploading_results
    from pimm.engines.test import build_tester

    tester = build_tester(cfg)
    with uploading_results(cfg):  # Also for a tester that has a `test` of its own.
        tester.test()
