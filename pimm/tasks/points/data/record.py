"""What a run remembers of its scans, and how another scan is brought to the same scale."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from pimm.utils.errors import ConfigError

RECORD_VERSION = 1
#: The names among a run's records: the `Record`, and the settings that fine-tuning takes over.
SCANS = "point_scans"
TRAINING = "point_training"

#: The low and the high end of each column's usual values.
Range = list[list[float]]

#: Intensities whose range is within this factor of the run's are taken to be on its scale.
_SAME_SCALE = 3
#: From one of 8 bits, 16 bits and 0..1 to another.
_CONVERSIONS = (1, 257, 1 / 257, 65535, 1 / 65535)
#: Another feature is refused when it lies this many of the run's ranges away from them.
_OUT_OF_RANGE = 20
#: Fewer points than this say nothing about the scale of a feature.
_FEWEST_POINTS = 32
_SAMPLE_POINTS = 200_000
_MEANINGS = {"color": "colour", "strength": "intensity", "normal": "normals"}


@dataclass(frozen=True)
class Record:
    """The features and the geometry of a run's training scans."""

    #: The features, `coord` first, with their numbers of columns.
    features: dict[str, int]
    #: For the features that have no fixed scale.
    ranges: dict[str, Range]
    #: The features that some training scans lack. The model has learnt to do without them.
    optional: list[str]
    #: The metres in one unit of the coordinates.
    unit: float
    #: The usual distance from a point to its nearest neighbour, in that unit.
    spacing: float

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Record":
        if not isinstance(stored, Mapping) or stored.get("version") != RECORD_VERSION:
            raise ConfigError(
                f"record must be the dict that survey() returns, of version {RECORD_VERSION}. "
                "If a newer pimm wrote it, upgrade."
            )
        ranges = {key: [list(end) for end in ends] for key, ends in stored["ranges"].items()}
        return cls(dict(stored["features"]), ranges, list(stored["optional"]), stored["unit"], stored["spacing"])

    def restricted_to(self, keys: Collection[str]) -> "Record":
        """With only those features that the model reads."""
        return replace(self, features={key: width for key, width in self.features.items() if key in keys})

    def to_dict(self) -> dict[str, Any]:
        return {"version": RECORD_VERSION, **asdict(self)}


def describe_feature(key: str) -> str:
    """The key, with the word that users know it by."""
    return f"{key} ({_MEANINGS[key]})" if key in _MEANINGS else key


def sampled(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Enough of these rows, evenly spread, to estimate quantiles: float64 (M, columns)."""
    chosen = values[rows[:: len(rows) // _SAMPLE_POINTS + 1]]
    return chosen.reshape(len(chosen), int(np.prod(values.shape[1:]))).astype(np.float64)


def is_blank(values: np.ndarray, rows: np.ndarray) -> bool:
    """Whether a feature was never filled in. A LAS file has the fields of its point format in any case."""
    if len(rows) < _FEWEST_POINTS:
        return False
    if np.ptp(sampled(values, rows), axis=0).any():
        return False
    return not np.ptp(values[rows].astype(np.float32), axis=0).any()


def usual_range(key: str, sample: np.ndarray) -> Range:
    """From the 1st to the 99th percentile of each column. An intensity counts from 0, unless it is signed."""
    low, high = np.quantile(sample, [0.01, 0.99], axis=0)
    is_flat = low == high
    low = np.where(is_flat, sample.min(axis=0), low)
    high = np.where(is_flat, sample.max(axis=0), high)
    if key == "strength":
        low = np.minimum(low, 0)
    return [low.tolist(), high.tolist()]


def intensity_scaling(found: Range, wanted: Range) -> tuple[np.ndarray, np.ndarray] | None:
    """The gain and the offset that bring intensities to the `wanted` range, or None if they are on its scale.

    A change of bit depth is undone exactly. Any other sensor's range is stretched over the wanted one.
    """
    low, high = np.array(found)
    wanted_low, wanted_high = np.array(wanted)
    span = high - low
    wanted_span = wanted_high - wanted_low
    if not (span > 0).all() or not (wanted_span > 0).all():
        return None
    for factor in _CONVERSIONS:
        ratio = factor * span / wanted_span
        starts_alike = np.abs(factor * low - wanted_low) <= wanted_span / 4
        if np.all((ratio >= 1 / _SAME_SCALE) & (ratio <= _SAME_SCALE) & starts_alike):
            return None if factor == 1 else (np.full_like(span, factor), np.zeros_like(span))
    gain = wanted_span / span
    return gain, wanted_low - gain * low


def check_in_range(key: str, sample: np.ndarray, wanted: Range, source: str) -> None:
    """Refuse a feature that is plainly another quantity than the run's, or in another unit."""
    if len(sample) < _FEWEST_POINTS:
        return
    low, high = np.array(wanted)
    middle = np.median(sample, axis=0)
    distance = np.maximum(low - middle, middle - high)
    is_outside = (high > low) & (distance > _OUT_OF_RANGE * (high - low))
    if is_outside.any():
        column = int(is_outside.argmax())
        raise ConfigError(
            f"{source}: {key} lies around {middle[column]:g}, and in the run's scans from {low[column]:g} to "
            f"{high[column]:g}. Convert it, or name another field for {key} in `fields`."
        )
