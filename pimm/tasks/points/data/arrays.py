"""Checks the arrays of a stored cloud, and gives them the types that transforms expect."""

from collections.abc import Mapping

import numpy as np

LABELS = ("segment", "instance")
_COLUMNS = {"coord": 3, "normal": 3, "color": None, "strength": None}
_FAR = 2**10  # Nearer to the origin than this many metres, float32 holds a tenth of a millimetre.


def checked_cloud(arrays: Mapping[str, np.ndarray], source: str, names: Mapping[str, str]) -> dict[str, np.ndarray]:
    """Labels become int32 (N,), and the usual features float32 (N, C). Other arrays pass as they are.

    Coordinates far from the origin become float64, and 16-bit colours run from 0 to 255. An error names `source`,
    and the array by its entry in `names`.
    """
    try:
        cloud = {key: _converted(key, values, names.get(key, key)) for key, values in arrays.items()}
        size, coord_name = len(cloud["coord"]), names.get("coord", "coord")
        if not size:
            raise ValueError(f"the cloud is empty: {coord_name} has no points.")
        for key in (*_COLUMNS, *LABELS):
            if key in cloud and len(cloud[key]) != size:
                raise ValueError(f"{names.get(key, key)} has {len(cloud[key])} rows, but {coord_name} has {size}.")
    except ValueError as error:
        raise ValueError(f"Sample {source}: {error}") from None
    return cloud


def mapped_labels(codes: np.ndarray, table: Mapping[int, int], ignore_index: int, source: str) -> np.ndarray:
    """The class of each code, as int32. In `table`, -1 means ignored. A code that it lacks is an error."""
    known = np.array(sorted(table))
    places = np.searchsorted(known, codes).clip(max=len(known) - 1)
    if (strange := codes[known[places] != codes]).size:
        raise ValueError(
            f"Sample {source} has the label codes {np.unique(strange)[:10].tolist()}, which its table lacks. "
            "In label_map, give each code a class, or -1 to ignore it."
        )
    return np.array([ignore_index if table[code] == -1 else table[code] for code in known], dtype=np.int32)[places]


def _converted(key: str, values: np.ndarray, name: str) -> np.ndarray:
    if key not in LABELS and key not in _COLUMNS:
        return values
    if values.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold numbers, not {values.dtype}.")
    if key in LABELS:
        return _labels(values, name)
    is_far = (
        key == "coord" and values.dtype != np.float32 and values.size and max(values.max(), -float(values.min())) > _FAR
    )
    features = _features(values, name, _COLUMNS[key], np.float64 if is_far else np.float32)
    # By its values, since many files keep 8-bit colours in 16-bit fields.
    is_deep = key == "color" and values.dtype == np.uint16 and values.max(initial=0) > 255
    return features / 257 if is_deep else features


def _labels(values: np.ndarray, name: str) -> np.ndarray:
    if values.ndim == 0 or values.size != len(values):
        raise ValueError(f"{name} has shape {values.shape}, and must hold one label per point.")
    values = values.reshape(-1)
    with np.errstate(invalid="ignore"):
        labels = values.astype(np.int32)
    if (labels != values).any():
        raise ValueError(f"{name} holds {values[labels != values][0]}, and labels must be whole numbers of 32 bits.")
    return labels


def _features(values: np.ndarray, name: str, columns: int | None, dtype: type) -> np.ndarray:
    if values.ndim == 1 and (columns is None or not values.size):
        values = values[:, None]
    if values.ndim != 2 or (values.size and columns not in (None, values.shape[1])):
        raise ValueError(f"{name} has shape {values.shape}, and must be (points, {columns or 'channels'}).")
    values = np.ascontiguousarray(values, dtype=dtype)
    if not np.isfinite(values).all():
        raise ValueError(f"{name} holds NaN or infinity, first in row {np.isfinite(values).all(axis=1).argmin()}.")
    return values
