"""Functions that turn one batch into several. The input is not changed.

Each result has storage of its own, so it may be changed in place. With `share=True` the results are views of the input,
which is how a loader caches them: it copies a batch when it serves it.
"""

import itertools
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from pimm.datasets.replay.storage import private_copy
from pimm.utils.nested import map_leaves
from pimm.utils.registry import Registry

REPLAY_AUGMENTS = Registry("replay augments")


class _Axis(NamedTuple):
    """One axis of a grid of crops: how many crops lie along it, their size, and the arguments that gave those."""

    count_name: str
    crops: int
    size_name: str
    size: int

    def window(self, cell: int, jitter: float, full: int) -> slice:
        """The crop in `cell`, of an axis of length `full`. `jitter` from 0 to 1 moves it within the cell."""
        room = full - self.size
        jittered = min(int((cell + jitter) / self.crops * (room + 1)), room)
        start = room // 2 if self.crops == 1 else jittered
        return slice(start, start + self.size)


def check_count(name: str, value: object, least: int = 1) -> None:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < least:
        raise ValueError(f"{name}={value!r} must be an integer of at least {least}.")


@REPLAY_AUGMENTS.register_module()
def duplicate_batches(data_batch: Any, n: int, *, share: bool = False) -> list[Any]:
    """`n` copies of `data_batch`. With `share`, they are views of it."""
    check_count("n", n, 0)
    if share:
        return [map_leaves(data_batch, lambda leaf: leaf) for _ in range(n)]
    return [private_copy(data_batch) for _ in range(n)]


@REPLAY_AUGMENTS.register_module()
def duplicate_batches_random(
    data_batch: Any, n: float, generator: torch.Generator | None = None, *, share: bool = False
) -> list[Any]:
    """`n` copies of `data_batch` on average: `n` rounded down or up, by `generator`. With `share`, they are views.

    A loader rounds the running total instead, so that all ranks and all epochs have the same count.
    """
    if not 0 <= n < math.inf:
        raise ValueError(f"n={n!r} must be a number of at least 0.")
    rounds_up = torch.rand((), generator=generator).item() < n % 1
    return duplicate_batches(data_batch, int(n) + rounds_up, share=share)


@REPLAY_AUGMENTS.register_module()
def generate_multiple_image_batches(
    data_batch: Mapping[str, Any],
    nh: int,
    nw: int,
    output_height: int,
    output_width: int,
    key: str = "images",
    aligned_keys: Sequence[str] = (),
    generator: torch.Generator | None = None,
    *,
    share: bool = False,
) -> list[dict[str, Any]]:
    """`nh` x `nw` crops of a batch of images (B, C, H, W), each jittered inside its cell of the grid.

    Args:
        data_batch: The batch.
        nh, nw: The cells of the grid. An axis whose count is 1 is centred.
        output_height: With `output_width`, the size of a crop.
        key: The entry to crop.
        aligned_keys: Further entries, such as masks, that end in (H, W) too and are cropped alike.
        generator: Draws the jitter. A loader passes its own.
        share: Gives views of the batch, and not copies.
    """
    axes = [_Axis("nh", nh, "output_height", output_height), _Axis("nw", nw, "output_width", output_width)]
    return _crops(data_batch, key, aligned_keys, axes, "(B, C, H, W)", generator, share)


@REPLAY_AUGMENTS.register_module()
def generate_multiple_video_batches(
    data_batch: Mapping[str, Any],
    nt: int,
    nh: int,
    nw: int,
    output_length: int,
    output_height: int,
    output_width: int,
    key: str = "video",
    aligned_keys: Sequence[str] = (),
    generator: torch.Generator | None = None,
    *,
    share: bool = False,
) -> list[dict[str, Any]]:
    """`nt` x `nh` x `nw` crops of a batch of clips (B, C, T, H, W), each jittered inside its cell of the grid.

    Args:
        data_batch: The batch.
        nt, nh, nw: The cells of the grid. An axis whose count is 1 is centred.
        output_length: With `output_height` and `output_width`, the size of a crop.
        key: The entry to crop.
        aligned_keys: Further entries that end in (T, H, W) too and are cropped alike.
        generator: Draws the jitter. A loader passes its own.
        share: Gives views of the batch, and not copies.
    """
    axes = [
        _Axis("nt", nt, "output_length", output_length),
        _Axis("nh", nh, "output_height", output_height),
        _Axis("nw", nw, "output_width", output_width),
    ]
    return _crops(data_batch, key, aligned_keys, axes, "(B, C, T, H, W)", generator, share)


def _crops(
    batch: Mapping[str, Any],
    key: str,
    aligned_keys: Sequence[str],
    axes: list[_Axis],
    layout: str,
    generator: torch.Generator | None,
    share: bool,
) -> list[dict[str, Any]]:
    keys = [key, aligned_keys] if isinstance(aligned_keys, str) else [key, *aligned_keys]
    _check_croppable(batch, keys, axes, layout)
    sizes = batch[key].shape[2:]
    cells = list(itertools.product(*(range(axis.crops) for axis in axes)))
    jitters = torch.rand(len(cells), len(axes), generator=generator).tolist()
    crops = []
    for cell, jitter in zip(cells, jitters, strict=True):
        window = tuple(map(_Axis.window, axes, cell, jitter, sizes))
        crops.append({**batch, **{name: batch[name][(..., *window)] for name in keys}})
    return crops if share else [private_copy(crop) for crop in crops]


def _check_croppable(batch: Mapping[str, Any], keys: list[str], axes: list[_Axis], layout: str) -> None:
    if missing := [name for name in keys if name not in batch]:
        raise ValueError(f"The batch has no {missing[0]!r} to crop. Its keys: {', '.join(map(str, batch))}.")
    key = keys[0]
    shape = tuple(batch[key].shape)
    if len(shape) != 2 + len(axes):
        raise ValueError(f"{key!r} has shape {shape}, and must be {layout}.")
    for name in keys:
        other = tuple(batch[name].shape)
        if other[-len(axes) :] != shape[2:]:
            raise ValueError(f"{name!r} has shape {other}, and must end in {shape[2:]} like {key!r}.")
    for axis, full in zip(axes, shape[2:], strict=True):
        check_count(axis.count_name, axis.crops)
        check_count(axis.size_name, axis.size)
        if axis.size > full:
            raise ValueError(
                f"{axis.size_name}={axis.size} is larger than the {full} of {key!r}, whose shape is {shape}."
            )
