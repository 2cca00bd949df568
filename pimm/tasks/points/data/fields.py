"""Finds our keys among a cloud file's fields."""

import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from pimm.tasks.points.data.arrays import checked_cloud
from pimm.tasks.points.data.formats import CloudFile, reading
from pimm.utils.errors import ConfigError, suggest

Fields = Mapping[str, str | Sequence[str] | None]

# Where each key is looked for, in this order, if `fields` does not name it.
_USUAL = {
    "coord": ("coord", "x y z", "xyz", "points"),
    "color": ("color", "red green blue", "rgb", "colors"),
    "normal": ("normal", "nx ny nz", "normals"),
    "strength": ("strength", "intensity"),
    "segment": ("segment", "label", "labels", "class", "classification"),
    "instance": ("instance",),
}
_COLUMNS = re.compile(r"(.+)\[(\d+)(?::(\d+))?\]")


def locate(file: CloudFile, fields: Fields, needed: Collection[str]) -> dict[str, list[str]]:
    """For each of our keys that the file has, the fields that it is made of.

    A key that `fields` names must be there, as must those `needed`. Labels are the exception, unless they are needed.
    """
    # CloudCompare saves the field Label as scalar_Label.
    by_short_name: dict[str, list[str]] = {}
    for name in file.names:
        by_short_name.setdefault(name.rpartition("/")[2].lower().removeprefix("scalar_"), []).append(name)
    found = {}
    for key in _USUAL | dict(fields):
        if key not in fields:
            short = next((names.split() for names in _USUAL[key] if set(names.split()) <= set(by_short_name)), [])
            parts = [name for part in short for name in ([part] if part in file.names else by_short_name[part])]
            if len(parts) > len(short):
                raise ConfigError(f"{file.path} has several fields for {key}: {', '.join(parts)}. Choose in `fields`.")
            problem = "" if parts else f"none of the usual fields for {key!r}."
        elif (given := fields[key]) is None:
            continue
        else:
            parts = [given] if isinstance(given, str) else list(given)
            absent = [part for part in parts if _split(file, part)[0] not in file.names]
            problem = f"no field {absent[0]!r}.{suggest(absent[0], file.names)}" if absent else ""
        if not problem:
            found[key] = parts
        elif key in needed or (key in fields and key not in ("segment", "instance")):
            advice = f"Name the right one, as in fields=dict({key}=...)."
            raise ConfigError(f"{file.path} has {problem} Its fields are: {', '.join(file.names)}. {advice}")
    return found


def read_fields(file: CloudFile, fields: Fields, needed: Collection[str] = ("coord",)) -> dict[str, np.ndarray]:
    """The file's cloud, checked. Colours run from 0 to 255, and an unsigned integer `strength` from 0 to 1."""
    found = locate(file, fields, needed)
    with reading(file.path):
        arrays = {key: _joined([_read(file, part) for part in parts]) for key, parts in found.items()}
    if "color" in arrays and arrays["color"].dtype.kind in "iuf":
        arrays["color"] = _eight_bit(arrays["color"])
    if "strength" in arrays and arrays["strength"].dtype.kind == "u":
        arrays["strength"] = arrays["strength"] / np.float32(np.iinfo(arrays["strength"].dtype).max)
    try:
        cloud = checked_cloud(arrays, str(file.path), {key: ", ".join(parts) for key, parts in found.items()})
    except ValueError as error:
        raise ConfigError(str(error)) from None
    for key, values in cloud.items():
        if values.shape[:1] != cloud["coord"].shape[:1]:
            raise ConfigError(f"{file.path}: {key} has shape {values.shape}, for {len(cloud['coord'])} points.")
    return cloud


def _eight_bit(color: np.ndarray) -> np.ndarray:
    """From 0..1 or 0..65535. The values tell which, since many files keep 8-bit colours in wider fields."""
    brightest = color.max(initial=0)
    if brightest > 255:
        return color / np.float32(257)
    return color * 255 if color.dtype.kind == "f" and brightest <= 1 else color


def _split(file: CloudFile, part: str) -> tuple[str, slice | None]:
    """`data[3:6]` and `data[6]` are columns of the field `data`."""
    if part in file.names or not (match := _COLUMNS.fullmatch(part)):
        return part, None
    return match[1], slice(int(match[2]), int(match[3] or int(match[2]) + 1))


def _read(file: CloudFile, part: str) -> np.ndarray:
    name, columns = _split(file, part)
    values = file.read(name)
    if columns is not None and (values.ndim != 2 or columns.stop > values.shape[1]):
        raise ConfigError(f"{file.path} has no columns {part}: {name} has shape {values.shape}.")
    return values if columns is None else values[:, columns]


def _joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    values = parts[0] if len(parts) == 1 else np.column_stack(parts)
    return np.asarray(values, dtype=values.dtype.newbyteorder("="))
