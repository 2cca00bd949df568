"""What the evaluator and the tester of instances share."""

from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pimm.tasks.points.instances.precision import ClassPrecision, Matches, Proposals, match_cloud
from pimm.tasks.points.transforms.points import checked_inverse
from pimm.utils.errors import ConfigError
from pimm.utils.registry import type_name


def proposals_of(outputs: Mapping[str, Tensor]) -> Proposals:
    """From a model's `pred_masks`, dense or sparse, `pred_classes` and `pred_scores`."""
    from scipy.sparse import csr_matrix

    if not {"pred_masks", "pred_classes", "pred_scores"} <= outputs.keys():
        raise ConfigError("The model returns no 'pred_masks', 'pred_classes' and 'pred_scores', so finds no instances.")
    masks = outputs["pred_masks"].cpu().to_sparse().coalesce()
    instances, points = masks.indices().numpy()
    members = csr_matrix((np.ones_like(points), (instances, points)), shape=tuple(masks.shape))
    return Proposals(members, outputs["pred_classes"].cpu().numpy(), outputs["pred_scores"].double().cpu().numpy())


def instance_of_points(proposals: Proposals) -> np.ndarray:
    """Each point's instance, or -1. Where masks overlap, the one with the higher score wins."""
    members = proposals.masks.tocoo()
    order = np.argsort(proposals.scores[members.row], kind="stable")
    instance = np.full(members.shape[1], -1, dtype=np.int64)
    instance[members.col[order]] = members.row[order]
    return instance


def on_original_points(proposals: Proposals, cloud: Mapping[str, Any]) -> Proposals:
    """From the points that the model saw to those before thinning, if the batch has kept their labels."""
    from scipy.spatial import KDTree

    if "origin_instance" not in cloud:
        return proposals
    if "inverse" in cloud:
        rows = checked_inverse(cloud["inverse"], "The held-out data").cpu().numpy()
    elif "origin_coord" in cloud:
        _, rows = KDTree(cloud["coord"].cpu().numpy()).query(cloud["origin_coord"].cpu().numpy())
    else:
        raise ConfigError("'origin_instance' needs 'inverse' beside it. Give GridSample return_inverse=True.")
    return proposals._replace(masks=proposals.masks.tocsc()[:, rows].tocsr())


def ask_for_inverse(dataset: MutableMapping[str, Any] | None) -> None:
    """Edit a dataset's config so that it says which kept point stands for each original one.

    Pointcept's configs look for the nearest point instead, after they have moved only one of the two clouds.
    """
    if dataset is None or _transforms_named(dataset, "SphereCrop", "RandomDropout"):
        return
    grids = _transforms_named(dataset, "GridSample")
    collects = [entry for entry in _transforms_named(dataset, "Collect") if "origin_instance" in entry["keys"]]
    if len(grids) != 1 or not collects or "inverse" in collects[0]["keys"]:
        return
    changed = {
        id(grids[0]): {**grids[0], "return_inverse": True},
        id(collects[0]): {**collects[0], "keys": [*collects[0]["keys"], "inverse"]},
    }
    dataset["transform"] = [changed.get(id(entry), entry) for entry in dataset["transform"]]


def _transforms_named(dataset: Mapping[str, Any], *names: str) -> list[Mapping[str, Any]]:
    entries = dataset.get("transform") or ()
    return [entry for entry in entries if isinstance(entry, Mapping) and type_name(entry) in names]


@dataclass(frozen=True)
class InstanceScorer:
    segment_ignore_index: Sequence[int]
    instance_ignore_index: int
    min_points: int

    def match(self, proposals: Proposals, cloud: Mapping[str, Any]) -> list[Matches]:
        """`proposals` are on the original points of `cloud`, a batch of one."""
        prefix = "origin_" if "origin_instance" in cloud else ""
        if f"{prefix}segment" not in cloud or f"{prefix}instance" not in cloud:
            raise ConfigError(f"Scoring instances needs '{prefix}segment' and '{prefix}instance' among Collect's keys.")
        segment, instance = (
            torch.as_tensor(cloud[f"{prefix}{key}"]).reshape(-1).cpu().numpy() for key in ("segment", "instance")
        )
        return match_cloud(
            proposals, segment, instance, self.segment_ignore_index, self.instance_ignore_index, self.min_points
        )


def class_name(label: int, names: Sequence[str] | None) -> str:
    return str(names[label]) if names and 0 <= label < len(names) else str(label)


def table_lines(rows: Sequence[ClassPrecision], names: Sequence[str] | None) -> list[str]:
    width = max([len("Class"), *(len(class_name(row.label, names)) for row in rows)])
    lines = [f"  {'Class':<{width}} {'AP':>7} {'AP50':>7} {'AP25':>7} {'Instances':>10}"]
    for row in rows:
        values = f"{row.mean:>7.4f} {row.at_50:>7.4f} {row.at_25:>7.4f} {row.instances:>10,}"
        lines.append(f"  {class_name(row.label, names):<{width}} {values}")
    return lines
