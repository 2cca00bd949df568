"""Scores every point of a test cloud, through the fragments that its dataset has made of it."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from pimm.tasks.points.transforms.points import checked_inverse
from pimm.utils.errors import ConfigError


def score_points(
    cloud: Mapping[str, Any], name: str, logits_of: Callable[[list[Any]], Tensor], batch_size: int
) -> Tensor:
    """Each point's softmax scores (N, C), summed over the fragments. A cloud without any is its own single one."""
    fragments = cloud.get("fragment_list")
    if fragments is None:
        if "coord" not in cloud:
            raise ConfigError("SemSegTester needs point clouds in data.test. Is test.type the right tester?")
        fragments = [{**cloud, "index": torch.arange(len(cloud["coord"]))}]
    if not fragments or any("index" not in fragment for fragment in fragments):
        raise ConfigError(f"The fragments of {name!r} have no 'index'. Add it to Collect's keys in post_transform.")
    rows = [torch.as_tensor(fragment["index"]).long() for fragment in fragments]
    size = cloud.get("num_points") or (len(cloud["segment"]) if "segment" in cloud else 0)
    votes = torch.bincount(torch.cat(rows), minlength=size)
    if missed := int((votes == 0).sum()):
        raise ConfigError(
            f"No fragment holds {missed} of the {len(votes)} points of {name!r}. In test_cfg, voxelize needs "
            "mode='test', crop needs mode='all', and no other transform may drop points."
        )
    scores = torch.empty(0)
    for start in range(0, len(fragments), batch_size):
        part = logits_of(fragments[start : start + batch_size]).float().softmax(dim=1)
        scores = scores if start else part.new_zeros(len(votes), part.shape[1])
        scores.index_add_(0, torch.cat(rows[start : start + batch_size]).to(part.device), part)
    return scores


def on_stored_points(cloud: Mapping[str, Any], values: Tensor) -> Tensor:
    """From the points that the dataset's `transform` kept to all of the cloud's, through `inverse`."""
    if "inverse" not in cloud:
        return values
    return values[checked_inverse(torch.as_tensor(cloud["inverse"]).long(), "data.test")]
