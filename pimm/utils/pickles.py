"""Reads pickled arrays, such as some datasets are indexed by, without letting a file run code."""

import pickle
from typing import Any

import numpy as np
import torch

from pimm.utils.errors import ConfigError
from pimm.utils.fs import AnyPath, open_file
from pimm.utils.torch_compat import safe_globals


def numpy_globals() -> list[tuple[Any, str]]:
    """What a pickled NumPy number or numeric array needs, under the module names of NumPy 1 and 2."""
    builders: list[tuple[Any, str]] = [
        (np.float64(0).__reduce__()[0], "multiarray"),
        (np.empty(0).__reduce__()[0], "multiarray"),
        (np.empty(0).__reduce_ex__(5)[0], "numeric"),
    ]
    named = []
    for builder, module in builders:
        named += [(builder, f"numpy.{core}.{module}.{builder.__name__}") for core in ("core", "_core")]
    classes: list[Any] = [np.dtype, np.ndarray, *{type(np.dtype(code)) for code in "?bBhHiIlLqQefd"}]
    return [*named, *((kind, f"{kind.__module__}.{kind.__name__}") for kind in classes)]


class _ArraysOnly(pickle.Unpickler):
    # Protocol 2 holds bytes as text to be encoded.
    _ALLOWED = {name: target for target, name in numpy_globals()} | {"_codecs.encode": str.encode}

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in self._ALLOWED:
            raise pickle.UnpicklingError(f"it needs {module}.{name}")
        return self._ALLOWED[f"{module}.{name}"]


def read_pickle(path: AnyPath, allow_pickle: bool) -> Any:
    """Plain containers and NumPy values, or with `allow_pickle` anything."""
    with open_file(path) as file:
        try:
            return (pickle.Unpickler if allow_pickle else _ArraysOnly)(file).load()
        except (pickle.UnpicklingError, EOFError) as error:
            raise _refusal(path, str(error)) from None


def read_torch_file(path: AnyPath, allow_pickle: bool) -> Any:
    """The same, and tensors, from a file that `torch.save` wrote."""
    try:
        with safe_globals(numpy_globals()), open_file(path) as file:
            return torch.load(file, map_location="cpu", weights_only=not allow_pickle)
    except pickle.UnpicklingError:
        raise _refusal(path, "it is damaged, or holds other objects") from None


def _refusal(path: AnyPath, reason: str) -> ConfigError:
    return ConfigError(
        f"{path} cannot be read as plain values and arrays: {reason}. Loading more could run code. "
        "If you trust the file, give the dataset allow_pickle=True."
    )
