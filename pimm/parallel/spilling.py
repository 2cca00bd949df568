"""Lets one process work on a model that its memory could not hold, by keeping the large tensors in files."""

import tempfile
import weakref
from pathlib import Path
from typing import Any

from torch import UntypedStorage, nn

from pimm.parallel.building import as_bytes, is_large, plain_tensors
from pimm.utils import torch_compat
from pimm.utils.process import release_free_memory


class Spilling(torch_compat.TorchDispatchMode):
    """Within the block, each large tensor that is made is mapped from a nameless file in `folder`.

    The system then keeps in memory as much of them as it has room for. A file lasts as long as its tensor.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        self._spilled: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        given = [tensor.untyped_storage() for tensor in plain_tensors((args, kwargs))]
        for tensor in plain_tensors(result):
            if is_large(storage := tensor.untyped_storage()) and storage not in given:
                tensor.set_(self._spill(storage), tensor.storage_offset(), tensor.shape, tensor.stride())
        return result

    def _spill(self, storage: UntypedStorage) -> UntypedStorage:
        with tempfile.NamedTemporaryFile(dir=self.folder) as file:
            file.write(as_bytes(storage).numpy().data)  # A full disk is an error here, and would be a signal later.
            file.flush()
            mapped: Any = UntypedStorage.from_file(file.name, True, storage.nbytes())
        self._spilled.add(mapped)
        release_free_memory()
        return mapped

    def adopt(self, parameter: nn.Parameter) -> None:
        """Spill a weight that no operation has made, such as one that a file reader gave."""
        if any(tensor.untyped_storage() not in self._spilled for tensor in plain_tensors(parameter)):
            parameter.data = parameter.data.clone()
