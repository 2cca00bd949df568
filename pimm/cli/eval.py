"""`pimm eval`: score a run's checkpoints with its config's evaluators.

Examples:
  pimm eval run --all
  pimm eval run/model/model_best.pth --options data.val.path=test.jsonl
"""

import argparse
import json
import math
from typing import Any

from pimm.config.arguments import add_launch_arguments
from pimm.config.options import parse_options
from pimm.utils.errors import ConfigError
from pimm.utils.fs import as_path
from pimm.utils.logger import printable, show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="RUN", help="a run's folder, for its last checkpoint, or one checkpoint")
    parser.add_argument("--all", action="store_true", help="score each checkpoint of the run, oldest first")
    parser.add_argument("--config-file", metavar="FILE", help="another config than the run's")
    parser.add_argument(
        "--options", metavar="KEY=VALUE", nargs="+", action="extend", default=[], help="as in data.val.path=other.jsonl"
    )
    add_launch_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from pimm.engines.launch import launch

    arguments = (args.source, args.all, args.config_file, parse_options(args.options))
    launch(_evaluate, args.num_gpus, args.num_machines, args.machine_rank, args.dist_url, arguments)
    return 0


def _evaluate(source: str, each: bool, config_file: str | None, options: dict[str, Any]) -> None:
    from pimm.checkpoint.remote_store import open_store
    from pimm.checkpoint.weights import find_checkpoint
    from pimm.config import load_config
    from pimm.diagnostics.scoring import score_checkpoints
    from pimm.engines.run.folder import run_config
    from pimm.utils import comm

    last = find_checkpoint(source)
    if each and not (last.parent.name == "model" and as_path(source).is_dir() and last != as_path(source)):
        raise ConfigError(f"--all needs a run's folder, which {source} is not.")
    if (config := config_file or run_config(last)) is None:
        raise ConfigError(f"{last} is in no run's folder. Give the config to score it with, as --config-file.")
    checkpoints = open_store(last.parent).distinct() if each else [last]
    results = []
    for path, figures in score_checkpoints(load_config(config, options), checkpoints):
        results.append({tag: value if math.isfinite(value) else None for tag, value in figures.items()})
        if comm.is_main_process():
            show(printable(f"{path}: " + " ".join(f"{tag}: {value:.6g}" for tag, value in figures.items())))
    if comm.is_main_process():
        print(json.dumps(results if each else results[0]), flush=True)
