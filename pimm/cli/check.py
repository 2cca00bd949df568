"""`pimm check`: find in seconds what would fail after hours.

Example:
  pimm check config.py
"""

import argparse
import os

from pimm.config.arguments import add_config_arguments, add_trust_argument
from pimm.utils.logger import printable, show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    add_trust_argument(parser)
    parser.add_argument("--num-gpus", type=int, default=1, metavar="N", help="ranks, on the CPU without CUDA")


def run(args: argparse.Namespace) -> int:
    from pimm.engines.launch import launch

    mode = os.environ.get("WANDB_MODE")
    os.environ["WANDB_MODE"] = "disabled"  # For hooks that start W&B themselves.
    try:
        launch(_check, args.num_gpus, cfg=[args])
    finally:
        os.environ.pop("WANDB_MODE")
        if mode is not None:
            os.environ["WANDB_MODE"] = mode
    return 0


def _check(args: argparse.Namespace) -> None:
    from pimm.diagnostics.check.verdict import try_config
    from pimm.engines.hooks.default import PHASES
    from pimm.utils import comm

    short_run, problems = try_config(args.config_file, args.options or {}, args.trust_code)
    lines = [
        f"Model: {short_run.size:,} parameters",
        f"Data: {short_run.data}",
        f"Length: {short_run.total_steps or '?'} steps",
        "",
    ]
    lines += [f"{phase:<16}{', '.join(short_run.phases[phase]) or '-'}" for phase in PHASES]
    verdict = (
        f"No problem found in {short_run.steps} steps, a short validation and a rehearsal of each hook. "
        f"Nothing was lost in a resume from step {short_run.saved_step}."
    )
    if comm.is_main_process():
        show(printable("\n".join([*lines, ""])))
        show(printable("\n\n".join(problems) or verdict), bool(problems))
    comm.synchronize()
    if problems:
        raise SystemExit(1)
