"""`pimm export`: write a run's model as a folder to hand on, or as one safetensors file.

Examples:
  pimm export run tuned
  pimm export run adapter --adapter
  pimm export run weights.safetensors --weights last --no-ema
"""

import argparse
import os
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from pimm.config.arguments import add_options, add_weight_arguments
from pimm.utils.errors import CheckpointError, ConfigError
from pimm.utils.fs import absolute, local_output
from pimm.utils.logger import printable, show

if TYPE_CHECKING:
    from pimm.evaluation.choice import ChosenWeights
    from pimm.evaluation.trained import TrainedModel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="RUN", help="a run's folder, for its result, or one checkpoint")
    parser.add_argument("output", metavar="OUT", help="a new folder, or a file whose name ends in .safetensors")
    parser.add_argument("--adapter", action="store_true", help="write the LoRA adapter alone, instead of merging it")
    add_weight_arguments(parser)
    add_options(parser)
    parser.add_argument("--overwrite", action="store_true", help="replace what is at OUT")
    parser.add_argument("--allow-pickle", action="store_true", help="open a foreign checkpoint that may run code")


def run(args: argparse.Namespace) -> int:
    output = local_output(args.output)
    is_file = output.suffix.lower() == ".safetensors"
    if is_file and output.is_dir():
        raise ConfigError(f"The output {args.output!r} ends in .safetensors, and is a folder. Name a file.")
    if not is_file:
        _check_folder(output, args)

    from pimm.evaluation import export
    from pimm.evaluation.choice import choose_weights

    try:
        chosen = choose_weights(args.source, args.weights, args.ema)
        if is_file and not args.overwrite:
            export.check_file(output, chosen, args.adapter)
        if not is_file:
            export.write_folder(output.resolve(), _open(args, chosen), args.adapter)
            content = ", ".join(sorted(os.listdir(output)))
        elif args.adapter:
            export.write_adapter_file(output, _open(args, chosen))
            content = f"the adapter, {output.stat().st_size / 1e6:.2f} MB"
        else:
            content = f"{_write_weights(output, chosen, args)} tensors, {output.stat().st_size / 1e6:.2f} MB"
    except (CheckpointError, ConfigError) as error:
        raise ConfigError(str(error).replace("set allow_pickle=True", "pass --allow-pickle")) from None
    show(printable(f"Wrote {output} ({content}) from {chosen}."))
    return 0


def _check_folder(output: Path, args: argparse.Namespace) -> None:
    if not output.exists() or (output.is_dir() and not os.listdir(output)):
        return
    if not args.overwrite or not output.is_dir():
        raise ConfigError(
            f"{output} exists already, and nothing in it is replaced. Name a new folder, or pass --overwrite."
        )
    if any(Path(needed).resolve().is_relative_to(output.resolve()) for needed in (absolute(args.source), Path.cwd())):
        raise ConfigError(f"{output} holds the run or the working directory, so it cannot be replaced. Name another.")


def _open(args: argparse.Namespace, chosen: "ChosenWeights") -> "TrainedModel":
    from pimm.config.run_record import run_of
    from pimm.evaluation.trained import TrainedModel

    if run_of(chosen.checkpoint) is None:
        raise ConfigError(
            f"The output must name a file that ends in .safetensors, without --adapter: {chosen.checkpoint} is in no "
            "run's folder, whose config.py a model is built from."
        )
    options = {"device": "cpu", "allow_pickle": args.allow_pickle} | (args.options or {})
    return TrainedModel.open(args.source, options, args.weights, args.ema, args.trust_code)


def _write_weights(output: Path, chosen: "ChosenWeights", args: argparse.Namespace) -> int:
    from pimm.checkpoint.weights import read_weights
    from pimm.evaluation import export

    if args.options:
        raise ConfigError("--options has no effect on a file of weights, for which no model is built.")
    with export.spilling_beside(output) if export.was_never_whole(chosen.checkpoint) else nullcontext():
        return export.write_weights(output, read_weights(chosen.checkpoint, chosen.is_ema, args.allow_pickle), chosen)
