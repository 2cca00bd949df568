"""`pimm eval`: score a run's checkpoints with its config's evaluators.

Examples:
  pimm eval run --all
  pimm eval run --options data.val.path=test.jsonl
"""

import argparse
import json
import math
from typing import TYPE_CHECKING

from pimm.config.arguments import add_launch_arguments, add_options, add_weight_arguments
from pimm.utils.errors import ConfigError
from pimm.utils.fs import AnyPath, as_path
from pimm.utils.logger import printable, show

if TYPE_CHECKING:
    from pimm.config import Config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="RUN", help="a run's folder, for its result, or one checkpoint")
    parser.add_argument("--all", action="store_true", help="score each checkpoint of the run, oldest first")
    parser.add_argument("--config-file", metavar="FILE", help="another config than the run's")
    add_options(parser)
    add_weight_arguments(parser)
    add_launch_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from pimm.engines.launch import launch

    launch(_evaluate, args.num_gpus, args.num_machines, args.machine_rank, args.dist_url, [args])
    return 0


def _evaluate(args: argparse.Namespace) -> None:
    from pimm.checkpoint.remote_store import open_store
    from pimm.config.run_record import is_run
    from pimm.diagnostics.scoring import score_checkpoints
    from pimm.evaluation.choice import choose_weights
    from pimm.utils import comm

    chosen = choose_weights(args.source, args.weights, args.ema)
    checkpoints = [chosen.checkpoint]
    if args.all:
        if not is_run(as_path(args.source)) or args.weights:
            raise ConfigError(f"--all needs a run's folder, and no --weights. It was given {args.source}.")
        checkpoints = open_store(chosen.checkpoint.parent).distinct()
    results = []
    for path, metrics in score_checkpoints(_load_config(args, chosen.checkpoint), checkpoints, args.ema):
        results.append({tag: value if math.isfinite(value) else None for tag, value in metrics.items()})
        if comm.is_main_process():
            scores = " ".join(f"{tag}: {value:.6g}" for tag, value in metrics.items())
            show(printable(f"{path if args.all else chosen}: {scores}"))
    if comm.is_main_process():
        print(json.dumps(results if args.all else results[0]), flush=True)


def _load_config(args: argparse.Namespace, checkpoint: AnyPath) -> "Config":
    from pimm.config.load import load_config, load_run_config
    from pimm.config.run_record import run_of
    from pimm.evaluation.trained import records_of

    if args.config_file is not None:
        cfg = load_config(args.config_file, args.options, args.trust_code)
    elif (run := run_of(checkpoint)) is not None:
        cfg = load_run_config(run, args.options, args.trust_code)
    else:
        raise ConfigError(f"{checkpoint} is in no run's folder. Give the config to score it with, as --config-file.")
    cfg._records.update(records_of(checkpoint))
    return cfg
