"""`pimm predict`: segment cloud files with a trained run, and write them again with a `prediction` field.

Example:
  pimm predict run scan.laz --output predictions --color
"""

import argparse
from collections import Counter
from pathlib import Path

from pimm.config.options import parse_options
from pimm.utils.errors import ConfigError
from pimm.utils.fs import AnyPath, as_path, local_output
from pimm.utils.logger import printable, show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="RUN", help="a run's folder, for its best weights, or a checkpoint in it")
    parser.add_argument("files", metavar="FILE", nargs="+", help="PLY, LAS, LAZ, NPZ or HDF5 files")
    parser.add_argument("--output", metavar="DIR", required=True, help="where the files are written")
    parser.add_argument("--color", action="store_true", help="also replace the points' colours by their classes'")
    parser.add_argument("--tile-points", metavar="N", type=int, help="the most points in a tile (default: the run's)")
    parser.add_argument(
        "--fields", metavar="KEY=FIELD", nargs="+", default=[], help="where the files keep a feature, as in color=r,g,b"
    )
    parser.add_argument("--options", metavar="KEY=VALUE", nargs="+", default=[], help="override the run's config")


def run(args: argparse.Namespace) -> int:
    source, output = as_path(args.source), local_output(args.output)
    files = [as_path(file) for file in args.files]
    config = (source.parent.parent if source.parent.name == "model" else source) / "config.py"
    if not config.is_file():
        raise ConfigError(f"{source} is not a run's folder or a checkpoint in one: there is no {config}.")
    if args.tile_points is not None and args.tile_points < 1:
        raise ConfigError(f"--tile-points {args.tile_points} must be at least 1.")
    if wrong := [word for word in args.fields if "=" not in word]:
        raise ConfigError(f"--fields {wrong[0]} must be KEY=FIELD, as in strength=reflectance.")
    fields = {key: names.split(",") for key, _, names in (word.partition("=") for word in args.fields)}
    _check_files(files, output)

    from pimm.config import load_config
    from pimm.tasks.points.predictor import Predictor

    predictor = Predictor(load_config(config, {"weight": str(source)} | parse_options(args.options)))
    names = predictor.cfg.data.get("names")
    try:
        output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"Cannot write to {output}: {error}") from None
    for file in files:
        classes = predictor.predict_file(file, output / file.name, fields, args.tile_points, args.color)
        commonest = Counter(classes.tolist()).most_common(8)
        shares = ", ".join(
            f"{names[label] if names else label} {count / len(classes):.1%}" for label, count in commonest
        )
        show(printable(f"Wrote {output / file.name}: {len(classes):,} points ({shares})"))
    return 0


def _check_files(files: list[AnyPath], output: Path) -> None:
    if twice := [name for name, count in Counter(file.name for file in files).items() if count > 1]:
        raise ConfigError(f"Several files are named {twice[0]!r}, and would replace each other in {output}.")
    for file in files:
        if not file.is_file():
            raise ConfigError(f"{file} is not a file. Name each scan, as in scans/*.laz.")
        if isinstance(file, Path) and (output / file.name).exists() and (output / file.name).samefile(file):
            raise ConfigError(f"--output {output} would replace {file} itself. Name another folder.")
