"""`mix_prob`: merges neighbouring point clouds of a batch in pairs (Mix3D, arXiv 2110.02210)."""

from collections.abc import Mapping
from typing import Any

import torch

from pimm.datasets.collate import is_offset_key
from pimm.utils.errors import ConfigError
from pimm.utils.seeding import derive_seed


def is_mixed(mix_prob: float, seed: int, epoch: int, step: int) -> bool:
    """Drawn once per global batch, so that every rank and micro-batch agrees."""
    return mix_prob > 0 and derive_seed(seed, "mix", epoch, step) < mix_prob * 2**63


def merge_pairs(batch: object) -> dict[str, Any]:
    """The batch with samples 2i and 2i+1 as one cloud. Their instance ids stay distinct.

    Each sample's `grid_coord` counts from its own corner, so it is worked out again if the batch has `grid_size`.
    """
    if not isinstance(batch, Mapping) or "offset" not in batch:
        raise ConfigError("mix_prob needs point clouds, whose samples have an 'offset' key. Set mix_prob=0.")
    merged = dict(batch)
    if "instance" in batch:
        merged["instance"] = _distinct_instances(batch["instance"], batch["offset"].tolist())
    for key, value in batch.items():
        if is_offset_key(key) and _is_integer_vector(value):
            merged[key] = torch.cat([value[1:-1:2], value[-1:]])
    if "grid_size" in batch and "grid_coord" in batch:
        merged["grid_coord"] = _voxels(merged)
    return merged


def _is_integer_vector(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim == 1 and not value.is_floating_point()


def _distinct_instances(instance: torch.Tensor, ends: list[int]) -> torch.Tensor:
    """A copy in which the ids of each pair's second cloud follow those of its first. Negative ids stay."""
    instance = instance.clone()
    clouds = instance.tensor_split(ends[:-1])
    for first, second in zip(clouds[::2], clouds[1::2], strict=False):
        if len(first):
            second[second >= 0] += first.max().clamp(min=-1) + 1
    return instance


def _voxels(batch: Mapping[str, Any]) -> torch.Tensor:
    if "coord" not in batch:
        raise ConfigError("mix_prob needs 'coord' to lay two clouds on one grid. Add it to Collect's keys.")
    sizes = torch.as_tensor(batch["grid_size"]).reshape(-1)
    if (sizes != sizes[0]).any():
        raise ConfigError(f"mix_prob needs one grid_size for the whole batch, which has {sizes.unique().tolist()}.")
    cells = (batch["coord"] / sizes[0]).floor().long()
    return torch.cat([cloud - cloud.amin(dim=0) for cloud in cells.tensor_split(batch["offset"][:-1].tolist())])
