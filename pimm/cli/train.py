"""`pimm train`: train a model from a config.

Examples:
  pimm train config.py --options save_path=run optimizer.lr=1e-3
  pimm train config.py --num-gpus 8 --options save_path=run resume=auto
"""

import argparse

from pimm.config.arguments import add_config_arguments, add_launch_arguments, add_trust_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    add_launch_arguments(parser)
    add_trust_argument(parser)


def run(args: argparse.Namespace) -> int:
    from pimm.engines.launch import launch

    launch(_train, args.num_gpus, args.num_machines, args.machine_rank, args.dist_url, [args], restarts=True)
    return 0


def _train(args: argparse.Namespace) -> None:
    from pimm.config import load_config
    from pimm.engines.run import restart

    # Most mistakes show here, before torch takes its seconds to import.
    cfg = load_config(args.config_file, (args.options or {}) | restart.options(), args.trust_code)

    from pimm.engines.defaults import check_components
    from pimm.engines.step.out_of_memory import RestartNeeded
    from pimm.engines.train import build_trainer

    check_components(cfg)
    trainer = build_trainer(cfg)
    try:
        trainer.train()
    except RestartNeeded as error:
        if not restart.request(trainer.run.folder.location):
            raise
        raise SystemExit(1) from error
