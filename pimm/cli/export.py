"""`pimm export`: write a run's weights as a plain safetensors file."""

import argparse
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pimm
from pimm.utils.errors import CheckpointError, ConfigError
from pimm.utils.logger import printable, show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="RUN", help="a run's folder, for its last checkpoint, or one checkpoint")
    parser.add_argument("output", metavar="OUT.safetensors", help="the file to write")
    parser.add_argument("--ema", action="store_true", help="take the averaged weights that ModelEMA kept")
    parser.add_argument("--allow-pickle", action="store_true", help="open a foreign checkpoint that may run code")


def run(args: argparse.Namespace) -> int:
    output = Path(args.output).expanduser()
    if output.suffix.lower() != ".safetensors" or output.is_dir():
        raise ConfigError(f"The output {args.output!r} must name a file that ends in .safetensors.")

    from pimm.checkpoint.weights import find_checkpoint, read_weights

    source = find_checkpoint(args.source)
    try:
        state = read_weights(source, ema=args.ema, allow_pickle=args.allow_pickle)
    except (CheckpointError, ConfigError) as error:
        raise ConfigError(str(error).replace("set allow_pickle=True", "pass --allow-pickle")) from None
    tensors = _separate_tensors(state)
    if others := [key for key in state if key not in tensors]:
        show(printable(f"Left out, since safetensors holds tensors only: {', '.join(others)}"), is_warning=True)
    _write(output, tensors, {"format": "pt", "pimm": pimm.__version__, "ema": str(args.ema).lower()})
    what = f"{len(tensors)} tensors, {output.stat().st_size / 1e6:.2f} MB"
    show(printable(f"Wrote {output} ({what}) from {'the averaged weights of ' * args.ema}{source}."))
    return 0


def _separate_tensors(state: Mapping[str, Any]) -> dict[str, Any]:
    """safetensors refuses shared memory. A tied weight is copied to each of its names, as a strict load expects."""
    import torch

    tensors, seen = {}, set()
    for key, value in state.items():
        if isinstance(value, torch.Tensor):
            dense = value.detach().to_dense().contiguous()
            storage = dense.untyped_storage()
            tensors[key] = dense.clone() if storage.data_ptr() in seen or storage.nbytes() != dense.nbytes else dense
            seen.add(storage.data_ptr())
    return tensors


def _write(path: Path, tensors: dict[str, Any], metadata: dict[str, str]) -> None:
    """`path` is the old file or the whole new one, whenever this is cut off."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    partial = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.touch()
            mode = partial.stat().st_mode  # safetensors would leave the file to its owner alone.
            save_file(tensors, partial, metadata)
            partial.chmod(mode)
            with open(partial, "rb") as file:
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except KeyError as error:
        names = [key for key, tensor in tensors.items() if tensor.dtype in error.args]
        raise ConfigError(f"safetensors has no type for {error}, which {', '.join(names[:3])} has.") from None
    except (OSError, SafetensorError) as error:
        raise ConfigError(f"{path} cannot be written: {error}") from None
