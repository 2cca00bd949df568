"""`pimm predict`: apply a trained model to files.

Examples:
  pimm predict run scans --output classified --field classification
  pimm predict run chats.jsonl --output answers
  pimm predict run prompts.txt --output pictures

Each task adds flags of its own. pimm predict --task-help lists them.
"""

import argparse
import hashlib
from typing import Any

from pimm.config.arguments import add_launch_arguments, add_options, add_weight_arguments
from pimm.utils.fs import absolute, as_path, file_stamp, list_files, local_output

#: Which further flags there are depends on the model. `args.parse_again(add)` parses with those that `add` adds.
HAS_LATE_FLAGS = True


class _TaskHelp(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any) -> None:
        from pimm.evaluation.predictor import PREDICTORS

        for name, kind in PREDICTORS.module_dict.items():
            flags = argparse.ArgumentParser(name, usage=argparse.SUPPRESS, description=f"{name}:", add_help=False)
            kind.add_arguments(flags)
            print(flags.format_help())
        parser.exit()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="MODEL", help="a run's folder, a checkpoint in one, or an export")
    parser.add_argument("inputs", metavar="INPUT", nargs="+", help="clouds or folders of them, chats, or prompts")
    parser.add_argument("--output", metavar="DIR", required=True, help="where the results are written")
    parser.add_argument("--overwrite", action="store_true", help="make every result anew, and replace other files")
    parser.add_argument("--task-help", nargs=0, action=_TaskHelp, help="show each task's own flags")
    add_weight_arguments(parser)
    add_options(parser)
    add_launch_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from pimm.engines.launch import launch

    local_output(args.output)
    launch(_predict, args.num_gpus, args.num_machines, args.machine_rank, args.dist_url, [args])
    return 0


def _predict(args: argparse.Namespace) -> None:
    from pimm.config import make_config
    from pimm.evaluation import predictor as predictors
    from pimm.evaluation.trained import TrainedModel
    from pimm.parallel.parallel import enter_device
    from pimm.utils.fs.outputs import OutputFolder
    from pimm.utils.logger import get_root_logger
    from pimm.utils.records import recording

    enter_device(make_config({key: value for key, value in (args.options or {}).items() if key == "device"}))
    predictor = predictors.open_library_export(args.source)
    if predictor is None:
        trained = TrainedModel.open(args.source, args.options, args.weights, args.ema, args.trust_code)
        kind = predictors.require_predictor_class(trained)
        args = args.parse_again(kind.add_arguments)
        get_root_logger().info(f"Predicting with {trained.weights}")
        recipe = _recipe(trained.checkpoint, trained.is_ema, args.options)
        records = trained.records
        with recording(records):
            predictor = kind(trained)
    else:
        predictors.refuse_run_settings(args.source, args.options, args.weights, args.ema)
        args = args.parse_again(predictor.add_arguments)
        recipe = _recipe(args.source, False, None)
        records = {}
    output = OutputFolder(local_output(args.output), recipe + _task_flags(type(predictor), args), args.overwrite)
    with recording(records):
        status = predictor.predict_files([as_path(name) for name in args.inputs], output, args)
    if status:
        raise SystemExit(status)


def _recipe(weights: Any, is_ema: bool, options: dict[str, Any] | None) -> str:
    """Differs whenever other weights or another config would make the results."""
    files = list_files(weights, recursive=True) or [weights]
    recipe = repr([absolute(weights), [file_stamp(file) for file in files], is_ema, sorted((options or {}).items())])
    return hashlib.blake2b(recipe.encode(errors="backslashreplace"), digest_size=8).hexdigest()


def _task_flags(kind: Any, args: argparse.Namespace) -> str:
    flags = argparse.ArgumentParser(add_help=False)
    kind.add_arguments(flags)
    return repr([(action.dest, getattr(args, action.dest)) for action in flags._actions])
