"""Draws a sample's cloud in `pimm inspect`."""

from typing import Any

import numpy as np

from pimm.diagnostics.inspect.views import VIEWS, View, ViewedSample, to_bytes
from pimm.tasks.points.drawing import class_colors, draw_cloud, instance_colors
from pimm.writers.media import to_array

_SIDE = 300


@VIEWS.register_module()
def cloud_view(view: View, sample: ViewedSample) -> None:
    if "coord" in sample.fields or "grid_coord" in sample.fields:
        _add_cloud(view, sample.fields, sample.ignore_index)
    elif "global_coord" in sample.fields and "global_offset" in sample.fields:
        size = int(to_array(sample.fields["global_offset"]).reshape(-1)[0])
        principal = {key: sample.fields.get(f"global_{key}") for key in ("coord", "feat")}
        _add_cloud(view, {key: values[:size] for key, values in principal.items() if values is not None}, -1)


def _add_cloud(view: View, fields: dict[str, Any], ignore_index: int) -> None:
    coord = to_array(fields.get("coord", fields.get("grid_coord"))).astype(np.float64)
    if coord.ndim != 2 or coord.shape[1] < 2:
        return
    view.sizes.append(f"{len(coord):,} points")
    coord = np.nan_to_num(np.pad(coord, [(0, 0), (0, 1)])[:, :3])  # A flat cloud gets z = 0.
    colorings = _colorings(fields, len(coord), ignore_index) or {"height": to_bytes(coord[:, [2, 2, 2]]) // 2}
    for key, colors in colorings.items():
        view.pictures[f"points by {key}"] = [draw_cloud(coord, colors, _SIDE)]


def _colorings(fields: dict[str, Any], size: int, ignore_index: int) -> dict[str, np.ndarray]:
    """Colours (size, 3) from each of the labels, the features and the colours that the sample has."""
    colorings: dict[str, np.ndarray] = {}
    for key in ("segment", "instance", "feat", "color"):
        if key not in fields or np.shape(fields[key])[:1] != (size,):
            continue
        columns = to_array(fields[key]).reshape(size, -1)
        if key == "segment":
            labels = columns[:, 0].astype(np.int64)
            colorings[key] = class_colors(np.where(labels == ignore_index, -1, labels))
        elif key == "instance":
            colorings[key] = instance_colors(columns[:, 0].astype(np.int64))
        else:
            colorings[key] = to_bytes(columns[:, np.arange(3) % columns.shape[1]])
    return colorings
