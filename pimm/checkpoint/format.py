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
    kind = type(value)
    if kind is complex:
        return {MARKER: "complex", "parts": (value.real, value.imag)}
    if kind in _ATOMS:
        return value
    if kind is bytes:
        return {MARKER: "bytes", "text": value.decode("latin-1")}
    if kind in (list, tuple):
        return kind(encode(child, f"{path}[{index}]", take) for index, child in enumerate(value))
    if kind is deque:
        return {MARKER: "deque", "items": encode(list(value), path, take), "maxlen": value.maxlen}
    if kind in (set, frozenset):
        return {MARKER: kind.__name__, "items": encode(sorted(value, key=repr), path, take), "maxlen": None}
    if isinstance(value, torch.Tensor):
        return _encode_tensor(value, path, take)
    if isinstance(value, Mapping):
        return _encode_mapping(value, path, take)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcU":
        return _encode_array(value, path, take)
    raise CheckpointError(
        f"{path} is a {kind.__name__}, which cannot be saved. "
        "Saved state may hold tensors, NumPy values, numbers, strings and plain containers."
    )


def _encode_tensor(tensor: torch.Tensor, path: str, take: TensorMap) -> Any:
    if tensor.dtype in _SIGNED:
        return {MARKER: "unsigned", "data": take(_as_signed(tensor), path)}
    return take(tensor, path)


def _encode_mapping(mapping: Mapping[Any, Any], path: str, take: TensorMap) -> Any:
    items = {_key(key, path): encode(child, f"{path}[{key!r}]", take) for key, child in mapping.items()}
    if type(mapping) is defaultdict and mapping.default_factory is not None:
        if mapping.default_factory not in _FACTORIES.values():
            raise CheckpointError(f"{path} is a defaultdict whose factory cannot be saved. Save dict(...) of it.")
        return {MARKER: "defaultdict", "factory": mapping.default_factory.__name__, "items": items}
    if type(mapping) is Counter:
        return Counter(items)
    if type(mapping) is not OrderedDict:
        return items
    ordered: Any = OrderedDict(items)
    if hasattr(mapping, "_metadata"):  # Module versions, which `load_state_dict` reads.
        ordered._metadata = encode(mapping._metadata, path, take)
    return ordered


def _encode_array(value: np.ndarray | np.generic, path: str, take: TensorMap) -> dict[str, Any]:
    array = np.array(value, dtype=value.dtype.newbyteorder("="), order="C")
    is_text = array.dtype.kind == "U"
    data = array.tolist() if is_text else take(_as_signed(torch.from_numpy(array)), path)
    return {MARKER: "numpy", "data": data, "dtype": value.dtype.str, "scalar": isinstance(value, np.generic)}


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
    return _decode_marked(kind, value, shards)


def _decode_marked(kind: str, value: dict[str, Any], shards: Mapping[str, Any] | None) -> Any:
    """A value of a type that safe loading does not know, from the dict that stands for it."""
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
    if kind == "deque":
        return deque(items, value["maxlen"])
    return {"set": set, "frozenset": frozenset}[kind](items)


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
