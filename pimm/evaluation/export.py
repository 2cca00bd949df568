"""Writes trained weights for use elsewhere. Whatever is written appears whole or not at all."""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import nn

import pimm
from pimm.checkpoint.files import read_file
from pimm.checkpoint.store import state_file
from pimm.checkpoint.weights import load_weights
from pimm.config.dump import dump_config
from pimm.datasets.builder import build_encoders
from pimm.evaluation.choice import EXPORT_FILE, EXPORT_WEIGHTS, ChosenWeights, record_of
from pimm.evaluation.predictor import predictor_class
from pimm.evaluation.trained import EXPORT_VERSION, TrainedModel
from pimm.parallel.building import weight_by_weight
from pimm.parallel.spilling import Spilling
from pimm.utils.errors import ConfigError, some
from pimm.utils.fs import AnyPath, free_name, remove, replacing
from pimm.utils.logger import printable, show
from pimm.utils.records import recording

# Beside a new export, an old one's files of these kinds would be loaded in its place.
_MODEL_FILES = ("*.safetensors", "*.bin", "*.index.json", "adapter_config.json", "chat_template.*", EXPORT_FILE)


@runtime_checkable
class Exports(Protocol):
    """A model that writes itself in its own library's format."""

    def export(self, folder: Path, adapter: bool = False, **encoder: Any) -> None: ...


@runtime_checkable
class ExportsAdapterFile(Protocol):
    """A model whose LoRA adapter can be one safetensors file."""

    def export_adapter_file(self, path: Path) -> None: ...


def check_file(path: Path, chosen: ChosenWeights, is_adapter: bool) -> None:
    """Refuse to replace anything but an earlier export of a run's weights, or the weights that this run began with."""
    if not path.exists():
        return
    remedy = "Name another file, or pass --overwrite."
    if is_adapter or "run_id" not in _metadata_of(path):
        raise ConfigError(f"{path} exists, and is no export of a run's weights. {remedy}")
    initial = record_of(chosen.checkpoint).get("weight")
    if initial and os.path.exists(initial) and path.samefile(initial):
        raise ConfigError(f"{path} holds the weights that this run started from. {remedy}")


def _metadata_of(path: Path) -> dict[str, str]:
    try:
        with safe_open(path, "pt") as file:
            return file.metadata() or {}
    except (OSError, SafetensorError):
        return {}


def write_weights(path: Path, state: Mapping[str, Any], chosen: ChosenWeights) -> int:
    """Write a state dict as one safetensors file. Returns the number of tensors."""
    tensors = _separate_tensors(state)
    if others := [key for key in state if key not in tensors]:
        show(printable(f"Left out, since safetensors holds tensors only: {', '.join(others)}"), is_warning=True)
    metadata = {"format": "pt", "pimm": pimm.__version__, "ema": str(chosen.is_ema).lower()}
    if run_id := record_of(chosen.checkpoint).get("run_id"):
        metadata["run_id"] = run_id
    with _writing_file(path) as partial:
        try:
            save_file(tensors, partial, metadata)
        except KeyError as error:
            names = [key for key, tensor in tensors.items() if tensor.dtype in error.args]
            raise ConfigError(f"safetensors has no type for {error}, which {some(names)} has.") from None
    return len(tensors)


def write_adapter_file(path: Path, trained: TrainedModel) -> None:
    with _loaded_model(trained, path) as model:
        if not isinstance(model, ExportsAdapterFile):
            raise ConfigError(f"The adapter of {type(model).__name__} is a folder. Name one, without .safetensors.")
        with _writing_file(path) as partial:
            model.export_adapter_file(partial)


def write_folder(folder: Path, trained: TrainedModel, is_adapter: bool) -> None:
    """The model in its own library's format, or else in pimm's."""
    with _loaded_model(trained, folder) as model, _writing_folder(folder) as partial:
        if isinstance(model, Exports):
            savers = (encoder for encoder in build_encoders(trained.cfg.data) if hasattr(encoder, "save_pretrained"))
            encoder = next(savers, None)
            model.export(partial, adapter=is_adapter, **({} if encoder is None else {"encoder": encoder}))
        elif is_adapter:
            raise ConfigError(f"--adapter: {type(model).__name__} has no LoRA adapter to write.")
        else:
            _write_own_format(partial, trained, model)


def _write_own_format(folder: Path, trained: TrainedModel, model: nn.Module) -> None:
    predictor = predictor_class(trained)
    if predictor is None:
        raise ConfigError(
            f"The output must name a file that ends in .safetensors: {type(model).__name__} has no "
            "export(folder, adapter) method, and no task predicts with it."
        )
    config = {"data": {}, **predictor.export_config(trained.cfg)}
    for key in ("custom_imports", "enable_amp", "eval_amp", "amp_dtype", "batch_size_test"):
        config.setdefault(key, trained.cfg[key])
    content = {
        "format_version": EXPORT_VERSION,
        "pimm": pimm.__version__,
        "config": dump_config(config),
        "records": trained.records,
    }
    (folder / EXPORT_FILE).write_text(json.dumps(content, indent=2) + "\n")
    write_weights(folder / EXPORT_WEIGHTS, model.state_dict(), trained.weights)


@contextmanager
def _loaded_model(trained: TrainedModel, output: Path) -> Iterator[nn.Module]:
    """On the host. A model that no rank ever held whole lives in files beside `output` meanwhile."""
    with _spilling(trained, output) as spill, recording(trained.records):
        state = trained.read_weights()
        with nullcontext() if spill is None else weight_by_weight(spill):
            model = trained.build_untrained()
        if spill is not None:
            for parameter in model.parameters():
                spill(parameter)
        load_weights(model, state, strict=True)
        del state
        yield model


@contextmanager
def _spilling(trained: TrainedModel, output: Path) -> Iterator[Callable[[Any], None] | None]:
    if not was_never_whole(trained.checkpoint):
        yield None
        return
    with spilling_beside(output) as spilling:
        yield spilling.adopt


def was_never_whole(checkpoint: AnyPath) -> bool:
    """Whether no rank of its run ever held the whole model, which may then not fit in memory."""
    if not checkpoint.is_dir():
        return False
    metadata = read_file(state_file(checkpoint)).get("run", {})
    return metadata.get("config", {}).get("parallel.init") == repr("meta")


def spilling_beside(output: Path) -> Spilling:
    """Within the block, large tensors live in files beside `output`."""
    return Spilling(next(folder for folder in output.absolute().parents if folder.is_dir()))


@contextmanager
def _writing_file(path: Path) -> Iterator[Path]:
    try:
        with replacing(path) as partial:
            partial.touch()
            mode = partial.stat().st_mode  # safetensors would leave the file to its owner alone.
            yield partial
            partial.chmod(mode)
    except (OSError, SafetensorError) as error:
        raise ConfigError(f"{path} cannot be written: {error}") from None


@contextmanager
def _writing_folder(folder: Path) -> Iterator[Path]:
    """Files in an old `folder` that are no part of a model are carried over."""
    aside = None
    try:
        with replacing(folder) as partial:
            partial.mkdir()
            yield partial
            for file in partial.rglob("*.safetensors"):  # safetensors would leave them to their owner alone.
                file.chmod(partial.stat().st_mode & 0o666)
            if folder.is_dir() and os.listdir(folder):
                _carry_over(folder, partial)
                aside = folder.rename(free_name(folder.with_name(f"{folder.name}.old")))
    except (OSError, SafetensorError) as error:
        raise ConfigError(f"{folder} cannot be written: {error}") from None
    if aside is not None:
        remove(aside)


def _carry_over(old: Path, new: Path) -> None:
    for entry in old.iterdir():
        if (new / entry.name).exists() or any(map(entry.match, _MODEL_FILES)):
            continue
        if entry.is_dir() and not entry.is_symlink():
            shutil.copytree(entry, new / entry.name, symlinks=True)
        else:
            shutil.copy2(entry, new / entry.name, follow_symlinks=False)


def _separate_tensors(state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """safetensors refuses shared memory. A tied weight is copied to each of its names, as a strict load expects."""
    tensors = {}
    seen = set()
    for key, value in state.items():
        if isinstance(value, torch.Tensor):
            dense = value.detach().to_dense().contiguous()
            storage = dense.untyped_storage()
            is_shared = storage.data_ptr() in seen or storage.nbytes() != dense.nbytes
            tensors[key] = dense.clone() if is_shared else dense
            seen.add(storage.data_ptr())
    return tensors
