"""Scores every point of a test cloud, through the fragments that its dataset has made of it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pimm.tasks.points.transforms.points import Sample, checked_inverse
from pimm.utils.errors import ConfigError
from pimm.utils.memory import in_halves, is_out_of_memory

#: From fragments to the logits (N, C) of their points, one fragment after another.
LogitsOf = Callable[[list[Sample]], Tensor]


def score_points(cloud: Mapping[str, Any], name: str, logits_of: LogitsOf, batch_size: int) -> Tensor:
    """Each point's softmax scores (N, C), summed over the fragments. A cloud without any is its own single one."""
    fragments = _fragments_of(cloud, name)
    rows = [torch.as_tensor(fragment["index"]).long() for fragment in fragments]
    votes = torch.bincount(torch.cat(rows), minlength=cloud.get("num_points") or len(cloud.get("segment", ())))
    if missed := int((votes == 0).sum()):
        raise ConfigError(
            f"No fragment holds {missed} of the {len(votes)} points of {name!r}. In test_cfg, voxelize needs "
            "mode='test', crop needs mode='all', and no other transform may drop points."
        )
    scores = torch.empty(0)
    for start in range(0, len(fragments), batch_size):
        batch = slice(start, start + batch_size)
        probabilities = _logits(fragments[batch], logits_of, name).float().softmax(dim=1)
        if start == 0:
            scores = probabilities.new_zeros(len(votes), probabilities.shape[1])
        scores.index_add_(0, torch.cat(rows[batch]).to(scores.device), probabilities)
    return scores


def on_stored_points(cloud: Mapping[str, Any], values: Tensor) -> Tensor:
    """From the points that the dataset's `transform` kept to all of the cloud's, through `inverse`."""
    if "inverse" not in cloud:
        return values
    return values[checked_inverse(torch.as_tensor(cloud["inverse"]).long(), "data.test")]


def _fragments_of(cloud: Mapping[str, Any], name: str) -> list[Sample]:
    fragments = cloud.get("fragment_list")
    if fragments is None:
        if "coord" not in cloud:
            raise ConfigError("SemSegTester needs point clouds in data.test. Is test.type the right tester?")
        return [{**cloud, "index": torch.arange(len(cloud["coord"]))}]
    if not fragments or any("index" not in fragment for fragment in fragments):
        raise ConfigError(f"The fragments of {name!r} have no 'index'. Add it to Collect's keys in post_transform.")
    return fragments


def _logits(fragments: Sequence[Sample], logits_of: LogitsOf, name: str) -> Tensor:
    """In one forward, or in several where memory runs out."""
    try:
        return torch.cat(in_halves(lambda part: logits_of(list(part)), fragments))
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        size = max(len(fragment["index"]) for fragment in fragments)
        raise ConfigError(
            f"Out of memory on {size:,} points of {name!r} at once. Use smaller tiles (--tile-points, or tile_points "
            "in the config), a crop in test_cfg, or eval_amp=True."
        ) from error
