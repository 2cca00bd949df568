"""`pimm inspect`: show the samples of any step, as the model saw them.

Examples:
  pimm inspect run --step 41200 --loss
  pimm inspect config.py
"""

import argparse

from pimm.config.arguments import add_options, add_trust_argument
from pimm.utils.errors import ConfigError
from pimm.utils.fs import local_output
from pimm.utils.fs.outputs import check_page


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="RUN_OR_CONFIG", help="a run's folder, or a config that is yet to be trained")
    parser.add_argument("--step", type=int, default=1, metavar="N", help="as in the logs, from 1 (default: 1)")
    parser.add_argument(
        "--loss", action="store_true", help="add each sample's loss under the nearest earlier checkpoint"
    )
    parser.add_argument("--json", action="store_true", help="end with a line of JSON that holds the samples' ids")
    parser.add_argument("-o", "--output", metavar="FILE", help="the page to write (default: step_N.html)")
    parser.add_argument("--num-gpus", type=int, metavar="N", help="the ranks that share the step (default: the run's)")
    parser.add_argument("--overwrite", action="store_true", help="replace a file that is not a page of pimm's")
    add_options(parser)
    add_trust_argument(parser)


def run(args: argparse.Namespace) -> int:
    output = local_output(args.output or f"step_{args.step}.html")
    if args.step < 1 or (args.num_gpus is not None and args.num_gpus < 1):
        raise ConfigError("--step and --num-gpus must be at least 1.")
    check_page(output, args.overwrite)

    from pimm.diagnostics.inspect.command import Request, inspect_step
    from pimm.engines.launch import launch

    request = Request(
        args.source, args.step, output, args.options or {}, args.num_gpus, args.loss, args.json, args.trust_code
    )
    launch(inspect_step, cfg=(request,))
    return 0
