"""`pimm test`: score trained weights on data.test, and write the predictions.

Examples:
  pimm test run
  pimm test config.py --options weight=run/model/model_last.pth
"""

import argparse
from typing import TYPE_CHECKING

from pimm.config.arguments import add_config_arguments, add_launch_arguments, add_weight_arguments
from pimm.utils.fs import as_path

if TYPE_CHECKING:
    from pimm.config import Config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser, "a run's folder, or a config")
    add_weight_arguments(parser)
    parser.add_argument("--overwrite", action="store_true", help="write into a result/ folder that is not pimm's")
    add_launch_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from pimm.engines.launch import launch

    launch(_test, args.num_gpus, args.num_machines, args.machine_rank, args.dist_url, [args])
    return 0


def _load_config(args: argparse.Namespace) -> "Config":
    from pimm.config.load import load_config, load_run_config, stored_run

    source = as_path(args.config_file)
    run = source if source.is_dir() else stored_run(source)
    if run is None:
        return load_config(args.config_file, args.options)
    return load_run_config(run, args.options, args.trust_code)


def _test(args: argparse.Namespace) -> None:
    cfg = _load_config(args)

    from pimm.engines.build.setup import default_setup
    from pimm.engines.run import tested
    from pimm.engines.test import build_tester
    from pimm.utils import comm
    from pimm.utils.records import recording

    default_setup(cfg)
    chosen = tested.tested_weights(cfg, args.weights, args.ema)
    tested.settle_destination(cfg, chosen)
    cfg.update(weight=str(chosen.checkpoint), weight_ema=chosen.is_ema)
    cfg._cli_options.update(("weight", "weight_ema"))
    with recording(cfg._records):
        tester = build_tester(cfg)
        comm.on_main(tested.claim_results, cfg.save_path, args.overwrite)
        with tested.uploading_results(cfg):  # Also for a tester that has a `test` of its own.
            tester.test()
