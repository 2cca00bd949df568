"""Pointcept's heads, with the same parameter names, so that its checkpoints load.

With labels in the batch a head returns `loss` and `loss_count`, and in eval mode the logits too. Without labels it
returns the logits alone.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pimm.config import Config
from pimm.models.builder import MODELS, build_model
from pimm.tasks.points.models.losses import Losses, build_criteria
from pimm.tasks.points.models.point import Point, cloud_index, group_mean
from pimm.utils.errors import ConfigError

#: A module, or the config of one.
Backbone = nn.Module | Mapping[str, Any]


class Head(nn.Module):
    """A backbone and its losses.

    Args:
        backbone: A model, or its config.
        criteria: The losses, which are summed.
        freeze_backbone: Trains the head alone.
    """

    def __init__(self, backbone: Backbone, criteria: Losses, freeze_backbone: bool = False) -> None:
        super().__init__()
        self.backbone = backbone if isinstance(backbone, nn.Module) else build_model(backbone)
        self.criteria = build_criteria(criteria)
        if freeze_backbone:
            self.backbone.requires_grad_(False)

    def bind_run(self, cfg: Config) -> None:
        """Pass `data.ignore_index` on to the losses."""
        if cfg.data.get("ignore_index") not in (None, -1):
            self.criteria.ignore(cfg.data["ignore_index"])

    def adopt_weights(self, state: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Of a pre-trained Sonata's weights, the student's backbone. Any others are left as they are."""
        backbone = {key.removeprefix("student."): state[key] for key in state if key.startswith("student.backbone.")}
        return backbone or state

    def _outputs(self, name: str, logits: Tensor, labels: Tensor | None) -> dict[str, Tensor]:
        if labels is None or not self.criteria.criteria:
            return {name: logits}
        outputs = {"loss": self.criteria(logits, labels), "loss_count": self.criteria.count(labels)}
        if not self.training:
            outputs[name] = logits
        return outputs


@MODELS.register_module()
class DefaultSegmentor(Head):
    """Scores a backbone that returns per-point logits (N, C) against `segment`."""

    def __init__(self, backbone: Backbone, criteria: Losses = None) -> None:
        super().__init__(backbone, criteria)

    def forward(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        logits = self.backbone(batch)
        if isinstance(logits, Mapping):
            logits = logits["seg_logits"]
        return self._outputs("seg_logits", logits, batch.get("segment"))


@MODELS.register_module()
class DefaultSegmentorV2(Head):
    """A linear `seg_head` on a backbone's per-point features: a tensor, or an object with `feat`.

    Args:
        num_classes: The width of `seg_logits`.
        backbone_out_channels: The width of the backbone's features.
    """

    def __init__(
        self,
        num_classes: int,
        backbone_out_channels: int,
        backbone: Backbone,
        criteria: Losses = None,
        freeze_backbone: bool = False,
    ) -> None:
        super().__init__(backbone, criteria, freeze_backbone)
        self.backbone_out_channels = backbone_out_channels
        self.seg_head = nn.Linear(backbone_out_channels, num_classes) if num_classes > 0 else nn.Identity()

    def forward(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        features = per_point_features(self.backbone(batch))
        check_width(features, "backbone_out_channels", self.backbone_out_channels)
        return self._outputs("seg_logits", self.seg_head(features), batch.get("segment"))


@MODELS.register_module()
class DefaultClassifier(Head):
    """An MLP on each cloud's mean feature, scored against `category`. The backbone may also pool by itself.

    Args:
        num_classes: The width of `cls_logits`.
        backbone_embed_dim: The width of the backbone's features.
    """

    def __init__(
        self,
        backbone: Backbone,
        criteria: Losses = None,
        num_classes: int = 40,
        backbone_embed_dim: int = 256,
        freeze_backbone: bool = False,
    ) -> None:
        super().__init__(backbone, criteria, freeze_backbone)
        self.backbone_embed_dim = backbone_embed_dim
        layers: list[nn.Module] = []
        for inputs, outputs in ((backbone_embed_dim, 256), (256, 128)):
            layers += [nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.ReLU(inplace=True), nn.Dropout(0.5)]
        self.cls_head = nn.Sequential(*layers, nn.Linear(128, num_classes))

    def forward(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        result = self.backbone(batch)
        features = _features(result)
        offset = _entry(result, "offset")
        if offset is None:
            offset = batch.get("offset")
        check_width(features, "backbone_embed_dim", self.backbone_embed_dim)
        if offset is not None and len(features) != len(offset):
            features = group_mean(features, cloud_index(offset, len(features)), len(offset))
        labels = batch.get("category")
        return self._outputs("cls_logits", self.cls_head(features), None if labels is None else labels.reshape(-1))


def _entry(result: object, key: str) -> Any:
    return result.get(key) if isinstance(result, Mapping) else getattr(result, key, None)


def _features(result: object) -> Tensor:
    features = result if isinstance(result, Tensor) else _entry(result, "feat")
    if not isinstance(features, Tensor):
        raise TypeError(f"The backbone returned a {type(result).__name__}, not a tensor or an object with 'feat'.")
    return features


def per_point_features(result: object) -> Tensor:
    """Pointcept's encoders return their coarsest level, which links to the finer ones. Those are joined on the way."""
    features = _features(result)
    while (parent := _entry(result, "pooling_parent")) is not None:
        features = torch.cat([_features(parent), features[_entry(result, "pooling_inverse")]], dim=-1)
        result = parent
    return features


def up_cast(level: Point, times: int) -> Point:
    """The level that is `times` finer than an encoder's coarsest, with the coarser ones' features after its own."""
    for _ in range(times):
        if "pooling_parent" not in level:
            raise ConfigError(f"up_cast_level={times} needs a backbone with enc_mode=True, and that many strides.")
        finer = level.pooling_parent
        finer.feat = torch.cat([finer.feat, level.feat.index_select(0, level.pooling_inverse)], dim=1)
        level = finer
    return level


def check_width(features: Tensor, name: str, expected: int) -> None:
    if features.shape[-1] != expected:
        raise ConfigError(f"model.{name}={expected}, but the backbone gives {features.shape[-1]} channels.")
