"""Draws a sample's cloud in `pimm inspect`."""

from typing import Any

import numpy as np

from pimm.diagnostics.inspect.views import VIEWS, View, ViewedSample, to_bytes
from pimm.tasks.points.drawing import class_colors, draw_cloud
from pimm.writers.media import to_array

_SIDE = 300


@VIEWS.register_module()
def cloud_view(view: View, sample: ViewedSample) -> None:
    if "coord" in sample.fields or "grid_coord" in sample.fields:
        _add_cloud(view, sample.fields, sample.ignore_index)


def _add_cloud(view: View, fields: dict[str, Any], ignore_index: int) -> None:
    coord = to_array(fields.get("coord", fields.get("grid_coord"))).astype(np.float64)
    if coord.ndim != 2 or coord.shape[1] < 2:
        return
    view.sizes.append(f"{len(coord):,} points")
    coord = np.nan_to_num(np.pad(coord, [(0, 0), (0, 1)])[:, :3])
    per_point = {key: to_array(own) for key, own in fields.items() if np.shape(own)[:1] == (len(coord),)}
    colors = {}
    if "segment" in per_point:
        labels = per_point["segment"].reshape(len(coord), -1)[:, 0].astype(np.int64)
        colors["segment"] = class_colors(np.where(labels == ignore_index, -1, labels))
    for key in per_point.keys() & {"color", "feat"}:
        colors[key] = to_bytes(np.resize(per_point[key].reshape(len(coord), -1).T, (3, len(coord))).T)
    for key, own in sorted(colors.items() or [("height", to_bytes(coord[:, [2, 2, 2]]) // 2)], reverse=True):
        view.pictures[f"points by {key}"] = [draw_cloud(coord, own, _SIDE)]
