"""What a checkpoint may hold, so that plain `torch.load(weights_only=True)` opens it.

Values that this mode cannot read (NumPy's, deques, bytes) are stored as a dict with the key `__pimm__`.
"""

import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from pimm.parallel.dtensors import is_sharded_tensor
from pimm.utils.errors import CheckpointError, ConfigError

FORMAT_VERSION = 3
MARKER = "__pimm__"
# torch 2.5 can neither save nor load these, so their bits are stored as signed integers.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
_ATOMS = (type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.Size)
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, bool, str, list, dict, set, deque, Counter)}

TensorMap = Callable[[torch.Tensor, str], Any]


def encode(value: Any, path: str, take: TensorMap) -> Any:
    """A copy of `value` in storable form, with each tensor replaced by `take(tensor, path)`."""
    if type(value) is complex:
        return {MARKER: "complex", "parts": (value.real, value.imag)}
    if type(value) in _ATOMS:
        return value
    if isinstance(value, torch.Tensor):
        if value.dtype not in _SIGNED:
            return take(value, path)
        return {MARKER: "unsigned", "data": take(_as_signed(value), path)}
    if isinstance(value, Mapping):
        items = {_key(key, path): encode(child, f"{path}[{key!r}]", take) for key, child in value.items()}
        if type(value) is defaultdict and value.default_factory is not None:
            if value.default_factory not in _FACTORIES.values():
                raise CheckpointError(f"{path} is a defaultdict whose factory cannot be saved. Save dict(...) of it.")
            return {MARKER: "defaultdict", "factory": value.default_factory.__name__, "items": items}
        if type(value) not in (OrderedDict, Counter):
            return items
        copy: Any = Counter(items) if type(value) is Counter else OrderedDict(items)
        if hasattr(value, "_metadata"):  # Module versions, which `load_state_dict` reads.
            copy._metadata = encode(value._metadata, path, take)
        return copy
    if type(value) in (list, tuple):
        return type(value)(encode(child, f"{path}[{index}]", take) for index, child in enumerate(value))
    if type(value) in (set, frozenset, deque):
        items_in_order = list(value) if type(value) is deque else sorted(value, key=repr)
        kind = type(value).__name__
        return {MARKER: kind, "items": encode(items_in_order, path, take), "maxlen": getattr(value, "maxlen", None)}
    if type(value) is bytes:
        return {MARKER: "bytes", "text": value.decode("latin-1")}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcU":
        array = np.array(value, dtype=value.dtype.newbyteorder("="), order="C")
        data = array.tolist() if array.dtype.kind == "U" else take(_as_signed(torch.from_numpy(array)), path)
        return {MARKER: "numpy", "data": data, "dtype": value.dtype.str, "scalar": isinstance(value, np.generic)}
    raise CheckpointError(
        f"{path} is a {type(value).__name__}, which cannot be saved. "
        "Saved state may hold tensors, NumPy values, numbers, strings and plain containers."
    )


def _as_signed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(_SIGNED[tensor.dtype]) if tensor.dtype in _SIGNED else tensor


def _key(key: Any, path: str) -> Any:
    if isinstance(key, np.generic):
        return key.item()
    if type(key) is tuple:
        return tuple(_key(part, path) for part in key)
    if type(key) not in _ATOMS:
        raise CheckpointError(f"{path} has a {type(key).__name__} as a key, which cannot be saved.")
    return key


def decode(value: Any, shards: Mapping[str, Any] | None = None) -> Any:
    """The inverse of `encode`. Dicts are changed in place. `shards` holds the tensors that were stored apart."""
    if type(value) in (list, tuple):
        return type(value)(decode(child, shards) for child in value)
    if not isinstance(value, dict):
        return value
    kind = value.get(MARKER)
    if kind is None:
        for key, child in value.items():
            value[key] = decode(child, shards)
        return value
    if kind == "shard":
        return (shards or {}).get(value["key"])
    if kind == "unsigned":
        return value["data"].view(getattr(torch, f"uint{8 * value['data'].element_size()}"))
    if kind == "complex":
        return complex(*value["parts"])
    if kind == "bytes":
        return value["text"].encode("latin-1")
    if kind == "numpy":
        data = value["data"]
        array = np.array(data.numpy() if isinstance(data, torch.Tensor) else data, dtype=value["dtype"])
        return array[()] if value["scalar"] else array
    items = decode(value["items"], shards)
    if kind == "defaultdict":
        return defaultdict(_FACTORIES[value["factory"]], items)
    return deque(items, value["maxlen"]) if kind == "deque" else {"set": set, "frozenset": frozenset}[kind](items)


def digest(value: Any, path: str) -> int | None:
    """A checksum of saved state, by which ranks tell whether theirs is the same. None if it holds sharded tensors."""
    sharded = []

    def take(tensor: torch.Tensor, _: str) -> Any:
        if is_sharded_tensor(tensor):
            return sharded.append(tensor)
        dense = tensor.detach().cpu().to_dense().contiguous()
        return dense.shape, zlib.crc32(dense.reshape(-1).view(torch.uint8).numpy().data)

    text = repr(encode(value, path, take))
    return None if sharded else zlib.crc32(text.encode("utf-8", "backslashreplace"))


def check_version(content: Any, source: object) -> None:
    """Refuse what a later release wrote."""
    version = content.get("format_version") if isinstance(content, Mapping) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ConfigError(
            f"{source} has format_version {version}, and this pimm reads up to {FORMAT_VERSION}. Upgrade pimm."
        )
