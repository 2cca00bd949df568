"""The units of a scan's coordinates, and their conversion."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from pimm.utils.errors import ConfigError, import_extra

if TYPE_CHECKING:
    from pyproj import CRS

METRES_PER_UNIT = {"m": 1.0, "cm": 0.01, "mm": 0.001, "ft": 0.3048, "us-ft": 1200 / 3937}
DEGREES = "degree"
_EPSG_UNITS = {9001: "m", 9002: "ft", 9003: "us-ft"}


@dataclass(frozen=True)
class Frame:
    """The metres in one unit of x and y, and in one unit of z."""

    horizontal: float
    vertical: float
    #: Set where x and y are a longitude and a latitude in this system. They are then projected to metres.
    geographic: "CRS | None" = None


def check_unit(unit: str | None) -> None:
    if unit is not None and unit != DEGREES and unit not in METRES_PER_UNIT:
        raise ConfigError(f"unit={unit!r} must be one of {', '.join([*METRES_PER_UNIT, DEGREES])}.")


def frame_of_unit(unit: str) -> Frame:
    """Degrees are taken to be WGS 84's, with heights in metres."""
    check_unit(unit)
    if unit == DEGREES:
        return Frame(1.0, 1.0, import_extra("pyproj", "points").CRS.from_epsg(4326))
    return Frame(METRES_PER_UNIT[unit], METRES_PER_UNIT[unit])


def frame_of_crs(crs: "CRS", vertical: float | None = None) -> Frame | None:
    """`vertical` serves a system without heights. Without either, heights are in the unit of x and y."""
    axes = {axis.direction: axis.unit_conversion_factor for axis in crs.axis_info}
    vertical = axes.pop("up", vertical)
    if not axes:
        return None
    if crs.is_geographic:
        return Frame(1.0, vertical or 1.0, crs.geodetic_crs)
    horizontal = next(iter(axes.values()))
    return Frame(horizontal, vertical or horizontal)


def metres_per_epsg_unit(code: int | None) -> float | None:
    return METRES_PER_UNIT[_EPSG_UNITS[code]] if code in _EPSG_UNITS else None


def unit_name(metres: float) -> str:
    names = [name for name, length in METRES_PER_UNIT.items() if np.isclose(length, metres, rtol=1e-7)]
    return names[0] if names else f"units of {metres:g} m"


def converted(coord: np.ndarray, frame: Frame, unit: float | None) -> np.ndarray:
    """`coord` (N, 3) in units of that many metres. With None, only degrees are converted, to metres."""
    if frame.geographic is not None:
        coord = _projected(coord, frame.geographic)
        unit = unit or 1.0
    if unit is None:
        return coord
    factors = np.array([frame.horizontal, frame.horizontal, frame.vertical]) / unit
    # The two feet differ by two parts in a million, which no model notices.
    if np.allclose(factors, 1, rtol=1e-5):
        return coord
    return coord * factors


def _projected(coord: np.ndarray, crs: "CRS") -> np.ndarray:
    """Transverse Mercator, about the meridian of the cloud's UTM zone, so that neighbouring files share a plane."""
    pyproj = import_extra("pyproj", "points")
    low, (longitude, latitude), high = np.nanquantile(coord[:, :2], [0.02, 0.5, 0.98], axis=0)
    if (np.maximum(-low, high) > (360, 90)).any():
        raise ValueError(
            f"it is said to be in degrees, but lies at x={longitude:,.0f}, y={latitude:,.0f}. "
            "Give its unit, as in unit='m'"
        )
    meridian = longitude // 6 * 6 + 3
    conversion = pyproj.crs.coordinate_operation.TransverseMercatorConversion(0, meridian, false_easting=500_000)
    plane = pyproj.crs.ProjectedCRS(conversion, geodetic_crs=crs.to_2d())
    transformer = pyproj.Transformer.from_crs(crs.to_2d(), plane, always_xy=True)
    x, y = transformer.transform(coord[:, 0], coord[:, 1])
    return np.column_stack([x, y, coord[:, 2]])


def looks_like_degrees(coord: np.ndarray) -> bool:
    """Whether the cloud is a needle far from the origin, as a scan in longitude, latitude and metres is."""
    sample = coord[:: len(coord) // 10_000 + 1]
    sample = sample[np.isfinite(sample).all(axis=1)]
    if len(sample) < 10:
        return False
    low, middle, high = np.quantile(sample, [0.05, 0.5, 0.95], axis=0)
    width = (high - low)[:2].max()
    is_on_globe = abs(middle[0]) <= 360 and abs(middle[1]) <= 90
    return bool(is_on_globe and 0 < 20 * width < min(high[2] - low[2], np.abs(middle[:2]).max()))
