"""`pimm export`: write a run's model as a folder that its own library opens, or as one safetensors file.

Examples:
  pimm export run tuned
  pimm export run adapter --adapter
  pimm export run weights.safetensors --ema
"""

import argparse
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import pimm
from pimm.utils.errors import CheckpointError, ConfigError
from pimm.utils.fs import AnyPath, local_output, replacing
from pimm.utils.logger import printable, show

Adopt = Callable[[Any], None]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="RUN", help="a run's folder, for its last checkpoint, or one checkpoint")
    parser.add_argument("output", metavar="OUT", help="a new folder, or a file whose name ends in .safetensors")
    parser.add_argument("--adapter", action="store_true", help="write the LoRA adapter alone, instead of merging it")
    parser.add_argument("--ema", action="store_true", help="take the averaged weights that ModelEMA kept")
    parser.add_argument("--allow-pickle", action="store_true", help="open a foreign checkpoint that may run code")


def run(args: argparse.Namespace) -> int:
    output = local_output(args.output)
    is_file = output.suffix.lower() == ".safetensors"
    if is_file and (output.is_dir() or args.adapter):
        raise ConfigError(f"The output {args.output!r} must name a file that ends in .safetensors, without --adapter.")
    if not is_file and output.exists() and (not output.is_dir() or os.listdir(output)):
        raise ConfigError(f"{output} exists already, and nothing in it is replaced. Name a new folder.")

    from pimm.checkpoint.weights import find_checkpoint
    from pimm.parallel.spilling import Spilling

    source = find_checkpoint(args.source)
    if not _was_never_whole(source):
        return _export(args, source, output, None)
    with Spilling(next(folder for folder in output.absolute().parents if folder.is_dir())) as spilling:
        return _export(args, source, output, spilling.adopt)


def _was_never_whole(checkpoint: AnyPath) -> bool:
    from pimm.checkpoint.files import read_file
    from pimm.checkpoint.store import state_file

    facts = read_file(state_file(checkpoint)).get("run", {}) if checkpoint.is_dir() else {}
    return facts.get("config", {}).get("parallel.init") == repr("meta")


def _export(args: argparse.Namespace, source: AnyPath, output: Path, adopt: Adopt | None) -> int:
    """`adopt` moves a weight out of memory."""
    from pimm.checkpoint.weights import read_weights

    try:
        state = read_weights(source, ema=args.ema, allow_pickle=args.allow_pickle)
    except (CheckpointError, ConfigError) as error:
        raise ConfigError(str(error).replace("set allow_pickle=True", "pass --allow-pickle")) from None
    origin = f"{'the averaged weights of ' * args.ema}{source}"
    if output.suffix.lower() != ".safetensors":
        _write_folder(Path(os.path.abspath(output)), source, state, args.adapter, adopt)
        show(printable(f"Wrote {output} ({', '.join(sorted(os.listdir(output)))}) from {origin}."))
        return 0
    tensors = _separate_tensors(state)
    if others := [key for key in state if key not in tensors]:
        show(printable(f"Left out, since safetensors holds tensors only: {', '.join(others)}"), is_warning=True)
    _write(output, tensors, {"format": "pt", "pimm": pimm.__version__, "ema": str(args.ema).lower()})
    what = f"{len(tensors)} tensors, {output.stat().st_size / 1e6:.2f} MB"
    show(printable(f"Wrote {output} ({what}) from {origin}."))
    return 0


def _write_folder(
    folder: Path, checkpoint: AnyPath, state: Mapping[str, Any], adapter: bool, adopt: Adopt | None
) -> None:
    """The model is built from its run's config, and writes itself. `folder` appears whole or not at all."""
    from pimm.checkpoint.weights import load_weights
    from pimm.config import load_config
    from pimm.datasets.builder import COLLATES
    from pimm.engines.run.folder import run_config
    from pimm.models.builder import build_run_model
    from pimm.parallel.building import weight_by_weight
    from pimm.utils.seeding import derive_seed, seed_all

    otherwise = f"The output {folder.name!r} must name a file that ends in .safetensors"
    if (config := run_config(checkpoint)) is None:
        raise ConfigError(f"{otherwise}: {checkpoint} is in no run's folder, whose config.py a model is built from.")
    cfg = load_config(config)
    seed_all(derive_seed(cfg.seed, "model"))
    with weight_by_weight(adopt) if adopt else nullcontext():
        model = build_run_model(cfg)
    if adopt:
        for parameter in model.parameters():
            adopt(parameter)
    if not hasattr(model, "export"):
        raise ConfigError(f"{otherwise}: {type(model).__name__} has no export(folder, adapter) method.")
    load_weights(model, state, strict=True)
    encoders = (COLLATES.build(entry, {"type": "MultiModalTaskEncoder"}) for entry in _encoder_configs(cfg.data))
    encoder = next((encoder for encoder in encoders if hasattr(encoder, "save_pretrained")), None)
    try:
        with replacing(folder) as partial:
            partial.mkdir()
            model.export(partial, adapter=adapter, **({"encoder": encoder} if encoder else {}))
            for file in partial.rglob("*.safetensors"):  # safetensors would leave them to their owner alone.
                file.chmod(partial.stat().st_mode & 0o666)
    except OSError as error:
        raise ConfigError(f"{folder} cannot be written: {error}") from None


def _encoder_configs(entry: Any) -> Iterator[Mapping[str, Any]]:
    """The collates and encoders of the training data, which is not opened: it may be gone by now."""
    if isinstance(entry, Mapping):
        yield from (entry[key] for key in ("collate", "encoder") if isinstance(entry.get(key), Mapping))
        for inner in (entry.get("train"), entry.get("dataset"), *(entry.get("datasets") or ())):
            yield from _encoder_configs(inner)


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

    try:
        with replacing(path) as partial:
            partial.touch()
            mode = partial.stat().st_mode  # safetensors would leave the file to its owner alone.
            save_file(tensors, partial, metadata)
            partial.chmod(mode)
            with open(partial, "rb") as file:
                os.fsync(file.fileno())
    except KeyError as error:
        names = [key for key, tensor in tensors.items() if tensor.dtype in error.args]
        raise ConfigError(f"safetensors has no type for {error}, which {', '.join(names[:3])} has.") from None
    except (OSError, SafetensorError) as error:
        raise ConfigError(f"{path} cannot be written: {error}") from None
