"""Pictures of clouds and of their scores, as uint8 (height, width, 3) arrays."""

import colorsys
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

Color = tuple[int, int, int]

_WHITE = (255, 255, 255)
_BLACK = (0, 0, 0)
_UNLABELLED = (150, 150, 150)
_BLUE = np.array([20, 70, 160])
#: The legend of `draw_errors`.
ERROR_LEGEND = [("right", (120, 160, 200)), ("wrong", (225, 30, 30)), ("no label", (215, 215, 215))]

_INSTANCE_SHADES = 89
_FONT_SIZE = 13
_LINE = 20
_LONGEST_NAME = 32
_MOST_LEGEND_ENTRIES = 24
_MOST_CLASSES_WITH_NUMBERS = 24


def class_colors(classes: np.ndarray) -> np.ndarray:
    """uint8 (N, 3). Neighbouring classes lie far apart in hue, and negative ones are grey."""
    shades = []
    for number in range(int(classes.max(initial=0)) + 1):
        hue = (0.58 + 0.381966 * number) % 1  # Steps of the golden angle.
        saturation = (0.8, 0.55)[number // 5 % 2]
        brightness = (0.95, 0.7)[number // 8 % 2]
        shades.append(colorsys.hsv_to_rgb(hue, saturation, brightness))
    palette = np.vstack([255 * np.array(shades), _UNLABELLED]).astype(np.uint8)
    return palette[np.maximum(classes, -1)]


def instance_colors(ids: np.ndarray) -> np.ndarray:
    """uint8 (N, 3). Negative ids, which mean none, are grey."""
    _, numbers = np.unique(ids, return_inverse=True)
    return class_colors(np.where(ids < 0, -1, numbers % _INSTANCE_SHADES))


def feature_colors(features: np.ndarray) -> np.ndarray:
    """uint8 (N, 3): the first three principal components of `features` (N, C) as red, green and blue."""
    centred = features - features.mean(axis=0)
    _, axes = np.linalg.eigh(centred.T @ centred)
    axes = np.resize(axes[:, ::-1].T, (3, len(axes))).T
    axes *= np.sign(axes[np.abs(axes).argmax(axis=0), range(3)])  # So that the colours do not flip between steps.
    components = centred @ axes
    low, high = np.quantile(components, [0.02, 0.98], axis=0)
    return (255 * ((components - low) / np.where(high > low, high - low, 1)).clip(0, 1)).astype(np.uint8)


def class_legend(classes: np.ndarray, names: Sequence[str] | None) -> list[tuple[str, Color]]:
    """The name and colour of the commonest classes that occur, in the order of their numbers."""
    counts = np.bincount(classes[classes >= 0])
    commonest = np.argsort(-counts, kind="stable")[: min(np.count_nonzero(counts), _MOST_LEGEND_ENTRIES)]
    present = np.sort(commonest)
    return [
        (str(names[number]) if names else str(number), (red, green, blue))
        for number, (red, green, blue) in zip(present.tolist(), class_colors(present).tolist(), strict=True)
    ]


def draw_cloud(coord: np.ndarray, colors: np.ndarray, size: int) -> np.ndarray:
    """The cloud from above one corner, with z up, in a square of `size` pixels. Farther points are darker."""
    right = np.array([0.866, -0.5, 0])
    up = np.array([0.41, 0.709, 0.574])
    view = (coord - coord.mean(axis=0)) @ np.stack([right, -up, np.cross(right, up)], axis=1)
    return _draw_view(view, colors, size)


def draw_from_above(coord: np.ndarray, colors: np.ndarray, size: int) -> np.ndarray:
    """The cloud as on a map, with y up."""
    return _draw_view((coord - coord.mean(axis=0)) * (1, -1, 1), colors, size)


def draw_errors(coord: np.ndarray, labels: np.ndarray, prediction: np.ndarray, size: int) -> np.ndarray:
    """From above, in the colours of `ERROR_LEGEND`. Nothing hides a wrong point. Negative labels are none."""
    outcome = np.where(labels < 0, 2, labels != prediction)
    lifted = coord.astype(np.float64)
    lifted[:, 2] += (outcome == 1) * (np.ptp(lifted[:, 2]) + 1)
    return draw_from_above(lifted, np.array([color for _, color in ERROR_LEGEND])[outcome], size)


def _draw_view(view: np.ndarray, colors: np.ndarray, size: int) -> np.ndarray:
    """`view` (N, 3) holds each point's column, row and nearness."""
    view = view - (view.min(axis=0) + view.max(axis=0)) / 2
    dot = int(np.clip(0.7 * size / len(view) ** 0.5, 1, 4))
    extent = np.ptp(view[:, :2], axis=0).max() or 1
    pixels = (view[:, :2] / extent * (size - dot - 4) + (size - dot) / 2).astype(int)
    order = np.argsort(view[:, 2], kind="stable")
    nearest = np.full((size, size), -1)
    for down, across in np.ndindex(dot, dot):
        np.maximum.at(nearest, (pixels[order, 1] + down, pixels[order, 0] + across), np.arange(len(order)))
    shaded = colors[order] * np.linspace(0.7, 1, len(order))[:, None]
    return np.vstack([shaded, _WHITE]).astype(np.uint8)[nearest]


def with_legend(picture: np.ndarray, entries: Sequence[tuple[str, Color]], title: str = "") -> np.ndarray:
    """The picture with a title above it and a legend to its right."""
    font = ImageFont.load_default(_FONT_SIZE)
    top = _LINE if title else 0
    height, width, _ = picture.shape
    text_width = max((font.getlength(_shortened(name)) for name, _ in entries), default=0)
    canvas = Image.new("RGB", (width + int(text_width) + 2 * _LINE, top + max(height, _LINE * len(entries))), _WHITE)
    canvas.paste(Image.fromarray(picture), (0, top))
    pen = ImageDraw.Draw(canvas)
    pen.text((4, 2), " ".join(title.split()), _BLACK, font)
    for row, (name, color) in enumerate(entries):
        y = top + row * _LINE + 3
        pen.rectangle((width + 6, y, width + 19, y + 13), color)
        pen.text((width + 26, y - 1), _shortened(name), _BLACK, font)
    return np.asarray(canvas)


def stacked(pictures: Sequence[np.ndarray]) -> np.ndarray:
    """One below the other, on white."""
    width = max(picture.shape[1] for picture in pictures)
    padded = [
        np.pad(picture, [(0, 0), (0, width - picture.shape[1]), (0, 0)], constant_values=255) for picture in pictures
    ]
    return np.vstack(padded)


def draw_confusion(confusion: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """Each row shows what the points of one label were predicted as, in percent. Absent classes are left out."""
    present = np.flatnonzero(confusion.sum(axis=0) + confusion.sum(axis=1))
    confusion = confusion[np.ix_(present, present)]
    shares = confusion / confusion.sum(axis=1, keepdims=True).clip(min=1)
    labels = [_shortened(names[number]) for number in present.tolist()]
    has_numbers = len(labels) <= _MOST_CLASSES_WITH_NUMBERS
    cell = 40 if has_numbers else _FONT_SIZE + 2

    font = ImageFont.load_default(_FONT_SIZE)
    margin = int(max(font.getlength(text) for text in [*labels, "predicted"])) + 12
    side = margin + cell * len(labels) + 4
    # The columns' names are written on a canvas that is then turned, so that they read upwards.
    turned = Image.new("RGB", (side, side), _WHITE)
    for column, label in enumerate(labels):
        ImageDraw.Draw(turned).text((side - margin + 6, margin + (column + 0.5) * cell), label, _BLACK, font, "lm")
    canvas = turned.rotate(90)
    pen = ImageDraw.Draw(canvas)
    pen.text((4, 4), "Row: label\nColumn:\npredicted", _UNLABELLED, font)
    for row, label in enumerate(labels):
        pen.text((margin - 6, margin + (row + 0.5) * cell), label, _BLACK, font, "rm")
    for (row, column), share in np.ndenumerate(shares):
        left = margin + column * cell
        top = margin + row * cell
        shade = tuple((245 + (_BLUE - 245) * share).astype(int).tolist())
        pen.rectangle((left, top, left + cell - 2, top + cell - 2), shade)
        if has_numbers and confusion[row, column]:
            text = f"{share:.0%}" if share >= 0.005 else "<1%"
            pen.text((left + cell / 2, top + cell / 2), text, _WHITE if share > 0.5 else _BLACK, font, "mm")
    return np.asarray(canvas)


def _shortened(name: str) -> str:
    name = " ".join(name.split())
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 3]}..."
