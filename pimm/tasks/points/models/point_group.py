"""PointGroup (arXiv 2004.01658): each point predicts its class and its object's centre, and the centres are grouped."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pimm.models.builder import MODELS
from pimm.tasks.points.models.clustering import connected_components
from pimm.tasks.points.models.heads import Backbone, Head, check_width, per_point_features
from pimm.tasks.points.models.losses import Losses
from pimm.tasks.points.models.point import cloud_index
from pimm.utils.errors import ConfigError

_EPSILON = 1e-8


@MODELS.register_module(["PG-v1m1", "PG-v1m2"])
class PointGroup(Head):
    """Instance segmentation, with Pointcept's arguments and parameter names.

    The batch needs `coord` and, for the loss, `segment`, `instance` and `instance_centroid` from `InstanceParser`.
    In eval mode it also returns `seg_logits`, and on the CPU `pred_masks` (a sparse (P, N) tensor), `pred_classes`
    and `pred_scores`.

    Args:
        backbone_out_channels: The width of the backbone's features.
        semantic_num_classes: The width of `seg_logits`.
        semantic_ignore_index, instance_ignore_index: The label of a point without a class, and without an instance.
        segment_ignore_index: The classes that have no instances, such as floor or ground.
        cluster_thresh: Two points are linked if their centres are closer than this many times `voxel_size`.
        cluster_closed_points: Has no effect. It sizes a buffer of Pointcept's kernel.
        cluster_propose_points: An instance has more points than this, and at least `cluster_min_points`.
        criteria: The losses of the classes. By default the cross-entropy.
        bias_norm: The norm in the head of the centres. "batch" is Pointcept's, and makes training depend on how a
            batch is split. "layer" does not.
        cluster_density: A point links others only if this many centres lie that close to its centre, as in DBSCAN. This
            keeps apart objects that touch.
        assign_leftovers: A point that is in no instance joins the instance of its class that has the nearest centre.
    """

    def __init__(
        self,
        backbone: Backbone,
        backbone_out_channels: int = 64,
        semantic_num_classes: int = 20,
        semantic_ignore_index: int = -1,
        segment_ignore_index: Sequence[int] = (-1, 0, 1),
        instance_ignore_index: int = -1,
        cluster_thresh: float = 1.5,
        cluster_closed_points: int = 300,
        cluster_propose_points: int = 100,
        cluster_min_points: int = 50,
        voxel_size: float = 0.02,
        criteria: Losses = None,
        freeze_backbone: bool = False,
        bias_norm: str = "batch",
        cluster_density: int = 0,
        assign_leftovers: bool = False,
    ) -> None:
        if bias_norm not in ("batch", "layer"):
            raise ConfigError(f"bias_norm={bias_norm!r} must be 'batch' or 'layer'.")
        if cluster_thresh <= 0 or voxel_size <= 0:
            raise ConfigError(f"cluster_thresh={cluster_thresh} and voxel_size={voxel_size} must be above 0.")
        criteria = criteria or [dict(type="CrossEntropyLoss", ignore_index=semantic_ignore_index)]
        super().__init__(backbone, criteria, freeze_backbone)
        self.backbone_out_channels = backbone_out_channels
        self.segment_ignore_index = list(segment_ignore_index)
        self.instance_ignore_index = instance_ignore_index
        self.radius = cluster_thresh * voxel_size
        self.fewest_points = max(cluster_min_points, cluster_propose_points + 1)
        self.cluster_density = cluster_density
        self.assign_leftovers = assign_leftovers

        channels = backbone_out_channels
        norm = nn.BatchNorm1d(channels, eps=1e-3, momentum=0.01) if bias_norm == "batch" else nn.LayerNorm(channels)
        self.bias_head = nn.Sequential(nn.Linear(channels, channels), norm, nn.ReLU(), nn.Linear(channels, 3))
        self.seg_head = nn.Linear(channels, semantic_num_classes)

    def forward(self, batch: dict[str, Any]) -> dict[str, Any]:
        features = per_point_features(self.backbone(batch))
        check_width(features, "backbone_out_channels", self.backbone_out_channels)
        logits = self.seg_head(features)
        shifts = self.bias_head(features).to(batch["coord"].dtype)
        outputs = self._losses(batch, logits, shifts) if "instance_centroid" in batch else {}
        if self.training and not outputs:
            raise ConfigError("PointGroup needs 'instance_centroid'. Add InstanceParser, and that key to Collect's.")
        if not self.training:
            outputs["seg_logits"] = logits
            outputs |= self._propose(batch["coord"] + shifts.detach(), logits.detach(), batch["offset"])
        return outputs

    def loss_counts(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        """What each term of the loss is the mean over, so that a split batch gives the gradient of the whole."""
        in_instances = self._has_instance(batch).sum()
        labelled = self.criteria.count(batch["segment"])
        return {"seg_loss": labelled, "bias_l1_loss": in_instances, "bias_cosine_loss": in_instances}

    def _has_instance(self, batch: dict[str, Any]) -> Tensor:
        return batch["instance"].reshape(-1) != self.instance_ignore_index

    def _losses(self, batch: dict[str, Any], logits: Tensor, shifts: Tensor) -> dict[str, Any]:
        has_instance = self._has_instance(batch)
        count = has_instance.sum().clamp(min=1)
        wanted = batch["instance_centroid"] - batch["coord"]
        distances = (shifts - wanted).abs().sum(dim=1)
        lengths = (shifts.norm(dim=1) + _EPSILON) * (wanted.norm(dim=1) + _EPSILON)
        cosines = (shifts * wanted).sum(dim=1) / lengths
        terms = {
            "seg_loss": self.criteria(logits, batch["segment"]),
            "bias_l1_loss": (distances * has_instance).sum() / count,
            "bias_cosine_loss": -(cosines * has_instance).sum() / count,
        }
        return {"loss": sum(terms.values()), **terms}

    def _propose(self, centres: Tensor, logits: Tensor, offset: Tensor) -> dict[str, Tensor]:
        probabilities, predicted = F.softmax(logits.float(), dim=1).max(dim=1)
        groups = (cloud_index(offset, len(logits)) * logits.shape[1] + predicted).cpu().numpy()
        points = centres.double().cpu().numpy()
        rows = np.flatnonzero(
            ~np.isin(groups % logits.shape[1], self.segment_ignore_index) & np.isfinite(points).all(1)
        )
        instances = self._cluster(points[rows], groups[rows])
        rows = rows[instances >= 0]
        instances = instances[instances >= 0]

        _, firsts, sizes = np.unique(instances, return_index=True, return_counts=True)
        scores = np.bincount(instances, probabilities.cpu().numpy()[rows]) / sizes
        members = torch.from_numpy(np.stack([instances, rows]))
        shape = (len(sizes), len(logits))
        masks = torch.sparse_coo_tensor(
            members, torch.ones(len(rows), dtype=torch.int32), shape, check_invariants=False
        )
        return {
            "pred_masks": masks.coalesce(),
            "pred_classes": torch.from_numpy(groups[rows[firsts]] % logits.shape[1]),
            "pred_scores": torch.from_numpy(scores).float(),
        }

    def _cluster(self, points: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Each point's instance, or -1."""
        from scipy.spatial import KDTree

        if len(points) == 0:
            return np.empty(0, dtype=np.int64)
        reach = 2 * (np.ptp(points, axis=0).max() + self.radius)  # Farther than any two points of a group.
        places = np.column_stack([2 * reach * groups, points])
        is_dense = np.ones(len(points), dtype=bool)
        if self.cluster_density:
            # `eps` lets the search stop early among centres that pile up.
            distances, _ = KDTree(places).query(
                places, [self.cluster_density], eps=0.1, distance_upper_bound=self.radius
            )
            is_dense = np.isfinite(distances[:, 0])

        components = connected_components(points[is_dense], groups[is_dense], self.radius)
        is_large = np.bincount(components) >= self.fewest_points
        instances = np.full(len(points), -1)
        instances[is_dense] = np.where(is_large, is_large.cumsum() - 1, -1)[components]
        is_left = instances < 0
        if self.assign_leftovers and is_left.any() and not is_left.all():
            _, nearest = KDTree(places[~is_left]).query(places[is_left], distance_upper_bound=reach)
            instances[is_left] = np.append(instances[~is_left], -1)[nearest]
        return instances
