"""Reads weights from our checkpoints, Pointcept's, plain state dicts and safetensors, and loads them into a model."""

import os
import zipfile
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from pimm.checkpoint.files import read_file, verify_file
from pimm.checkpoint.remote_store import RemoteStore
from pimm.checkpoint.sharded import STATE_FILE, Target, verify_folder
from pimm.checkpoint.store import LAST, CheckpointStore, complete, state_file, verify_together
from pimm.parallel.dtensors import is_sharded_tensor, local, shard_like
from pimm.utils.errors import CheckpointError, ConfigError, some, suggest
from pimm.utils.fs import AnyPath, PathLike, RemotePath, as_path, open_file

EMA_KEY = "ema_state_dict"


class LoadReport(NamedTuple):
    loaded: list[str]
    missing: list[str]
    unexpected: list[str]


def find_checkpoint(path: PathLike) -> AnyPath:
    """The checkpoint that `path` means: a file, a sharded folder (with or without `.pth`), or a run's last one."""
    given = as_path(path)
    if given.is_file() or (given / STATE_FILE).is_file():
        return given
    if isinstance(given, RemotePath):
        return _find_remote(given)
    if given.suffix == ".pth" and (given.with_suffix("") / STATE_FILE).is_file():
        return given.with_suffix("")
    if given.is_dir():
        for store in (CheckpointStore(given / "model"), CheckpointStore(given)):
            if found := store.named(LAST) or next(iter(store.candidates()), None):
                return found
        runs = sorted(str(record.parent) for record in given.glob("*/run.json"))
        raise ConfigError(f"{given} holds no checkpoint." + (f" Name a run in it, such as {runs[-1]}." if runs else ""))
    nearby = os.listdir(given.parent) if given.parent.is_dir() else []
    raise ConfigError(f"The weights {str(given)!r} do not exist.{suggest(given.name, nearby)}")


def _find_remote(given: RemotePath) -> AnyPath:
    """Names such as `model_best.pth` are looked up in the folder's manifest."""
    if given.is_dir():
        for store in (RemoteStore(given / "model"), RemoteStore(given)):
            if found := store.named(LAST) or next(iter(store.candidates()), None):
                return found
        raise ConfigError(f"{given} holds no checkpoint.")
    store = RemoteStore(given.parent)
    if found := store.named(given.name.removesuffix(".pth")):
        return found
    nearby = [*store.names(), *(path.name for path in given.parent.iterdir())]
    raise ConfigError(f"The weights {str(given)!r} do not exist.{suggest(given.name, nearby)}")


def read_weights(path: PathLike, ema: bool = False, allow_pickle: bool = False) -> dict[str, Any]:
    """A state dict of whole tensors on the CPU, without wrapper prefixes. `ema` takes the averaged weights."""
    return _read(find_checkpoint(path), ema, allow_pickle, _verify_alone, lambda _: None, mmap=False)


def read_weights_for(
    module: torch.nn.Module, path: PathLike, ema: bool, allow_pickle: bool, in_place: bool
) -> dict[str, Any]:
    """Like `read_weights`, but for a sharded `module` a rank reads only its parts. All ranks call this together.

    With `in_place`, those of a sharded checkpoint go straight into the module's tensors of the same names.
    """
    source = find_checkpoint(path)
    is_sharded = any(map(is_sharded_tensor, module.parameters()))
    mmap = is_sharded and isinstance(source, Path) and zipfile.is_zipfile(source)
    verify = verify_together if is_sharded else _verify_alone
    return _read(source, ema, allow_pickle, verify, lambda state: Target.of(module, state if in_place else {}), mmap)


def _verify_alone(source: AnyPath) -> None:
    (verify_folder if source.is_dir() else verify_file)(source)


def _read(
    source: AnyPath,
    ema: bool,
    allow_pickle: bool,
    verify: Callable[[AnyPath], None],
    target: Callable[[Any], Target | None],
    mmap: bool,
) -> dict[str, Any]:
    if source.suffix.lower() == ".safetensors":
        content = _read_safetensors(source)
    else:
        verify(source)
        content = read_file(state_file(source), allow_pickle, mmap)
    if isinstance(content, torch.nn.Module):
        content = content.state_dict()
    if not isinstance(content, Mapping):
        raise ConfigError(f"{source} holds a {type(content).__name__}, and no weights.")
    state = next((content[key] for key in ("state_dict", "model") if isinstance(content.get(key), Mapping)), content)
    if ema:
        averages = [of_hook[EMA_KEY] for of_hook in content.get("hooks", {}).values() if EMA_KEY in of_hook]
        if not averages:
            raise ConfigError(f"{source} holds no averaged weights: its run had no ModelEMA hook then. See --no-ema.")
        state = {**state, **averages[0]}
    if "format_version" in content:
        return complete(source, state, target(state))
    if not any(isinstance(value, torch.Tensor) for value in state.values()):
        raise ConfigError(f"{source} holds no weights. Its keys: {some(list(map(str, state)))}.")
    return strip_wrappers(state)


def _read_safetensors(path: AnyPath) -> Any:
    from safetensors import SafetensorError
    from safetensors.torch import load, load_file

    try:
        if isinstance(path, Path):
            return load_file(path)
        with open_file(path) as file:
            return load(file.read())
    except SafetensorError as error:
        raise CheckpointError(f"{path} is damaged: {error}.") from None


def strip_wrappers(state: Mapping[str, Any]) -> dict[str, Any]:
    """`state` without the prefixes of DDP and `torch.compile`."""
    plain = {str(key).replace("_orig_mod.", ""): value for key, value in state.items()}
    if all(key.startswith("module.") for key in plain):
        return {key.removeprefix("module."): value for key, value in plain.items()}
    return plain


def rewrite_keys(state: Mapping[str, Any], keywords: str, replacement: str) -> dict[str, Any]:
    """Pointcept's rule: each key is read as if it began with `module.`, and the first `keywords` in it is replaced.

    Where a rewritten key lands on one that was left alone, the rewritten one wins.
    """
    hits = [key for key in state if keywords in f"module.{key}"]
    if not hits:
        raise ConfigError(
            f"CheckpointLoader: keywords={keywords!r} occurs in no key of the weights, which include "
            f"{some(list(state))}.{suggest(keywords, {part for key in state for part in key.split('.')})}"
        )
    rewritten = {f"module.{key}".replace(keywords, replacement, 1).removeprefix("module."): state[key] for key in hits}
    return {key: state[key] for key in state if keywords not in f"module.{key}"} | rewritten


def load_weights(module: torch.nn.Module, state: Mapping[str, Any], strict: bool = False) -> LoadReport:
    """Copy the matching entries into `module`, sharded or not. Matching nothing is an error, as is a wrong shape."""
    live = module.state_dict()
    for name, parameter in module.named_parameters():
        if name in state:  # A model may leave frozen weights out of its state dict. They can be loaded all the same.
            live.setdefault(name, parameter)
    if needs_module_prefix(state, live):
        state = {f"module.{key}": value for key, value in state.items()}
    report = _match(state, live)
    _check_fit(report, state, live)
    if strict and (report.missing or report.unexpected):
        raise ConfigError(f"The weights must match the model exactly. {describe(report)}")
    module.load_state_dict({key: _placed(state[key], live[key]) for key in report.loaded}, strict=False)
    return report


def needs_module_prefix(saved_keys: Collection[str], live_keys: Collection[str]) -> bool:
    """Whether the `module.` that was stripped from the saved keys was the model's own attribute, and not DDP's."""
    live = set(live_keys)
    return live.isdisjoint(saved_keys) and not live.isdisjoint(f"module.{key}" for key in saved_keys)


def _match(state: Mapping[str, Any], live: Mapping[str, Any]) -> LoadReport:
    loaded = [key for key in live if key in state]
    tied = {_storage(live[key]) for key in loaded} - {None}  # A tied weight may be stored under one name only.
    missing = [key for key in live if key not in state and _storage(live[key]) not in tied]
    return LoadReport(loaded, missing, [key for key in state if key not in live])


def _check_fit(report: LoadReport, state: Mapping[str, Any], live: Mapping[str, Any]) -> None:
    if not report.loaded:
        raise ConfigError(
            f"No key of the weights ({some(list(state))}) matches one of the model ({some(list(live))}). "
            "CheckpointLoader's keywords and replacement can rewrite them."
        )
    differences = [_shape_difference(key, state[key], live[key]) for key in report.loaded]
    if wrong := list(filter(None, differences)):
        raise ConfigError(
            f"The weights do not fit the model: {some(wrong)}. "
            "To leave a layer out, rename it with CheckpointLoader's keywords and replacement."
        )


def _shape_difference(key: str, saved: Any, live: Any) -> str | None:
    if _shape(saved) and _shape(live) and _shape(saved) != _shape(live):
        return f"{key} is {_shape(saved)} there and {_shape(live)} here"
    return None


def _placed(saved: Any, live: Any) -> Any:
    """A shard goes into its place at once, so that the model is never held twice."""
    laid_out = shard_like(saved, live)
    if not (is_sharded_tensor(laid_out) and is_sharded_tensor(live)):
        return laid_out
    local(live.detach()).copy_(local(laid_out))
    return live


def _shape(value: Any) -> tuple[int, ...] | None:
    return tuple(value.shape) if isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value) else None


def _storage(value: Any) -> tuple[int, int] | None:
    value = local(value)
    if type(value) is not torch.Tensor or value.layout is not torch.strided or not value.numel():
        return None
    return value.data_ptr(), value.numel()


def describe(report: LoadReport) -> str:
    parts = [
        f"{len(keys)} {what}" + (f" ({some(keys, 8)})" if keys else "")
        for what, keys in zip(report._fields[1:], report[1:], strict=True)
    ]
    return f"Tensors: {len(report.loaded)} loaded, {', '.join(parts)}."
