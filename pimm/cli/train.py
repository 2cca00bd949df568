"""`pimm train`: train a model from a config.

Examples:
  pimm train --config-file config.py --options save_path=run optimizer.lr=1e-3
  pimm train --config-file config.py --num-gpus 8 --options save_path=run resume=auto
"""

import argparse
from typing import Any

from pimm.config.arguments import add_config_arguments, add_launch_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    add_launch_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from pimm.engines.launch import launch

    launch(_train, args.num_gpus, args.num_machines, args.machine_rank, args.dist_url, (args.config_file, args.options))
    return 0


def _train(config_file: str, options: Any) -> None:
    from pimm.config import load_config

    cfg = load_config(config_file, options)  # Most mistakes show here, before torch takes its seconds to import.

    from pimm.engines.defaults import check_components
    from pimm.engines.train import build_trainer

    check_components(cfg)
    build_trainer(cfg).train()
