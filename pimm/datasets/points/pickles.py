"""Reads the pickles that some benchmarks are indexed by, without letting them run code."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pimm.utils.errors import ConfigError

# What pickled NumPy arrays and numbers are built with, under the module names of NumPy 1 and 2.
_NUMPY_BUILDERS: dict[str, Any] = {
    f"numpy.{core}.{module}.{builder.__name__}": builder  # type: ignore[union-attr]
    for core in ("core", "_core")
    for module, builder in (
        ("multiarray", np.empty(0).__reduce__()[0]),
        ("multiarray", np.float64(0).__reduce__()[0]),
        ("numeric", np.empty(0).__reduce_ex__(5)[0]),
    )
} | {"numpy.dtype": np.dtype, "numpy.ndarray": np.ndarray}


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # How protocol 2 holds bytes.
            return str.encode
        if f"{module}.{name}" not in _NUMPY_BUILDERS:
            raise pickle.UnpicklingError(f"it needs {module}.{name}")
        return _NUMPY_BUILDERS[f"{module}.{name}"]


def read_pickle(path: Path, allow_pickle: bool) -> Any:
    """Plain containers and NumPy values, or with `allow_pickle` anything."""
    with open(path, "rb") as file:
        try:
            return (pickle.Unpickler if allow_pickle else _ArraysOnly)(file).load()
        except (pickle.UnpicklingError, EOFError) as error:
            raise _refusal(path, str(error)) from None


def read_torch_file(path: Path, allow_pickle: bool) -> Any:
    """The same, and tensors, from a file that `torch.save` wrote."""
    builders = [(builder, name) for name, builder in _NUMPY_BUILDERS.items()]
    try:
        with torch.serialization.safe_globals([*builders, *{type(np.dtype(code)) for code in "?bBhHiIlLqQefd"}]):
            return torch.load(path, map_location="cpu", weights_only=not allow_pickle)
    except pickle.UnpicklingError:
        raise _refusal(path, "it is damaged, or holds other objects") from None


def _refusal(path: Path, reason: str) -> ConfigError:
    return ConfigError(
        f"{path} cannot be read as plain values and arrays: {reason}. Loading more could run code. "
        "If you trust the file, give the dataset allow_pickle=True."
    )
