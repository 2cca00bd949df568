"""A sharded checkpoint: a folder of `torch.distributed.checkpoint` files, and `state.pth` with everything else.

`state.pth` has each sharded tensor's shape and each file's checksum, so that any number of ranks can read the folder.
"""

import pickle
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from pimm.checkpoint.files import checksum, read_file, sync_folder, verify_file, write_file
from pimm.checkpoint.format import MARKER
from pimm.parallel.dtensors import is_sharded_tensor
from pimm.utils.errors import CheckpointError, raise_storage_error
from pimm.utils.fs import AnyPath, file_size, open_file
from pimm.utils.torch_compat import load_shards_alone

STATE_FILE = "state.pth"
_METADATA_GLOBALS = {
    "torch.distributed.checkpoint.metadata": (
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "ChunkStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size",),
    "pathlib": ("PosixPath",),
    "pathlib._local": ("PosixPath",),
}


def _checksum(path: AnyPath) -> int:
    with open_file(path) as file:
        return checksum(file, file_size(path))


def write_folder(folder: Path, content: dict[str, Any], shards: dict[str, Any], group: Any) -> None:
    """All ranks call this together, with one folder or each with its own. The training thread does not use `group`."""
    from torch.distributed import checkpoint as dcp

    rank = dist.get_rank()
    try:
        dcp.save(shards, storage_writer=dcp.FileSystemWriter(folder, per_thread_copy_ahead=0), process_group=group)
    except dcp.CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from None
    written = list(folder.glob(f"__{rank}_*.distcp"))
    gathered: list[Any] | None = None
    if rank == 0:
        written.append(folder / ".metadata")
        gathered = [None] * dist.get_world_size()
    dist.gather_object({path.name: _checksum(path) for path in written}, gathered, group=group)
    if gathered is not None:
        checksums = {name: value for part in gathered for name, value in part.items()}
        write_file(folder / STATE_FILE, content | {"files": checksums})
        sync_folder(folder)


def verify_folder(folder: AnyPath, rank: int = 0, world_size: int = 1) -> None:
    """Check this rank's share of the files."""
    verify_file(folder / STATE_FILE)
    files = read_file(folder / STATE_FILE)["files"]
    # In the order of the ranks that wrote them, so that a rank checks the remote file that it is about to load.
    for name in sorted(files, key=lambda name: (name == ".metadata", len(name), name))[rank::world_size]:
        if not (folder / name).is_file() or _checksum(folder / name) != files[name]:
            raise CheckpointError(f"{folder} is damaged: {name} is missing, or its checksum does not match.")


class _MetadataUnpickler(pickle.Unpickler):
    """torch reads `.metadata` with plain pickle, which would run whatever a foreign folder held."""

    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in _METADATA_GLOBALS.get(module, ()):
            raise pickle.UnpicklingError(f"its metadata names {module}.{name}")
        return super().find_class(module, name)


def _placeholders(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict) and value.get(MARKER) == "shard":
        yield value
    elif isinstance(value, dict | list | tuple):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _placeholders(child)


class Target(NamedTuple):
    """A sharded model that a checkpoint is read for. `tensors` are those of its own to fill, by their stored keys."""

    mesh: Any
    tensors: dict[str, Any]

    @classmethod
    def of(cls, module: torch.nn.Module, weights: Mapping[str, Any]) -> "Target | None":
        """None unless `module` is sharded. `weights` are the stored entries that go into it under their own names."""
        first: Any = next(filter(is_sharded_tensor, module.parameters()), None)
        if first is None:
            return None
        tensors: dict[str, Any] = {}
        for name, tensor in module.state_dict().items():
            if is_sharded_tensor(tensor) and name in weights:
                tensors |= {placeholder["key"]: tensor for placeholder in _placeholders(weights[name])}
        return cls(first.device_mesh, tensors)


def read_shards(folder: AnyPath, content: Any, target: Target | None = None) -> dict[str, Any]:
    """The sharded tensors that `content` refers to, by their keys: each whole, or this rank's part for a `target`.

    What is not read straight into the target is split evenly over all ranks, for `shard_like` to lay out later.
    """
    from torch.distributed import checkpoint as dcp
    from torch.distributed import tensor as dtensor
    from torch.distributed.device_mesh import init_device_mesh

    class Files(dcp.filesystem.FileSystem):
        def create_stream(self, path: Any, mode: str) -> Any:
            return open_file(folder / path)

    class Reader(dcp.FileSystemReader):
        def __init__(self) -> None:
            super().__init__("")
            self.fs = Files()

        def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
            with open_file(folder / ".metadata") as file:
                return _MetadataUnpickler(file).load()

    mesh = target and target.mesh
    if mesh is not None and mesh.shape != (dist.get_world_size(),):
        mesh = init_device_mesh(mesh.device_type, (dist.get_world_size(),))

    def allocate(key: str, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
        if target is None:
            return torch.empty(shape, dtype=dtype)
        live = target.tensors.get(key)
        if live is not None and list(live.shape) == shape and live.dtype == dtype:
            return live
        placement = dtensor.Shard(0) if shape else dtensor.Replicate()
        return dtensor.empty(shape, dtype=dtype, device_mesh=mesh, placements=[placement])

    shards = {entry["key"]: allocate(entry["key"], entry["shape"], entry["dtype"]) for entry in _placeholders(content)}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*single process")
            load_shards_alone(shards, Reader())
    except dcp.CheckpointException as error:
        raise_storage_error(cause := next(iter(error.failures.values()))[0])
        raise CheckpointError(f"{folder} cannot be read: {cause}") from None
    return shards
