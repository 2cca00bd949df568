"""Questions about a dataset's built transforms, such as which arrays reach the model."""

from collections.abc import Callable, Sequence

from pimm.tasks.points.transforms.entries import Collect, Copy, Update
from pimm.tasks.points.transforms.grid import GridSample
from pimm.tasks.points.transforms.points import Sample

Transforms = Sequence[Callable[[Sample], object]]


def collected_keys(transforms: Transforms) -> set[str] | None:
    """The entries that `Collect` passes on, alone or joined. None if there is no `Collect`."""
    collects = [transform for transform in transforms if isinstance(transform, Collect)]
    if not collects:
        return None
    lists = [keys for collect in collects for keys in (collect.keys, *collect.joined.values())]
    return {_stored_key(key) for keys in lists for key in keys}


def feature_keys(transforms: Transforms) -> list[str] | None:
    """The entries that make up `feat`, in their order."""
    for transform in transforms:
        if isinstance(transform, Collect):
            keys = transform.joined.get("feat") or transform.joined.get("global_feat") or ()
            return [_stored_key(key) for key in keys]
    return None


def grid_size_of(transforms: Transforms) -> float | None:
    """The side of the voxels that the model sees, if they are cubes."""
    sizes = [transform.grid_size for transform in transforms if isinstance(transform, GridSample)]
    return sizes[-1].item() if sizes and sizes[-1].size == 1 else None


def may_change_labels(transforms: Transforms) -> bool:
    """Whether the labels that a file stores may become others, as they can in any transform that is not pimm's."""
    for transform in transforms:
        if not type(transform).__module__.startswith("pimm.tasks.points."):
            return True
        if isinstance(transform, Copy) and "segment" in transform.keys_dict.values():
            return True
        if isinstance(transform, Update) and "segment" in transform.keys_dict:
            return True
    return False


def _stored_key(key: str) -> str:
    """The views of `MultiViewGenerator` hold the stored arrays under longer names."""
    return key.removeprefix("global_").removeprefix("local_")
