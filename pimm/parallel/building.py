"""`parallel.init="meta"`: builds a model that no rank could hold.

The model's own constructor runs, on all ranks alike, so its weights are those that it gets on one rank. But each large
tensor is parked as soon as an operation has finished with it: a rank keeps its slice of the bytes, and frees the rest.
The ranks gather it again for the next operation that needs it. DeepSpeed's `zero.Init` does the like for each module.
"""

import gc
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage, nn

from pimm.utils import comm, torch_compat
from pimm.utils.errors import ConfigError

_LEAST_BYTES = 2**16  # A smaller tensor is not worth an exchange.


@dataclass
class _Record:
    """`number` is the same on all ranks. `own` is this rank's slice while the storage is parked."""

    number: int
    size: int
    own: Tensor | None = None


def _storages(values: Any) -> list[UntypedStorage]:
    tensors = (own for own in torch_compat.tree_leaves(values) if type(own) in (Tensor, nn.Parameter))
    return [own.untyped_storage() for own in tensors if own.is_cpu and own.layout is torch.strided]


def _bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8).set_(storage)


class _Parking(torch_compat.TorchDispatchMode):
    """Sees every operation on tensors. Only those of the latest one that had any large ones are whole."""

    def __init__(self) -> None:
        super().__init__()
        self.takes_new = True
        self._records: weakref.WeakKeyDictionary[UntypedStorage, _Record] = weakref.WeakKeyDictionary()
        self._whole: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._numbers = count()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        needed = [storage for storage in _storages((args, kwargs)) if storage in self._records]
        if needed:
            self._park_all_but(needed)
        for storage in needed:
            self._gather(storage)
        result = function(*args, **(kwargs or {}))
        if new := [storage for storage in _storages(result) if self._is_new(storage)]:
            self._park_all_but(needed)
            for storage in new:
                self._records[storage] = _Record(next(self._numbers), storage.nbytes())
                self._whole.add(storage)
        return result

    def _is_new(self, storage: UntypedStorage) -> bool:
        is_large = storage.nbytes() >= _LEAST_BYTES
        return self.takes_new and is_large and storage.resizable() and storage not in self._records

    def _park_all_but(self, needed: list[UntypedStorage]) -> None:
        for storage in [storage for storage in self._whole if storage not in needed]:
            self._whole.remove(storage)
            if not storage.resizable():  # NumPy shares it by now.
                del self._records[storage]
                continue
            record = self._records[storage]
            record.size, width = storage.nbytes(), -(-storage.nbytes() // comm.get_world_size())
            part = _bytes(storage)[comm.get_rank() * width :][:width]
            record.own = torch.empty(width, dtype=torch.uint8)
            record.own[: len(part)] = part
            storage.resize_(0)

    def _gather(self, storage: UntypedStorage) -> None:
        record = self._records[storage]
        if record.own is None:
            return
        marks = torch.tensor([record.number, record.size])
        highest, negated_lowest = comm.all_reduce(torch.stack([marks, -marks]), "max")
        if not highest.equal(-negated_lowest):
            raise ConfigError(
                "parallel.init='meta' needs all ranks to do the same while they build the model, and they work on "
                "different tensors. Remove what depends on the rank, or on the order of a set, from its constructor."
            )
        storage.resize_(len(record.own) * comm.get_world_size())  # A few bytes more, where the ranks do not divide it.
        dist.all_gather(list(_bytes(storage).chunk(comm.get_world_size())), record.own, group=comm.host_group())
        record.own = None
        self._whole.add(storage)

    def gather_the_rest(self) -> None:
        """Make whole what has not been replaced by shards, such as buffers. What any rank has freed is garbage."""
        gc.collect()
        parked = {record.number: storage for storage, record in self._records.items() if record.own is not None}
        for number in sorted(set(parked).intersection(*comm.all_gather(list(parked)))):
            self._gather(parked[number])


def _own_the_memory(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
    """A weight that lies in a file reader's buffer could not be freed."""
    if any(own.nbytes() >= _LEAST_BYTES and not own.resizable() for own in _storages(parameter)):
        parameter.data = parameter.data.clone()  # type: ignore[union-attr]


class Building:
    """What `in_slices` yields."""

    def __init__(self, parking: _Parking) -> None:
        self._parking = parking
        self._hook = nn.modules.module.register_module_parameter_registration_hook(_own_the_memory)

    def finish(self) -> None:
        """The constructor is done. Tensors that are made from now on are shards, and differ between the ranks."""
        self._hook.remove()
        self._parking.takes_new = False


_is_active = False


def is_building_in_slices() -> bool:
    """Whether a loader of pretrained weights should read them one at a time, in this thread."""
    return _is_active


@contextmanager
def in_slices() -> Iterator[Building]:
    """Build a model within the block, call `finish`, and shard it. All ranks do this together."""
    global _is_active
    parking = _Parking()
    building, _is_active = Building(parking), True
    try:
        with parking:
            yield building
    finally:
        building.finish()
        _is_active = False
    parking.gather_the_rest()
