"""Draws one tag of all runs as inline SVG."""

import json
import math
from collections.abc import Mapping, Sequence

import numpy as np

from pimm.diagnostics.report.curves import Buckets, Curve
from pimm.diagnostics.report.markup import Markup, colour_of, element, number_text, swatch

_WIDTH = 360
_HEIGHT = 190
_LEFT = 50
_RIGHT = 346
_TOP = 8
_BOTTOM = 168
_LOG_RATIO = 100
_MOST_DOTS = 40


class Axis:
    """Maps values onto the stretch from `start` to `stop`, and chooses round values to mark."""

    def __init__(self, low: float, high: float, start: float, stop: float, is_log: bool = False) -> None:
        self.start = start
        self.stop = stop
        self.is_log = is_log
        self.low, self.high = self._scaled(np.array([low, high])).tolist()
        if self.high - self.low <= 1e-9 * abs(self.high) + 1e-300:
            margin = abs(self.high) / 10 if abs(self.high) > 1e-290 else 1
            self.low = self.low - margin
            self.high = self.high + margin

    def _scaled(self, values: np.ndarray) -> np.ndarray:
        return np.log10(values) if self.is_log else values.clip(-1e307, 1e307)

    def place(self, values: np.ndarray) -> np.ndarray:
        return self.start + (self._scaled(values) - self.low) / (self.high - self.low) * (self.stop - self.start)

    def ticks(self, whole: bool = False) -> list[tuple[float, str]]:
        """The place and the label of each mark."""
        rough = (self.high - self.low) / 5
        power = 10.0 ** math.floor(math.log10(rough))
        spacing = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        if whole or self.is_log:
            spacing = max(spacing, 1)
        multiples = np.arange(math.ceil(self.low / spacing), math.floor(self.high / spacing) + 1) * spacing
        values = 10.0**multiples if self.is_log else multiples
        return list(zip(self.place(values).tolist(), map(_tick_text, values.tolist()), strict=True))


def _tick_text(value: float) -> str:
    for scale, suffix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if 1 <= abs(value) / scale < 1000:
            return f"{value / scale:.6g}{suffix}"
    if value and not 1e-3 <= abs(value) < 1e3:
        return np.format_float_scientific(value, precision=5, trim="-", exp_digits=1).replace(".e", "e")
    return f"{value:.6g}"


def draw_chart(
    tag: str, curves: Sequence[tuple[int, str, Curve]], points: int, spikes: Mapping[int, Sequence[int]]
) -> Markup:
    """One chart, with a line of at most `points` points for each run that logged `tag`.

    `curves` has each such run's number and name. `spikes` has steps to point at, by the run's number.
    """
    series = [curve.buckets(points) for _, _, curve in curves]
    x = Axis(
        min(0, *(buckets.first[0] for buckets in series)), max(buckets.last[-1] for buckets in series), _LEFT, _RIGHT
    )
    y = _value_axis(tag, [curve for _, _, curve in curves])
    lines = [_draw(index, buckets, x, y) for (index, _, _), buckets in zip(curves, series, strict=True)]
    for index, _, _ in curves:
        if spiked := spikes.get(index):
            tips = "".join(f"M{at:.1f},{_TOP}l-3-6h6z" for at in np.unique(x.place(np.array(spiked)).round()))
            lines.append(element("path", element("title", "spike"), d=tips, class_=f"spike {colour_of(index)}"))
    cursor = element("path", d=f"M0 {_TOP}V{_BOTTOM}", class_="cursor")
    return element(
        "figure",
        element("figcaption", element("bdi", tag), element("small", "log scale") if y.is_log else None),
        element("svg", _grid(x, y), lines, cursor, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=tag),
        element("ul", [_legend(*curve, buckets, x) for curve, buckets in zip(curves, series, strict=True)]),
        class_="chart",
        data_tag=tag,
    )


def _value_axis(tag: str, curves: Sequence[Curve]) -> Axis:
    """A positive loss that spans a wide range gets a log scale."""
    low = min((curve.lowest.value for curve in curves if curve.lowest), default=0)
    high = max((curve.highest.value for curve in curves if curve.highest), default=1)
    is_log = low > 0 and "loss" in tag.lower() and high / low >= _LOG_RATIO
    return Axis(low, high, _BOTTOM - 5, _TOP, is_log)


def _grid(x: Axis, y: Axis) -> list[Markup]:
    parts = []
    for at, label in y.ticks():
        parts.append(element("path", d=f"M{_LEFT} {at:.1f}H{_RIGHT}", class_="grid"))
        parts.append(element("text", label, x=_LEFT - 6, y=f"{at + 3.5:.1f}", text_anchor="end"))
    for at, label in x.ticks(whole=True):
        parts.append(element("text", label, x=f"{at:.1f}", y=_HEIGHT - 6, text_anchor="middle"))
    return parts


def _draw(index: int, buckets: Buckets, x: Axis, y: Axis) -> Markup:
    """The line of the means, a band out to the extremes, and a cross under each bucket with a non-finite value."""
    across = x.place((buckets.first + buckets.last) / 2)
    mean, low, high = y.place(np.array([buckets.mean, buckets.low, buckets.high]))
    kept = np.flatnonzero(buckets.finite)
    stretches = [part for part in np.split(kept, np.flatnonzero(np.diff(kept) > 1) + 1) if len(part)]

    def through(rows: np.ndarray, heights: np.ndarray) -> str:
        return " ".join(map("{:.1f},{:.1f}".format, across[rows].tolist(), heights[rows].tolist()))

    dotted = kept if len(kept) <= _MOST_DOTS else [part[0] for part in stretches if len(part) == 1]
    paths = {
        "band": [f"M{through(part, high)} {through(part[::-1], low)}Z" for part in stretches if buckets.rows.max() > 1],
        "line": [f"M{through(part, mean)}" for part in stretches],
        "dots": [f"M{across[row]:.1f},{mean[row]:.1f}h0" for row in dotted],
        "fault": [f"M{at - 3:.1f},{_BOTTOM - 3}l6 6m0-6l-6 6" for at in across[buckets.finite < buckets.rows]],
    }
    drawn = [element("path", d=Markup("".join(parts)), class_=kind) for kind, parts in paths.items() if parts]
    return element("g", drawn, class_=colour_of(index))


def _legend(index: int, name: str, curve: Curve, buckets: Buckets, x: Axis) -> Markup:
    """The run's last value, which the page's script replaces with the one under the pointer."""
    places = x.place((buckets.first + buckets.last) / 2).round(1).tolist()
    columns = zip(places, buckets.first.tolist(), buckets.last.tolist(), buckets.mean.tolist(), strict=True)
    points = [[at, int(first), int(last), float(f"{mean:.5g}")] for at, first, last, mean in columns]
    written = json.dumps(points, separators=(",", ":")).replace("NaN", "null").replace("Infinity", "1e999")
    fault = f"{curve.nonfinite:,} not finite, from step {curve.first_nonfinite:,}" if curve.nonfinite else None
    return element(
        "li",
        swatch(index),
        element("bdi", name),
        element("output", number_text(curve.last.value)),
        fault and element("em", fault),
        data_points=Markup(written),
    )
