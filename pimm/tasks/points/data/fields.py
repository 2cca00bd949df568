"""Finds our keys, such as `color` and `segment`, among the fields of a cloud file."""

import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from pimm.tasks.points.data.arrays import LABELS
from pimm.tasks.points.data.formats import CloudFile, reading
from pimm.tasks.points.data.formats.base import unpack_colors
from pimm.utils.errors import ConfigError, suggest

#: For each of our keys the file's field, or several, or None to read none.
Fields = Mapping[str, str | Sequence[str] | None]

# Where each key is looked for, in this order, if `fields` does not name it.
_USUAL = {
    "coord": ("coord", "x y z", "xyz", "points", "easting northing elevation", "easting northing height"),
    "color": (
        "color",
        "red green blue",
        "rgb",
        "rgba",
        "colors",
        "colour",
        "diffuse_red diffuse_green diffuse_blue",
        "r g b",
        "rf gf bf",
    ),
    "normal": ("normal", "nx ny nz", "normals", "normal_x normal_y normal_z", "normalx normaly normalz"),
    "strength": ("strength", "intensity"),
    "segment": ("segment", "label", "labels", "class", "classification"),
    "instance": ("instance",),
}
USUAL_KEYS = tuple(_USUAL)
_COLUMNS = re.compile(r"(.+)\[(\d+)(?::(\d+))?\]")


def short_name(name: str) -> str:
    """A field's name without its group, its case, and the `scalar_` that CloudCompare puts before it."""
    return name.rpartition("/")[2].lower().removeprefix("scalar_")


def find_field(file: CloudFile, name: str) -> str | None:
    """The file's spelling of a field's name, if exactly one field has it."""
    if name in file.names:
        return name
    alike = [stored for stored in file.names if short_name(stored) == name.lower()]
    return alike[0] if len(alike) == 1 else None


def locate(file: CloudFile, fields: Fields, optional: Collection[str] = ()) -> dict[str, list[str]]:
    """For each of our keys that the file has, the fields that it is made of.

    The coordinates must be there, and so must whatever `fields` names, apart from labels and the `optional` keys.
    """
    found = {}
    for key in _USUAL | dict(fields):
        if key in fields and fields[key] is None:
            continue
        parts = _named_parts(file, fields[key] or ()) if key in fields else _usual_parts(file, key)
        if parts:
            found[key] = parts
        elif key == "coord" or (key in fields and key not in (*LABELS, *optional)):
            raise ConfigError(describe_missing(str(file.path), file.names, key, fields))
    return found


def describe_missing(source: str, names: Sequence[str], key: str, fields: Fields) -> str:
    """The error for a file that has the fields `names`, and none for `key`."""
    problem = f"none of the usual fields for {key!r}."
    if given := fields.get(key):
        parts = [given] if isinstance(given, str) else list(given)
        absent = next((part for part in parts if part not in names), parts[0])
        problem = f"no field {absent!r}.{suggest(absent, names)}"
    return (
        f"{source} has {problem} Its fields are: {', '.join(names)}. Name the right one, as in fields=dict({key}=...)."
    )


def read_located(file: CloudFile, found: Mapping[str, Sequence[str]]) -> dict[str, np.ndarray]:
    """The arrays that `locate` has found. Colours run from 0 to 255, and an unsigned `strength` from 0 to 1."""
    with reading(file.path):
        arrays = {key: _joined([_read_part(file, part) for part in parts]) for key, parts in found.items()}
    if "normal" in arrays and arrays["normal"].ndim == 1:
        del arrays["normal"]  # Some surveys keep one number of their own under that name.
    if "color" in arrays and arrays["color"].dtype.kind in "iuf":
        is_packed = arrays["color"].ndim == 1 and short_name(found["color"][0]) in ("rgb", "rgba")
        arrays["color"] = unpack_colors(arrays["color"]) if is_packed else _eight_bit(arrays["color"])
    if "strength" in arrays and arrays["strength"].dtype.kind == "u":
        arrays["strength"] = arrays["strength"] / np.float32(np.iinfo(arrays["strength"].dtype).max)
    return arrays


def _usual_parts(file: CloudFile, key: str) -> list[str]:
    for spelling in _USUAL[key]:
        candidates = [[name for name in file.names if short_name(name) == part] for part in spelling.split()]
        if not all(candidates):
            continue
        parts = [find_field(file, part) for part in spelling.split()]
        if None in parts:
            listed = ", ".join(name for names in candidates for name in names)
            raise ConfigError(f"{file.path} has several fields for {key}: {listed}. Choose in `fields`.")
        return [part for part in parts if part is not None]
    return []


def _named_parts(file: CloudFile, given: str | Sequence[str]) -> list[str]:
    """The parts as the file spells them, or nothing if one is missing."""
    parts = []
    for part in [given] if isinstance(given, str) else given:
        name, _ = _split_columns(file, part)
        if (stored := find_field(file, name)) is None:
            return []
        parts.append(stored + part.removeprefix(name))
    return parts


def _eight_bit(color: np.ndarray) -> np.ndarray:
    """From 0..1 or 0..65535. The values tell which, since many files keep 8-bit colours in wider fields."""
    brightest = np.fmax.reduce(color, axis=None, initial=0)
    if brightest > 255:
        return color / np.float32(257)
    if color.dtype.kind == "f" and brightest <= 1:
        return color * 255
    return color


def _split_columns(file: CloudFile, part: str) -> tuple[str, slice | None]:
    """`data[3:6]` and `data[6]` are columns of the field `data`."""
    match = _COLUMNS.fullmatch(part)
    if match is None or part in file.names:
        return part, None
    start = int(match[2])
    return match[1], slice(start, int(match[3] or start + 1))


def _read_part(file: CloudFile, part: str) -> np.ndarray:
    name, columns = _split_columns(file, part)
    values = file.read(name)
    if columns is None:
        return values
    if values.ndim != 2 or columns.stop > values.shape[1]:
        raise ConfigError(f"{file.path} has no columns {part}: {name} has shape {values.shape}.")
    return values[:, columns]


def _joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    values = parts[0] if len(parts) == 1 else np.column_stack(parts)
    return np.asarray(values, dtype=values.dtype.newbyteorder("="))
