"""Checks the arrays of a stored cloud, and gives them the types that transforms expect."""

from collections.abc import Mapping

import numpy as np

Cloud = dict[str, np.ndarray]

LABELS = ("segment", "instance")
#: The usual features, with their numbers of columns where those are fixed.
_COLUMNS = {"coord": 3, "normal": 3, "color": None, "strength": None}
#: Nearer to the origin than this many metres, float32 holds a tenth of a millimetre.
FAR = 2**10


def checked_cloud(arrays: Mapping[str, np.ndarray], source: str, names: Mapping[str, str]) -> Cloud:
    """`converted_cloud`, for a cloud that must have points."""
    cloud = converted_cloud(arrays, source, names)
    if len(cloud["coord"]) == 0:
        raise ValueError(f"Sample {source}: the cloud is empty: {names.get('coord', 'coord')} has no points.")
    return cloud


def converted_cloud(arrays: Mapping[str, np.ndarray], source: str, names: Mapping[str, str]) -> Cloud:
    """Labels become int32 (N,), and the usual features float32 (N, C). Other arrays pass as they are.

    Coordinates far from the origin become float64, and 16-bit colours run from 0 to 255. An error names `source`,
    and the array by its entry in `names`.
    """
    try:
        cloud = {key: _converted(key, values, names.get(key, key)) for key, values in arrays.items()}
    except ValueError as error:
        raise ValueError(f"Sample {source}: {error}") from None
    size = len(cloud["coord"])
    for key in (*_COLUMNS, *LABELS):
        if size and key in cloud and len(cloud[key]) != size:
            counts = f"{names.get(key, key)} has {len(cloud[key])} rows, but {names.get('coord', 'coord')} has {size}"
            raise ValueError(f"Sample {source}: {counts}.")
    return cloud


def mapped_labels(codes: np.ndarray, table: Mapping[int, int], ignore_index: int, source: str) -> np.ndarray:
    """The class of each code, as int32. In `table`, -1 means ignored. A code that it lacks is an error."""
    known = np.array(sorted(table))
    places = np.searchsorted(known, codes).clip(max=len(known) - 1)
    unknown = codes[known[places] != codes]
    if unknown.size:
        raise ValueError(
            f"Sample {source} has the label codes {np.unique(unknown)[:10].tolist()}, which its table lacks. "
            "In label_map, give each code a class, or -1 to ignore it."
        )
    classes = np.array([table[code] for code in known], dtype=np.int32)
    classes[classes == -1] = ignore_index
    return classes[places]


def _converted(key: str, values: np.ndarray, name: str) -> np.ndarray:
    if key not in LABELS and key not in _COLUMNS:
        return values
    if values.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold numbers, not {values.dtype}.")
    if key in LABELS:
        return _labels(values, name)
    dtype = np.float64 if key == "coord" and _needs_float64(values) else np.float32
    features = _features(values, name, _COLUMNS[key], dtype)
    # By its values, since many files keep 8-bit colours in 16-bit fields.
    if key == "color" and values.dtype == np.uint16 and values.max(initial=0) > 255:
        return features / 257
    return features


def _needs_float64(coord: np.ndarray) -> bool:
    if coord.dtype == np.float32 or coord.size == 0:
        return False
    return bool(coord.max() > FAR or float(coord.min()) < -FAR)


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
    if values.ndim == 1 and (columns is None or values.size == 0):
        values = values[:, None]
    if values.ndim != 2 or (values.size and columns not in (None, values.shape[1])):
        raise ValueError(f"{name} has shape {values.shape}, and must be (points, {columns or 'channels'}).")
    values = np.ascontiguousarray(values, dtype=dtype)
    if not np.isfinite(values).all():
        raise ValueError(f"{name} holds NaN or infinity, first in row {np.isfinite(values).all(axis=1).argmin()}.")
    return values
