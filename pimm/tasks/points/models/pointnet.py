"""A small PointNet (arXiv 1612.00593)."""

from typing import Any

import torch
from torch import nn

from pimm.models.builder import MODELS


@MODELS.register_module()
class DigitsPointNet(nn.Module):
    """Classifies clouds: an MLP on each point's `coord` and `feat`, a maximum over each cloud, and an MLP on that.

    `in_channels` counts both, `width` is the hidden layers', and `num_classes` the logits'.
    """

    def __init__(self, num_classes: int = 10, in_channels: int = 4, width: int = 128) -> None:
        super().__init__()
        self.points = nn.Sequential(
            nn.Linear(in_channels, width // 2), nn.LayerNorm(width // 2), nn.ReLU(), nn.Linear(width // 2, width)
        )
        self.head = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, num_classes)
        )

    def forward(self, batch: dict[str, Any]) -> dict[str, torch.Tensor]:
        offset = batch["offset"]
        features = self.points(torch.cat([batch["coord"], batch["feat"]], dim=1))  # (points, width)
        cloud = torch.bucketize(torch.arange(len(features), device=offset.device), offset, right=True)
        pooled = features.new_zeros(len(offset), features.shape[1]).scatter_reduce(
            0, cloud[:, None].expand_as(features), features, "amax", include_self=False
        )
        logits = self.head(pooled)
        if "category" not in batch:
            return {"cls_logits": logits}
        return {"loss": nn.functional.cross_entropy(logits, batch["category"]), "cls_logits": logits}
