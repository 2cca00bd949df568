"""`parallel.init="meta"`: builds a model that no rank could hold.

The model's own constructor runs, on all ranks alike, so its weights are those that it gets on one rank. But each large
tensor is offloaded once an operation has finished with it: a rank keeps its slice of the bytes, and frees the rest.
The ranks gather it again for the next operation that needs it. DeepSpeed's `zero.Init` does the like for each module.
"""

import gc
import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from pimm.parallel.dtensors import is_sharded_tensor
from pimm.utils import comm, torch_compat
from pimm.utils.errors import ConfigError
from pimm.utils.process import release_free_memory

_LEAST_BYTES = 2**16  # A smaller tensor is not worth an exchange.
_is_weight_by_weight = ContextVar("is_weight_by_weight", default=False)


@dataclass
class _Record:
    """`number` is the same on all ranks. `part` is this rank's slice while the storage is offloaded."""

    number: int
    size: int
    part: Tensor | None = None


def is_large(storage: UntypedStorage) -> bool:
    return storage.nbytes() >= _LEAST_BYTES


def plain_tensors(values: Any) -> list[Tensor]:
    """Those among an operation's arguments or results that lie whole in the host's memory."""
    tensors = (value for value in torch_compat.tree_leaves(values) if type(value) in (Tensor, nn.Parameter))
    return [value for value in tensors if value.is_cpu and value.layout is torch.strided]


def _storages(values: Any) -> list[UntypedStorage]:
    return [tensor.untyped_storage() for tensor in plain_tensors(values)]


def as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8).set_(storage)


class _Offload(torch_compat.TorchDispatchMode):
    """Sees every operation on tensors. Only those of the latest one that had any large ones are whole."""

    def __init__(self) -> None:
        super().__init__()
        self.takes_new = self._offloads = True
        self._records: weakref.WeakKeyDictionary[UntypedStorage, _Record] = weakref.WeakKeyDictionary()
        self._whole: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._numbers = count()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        needed = [storage for storage in _storages((args, kwargs)) if storage in self._records]
        self._make_whole(needed)
        result = function(*args, **(kwargs or {}))
        if new := [storage for storage in _storages(result) if self._is_new(storage)]:
            self._offload_all_but(needed)
            for storage in new:
                self._records[storage] = _Record(next(self._numbers), storage.nbytes())
                self._whole.add(storage)
        return result

    @contextmanager
    def holding(self, values: Any) -> Iterator[None]:
        """Within the block these tensors are whole, and nothing is offloaded."""
        needed = [storage for storage in _storages(values) if storage in self._records]
        with torch_compat.no_dispatch_modes():
            self._make_whole(needed)
        before = self._offloads
        self._offloads = False
        try:
            yield
        finally:
            self._offloads = before

    def _is_new(self, storage: UntypedStorage) -> bool:
        return self.takes_new and is_large(storage) and storage.resizable() and storage not in self._records

    def _make_whole(self, needed: list[UntypedStorage]) -> None:
        if needed:
            self._offload_all_but(needed)
        for storage in needed:
            self._gather(storage)

    def _offload_all_but(self, needed: list[UntypedStorage]) -> None:
        for storage in [storage for storage in self._whole if self._offloads and storage not in needed]:
            self._whole.remove(storage)
            if not storage.resizable():  # NumPy shares it by now.
                del self._records[storage]
                continue
            record = self._records[storage]
            record.size = storage.nbytes()
            width = math.ceil(record.size / comm.get_world_size())
            part = as_bytes(storage)[comm.get_rank() * width :][:width]
            record.part = torch.empty(width, dtype=torch.uint8)
            record.part[: len(part)] = part
            storage.resize_(0)
            release_free_memory()

    def _gather(self, storage: UntypedStorage) -> None:
        record = self._records[storage]
        if record.part is None:
            return
        identity = torch.tensor([record.number, record.size])
        highest, negated_lowest = comm.all_reduce(torch.stack([identity, -identity]), "max")
        if not highest.equal(-negated_lowest):
            raise ConfigError(
                "parallel.init='meta' needs all ranks to do the same while they build the model, and they work on "
                "different tensors. Remove what depends on the rank, or on the order of a set, from its constructor."
            )
        storage.resize_(len(record.part) * comm.get_world_size())  # A few bytes more, where the ranks do not divide it.
        dist.all_gather(list(as_bytes(storage).chunk(comm.get_world_size())), record.part, group=comm.host_group())
        record.part = None
        self._whole.add(storage)

    def gather_the_rest(self) -> None:
        """Make whole what has not been replaced by shards, such as buffers. What any rank has freed is garbage."""
        gc.collect()
        offloaded = {record.number: storage for storage, record in self._records.items() if record.part is not None}
        for number in sorted(set(offloaded).intersection(*comm.all_gather(list(offloaded)))):
            self._gather(offloaded[number])


class _DirectReads(TorchFunctionMode):
    """Sees the methods that read a tensor's memory with no operation."""

    _NAMES = ("__deepcopy__", "__reduce_ex__", "__repr__", "__dlpack__", "tolist")

    def __init__(self, offload: _Offload) -> None:
        super().__init__()
        self._offload = offload

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self._offload.holding(args[:1]) if getattr(function, "__name__", "") in self._NAMES else nullcontext():
            return function(*args, **(kwargs or {}))


def _copy_out_of_reader(parameter: nn.Parameter) -> None:
    """A weight that lies in a file reader's buffer could not be freed."""
    if any(is_large(storage) and not storage.resizable() for storage in _storages(parameter)):
        parameter.data = parameter.data.clone()


def build_in_slices(construct: Callable[[], nn.Module], shard: Callable[[nn.Module], Any]) -> Any:
    """`shard(construct())`. All ranks call this together."""
    offload = _Offload()
    with offload:
        with _DirectReads(offload), weight_by_weight(_copy_out_of_reader):
            model = construct()
        if any(map(is_sharded_tensor, model.parameters())):
            raise ConfigError("parallel.init='meta' needs a model that leaves the sharding to pimm. Remove that key.")
        offload.takes_new = False  # What is made from now on are shards, which differ between the ranks.
        sharded = shard(model)
    offload.gather_the_rest()
    return sharded


@contextmanager
def weight_by_weight(adopt: Callable[[nn.Parameter], None]) -> Iterator[None]:
    """Within the block, `adopt` gets each parameter that a module takes, and `loads_weight_by_weight` is true."""
    token = _is_weight_by_weight.set(True)
    try:
        with register_module_parameter_registration_hook(lambda _module, _name, parameter: adopt(parameter)):
            yield
    finally:
        _is_weight_by_weight.reset(token)


def loads_weight_by_weight() -> bool:
    """Whether a loader of pretrained weights should read them one at a time, in this thread."""
    return _is_weight_by_weight.get()
