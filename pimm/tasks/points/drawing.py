"""Colours classes, and draws a cloud as a picture."""

import colorsys

import numpy as np

_BACKGROUND, _UNLABELLED = 255, (150, 150, 150)


def class_colors(classes: np.ndarray) -> np.ndarray:
    """uint8 (N, 3). Neighbouring classes lie far apart in hue, and negative ones are grey."""
    numbers = range(int(classes.max(initial=0)) + 1)
    shades = [
        colorsys.hsv_to_rgb((0.58 + 0.381966 * n) % 1, (0.8, 0.55)[n // 5 % 2], (0.95, 0.7)[n // 8 % 2])
        for n in numbers
    ]
    return np.vstack([255 * np.array(shades), _UNLABELLED]).astype(np.uint8)[np.maximum(classes, -1)]


def draw_cloud(coord: np.ndarray, colors: np.ndarray, size: int) -> np.ndarray:
    """uint8 (size, size, 3): the cloud from above one corner, with z up. Farther points are darker."""
    right, up = np.array([0.866, -0.5, 0]), np.array([0.41, 0.709, 0.574])
    view = (coord - coord.mean(axis=0)) @ np.stack([right, -up, np.cross(right, up)], axis=1)  # column, row, nearness
    view -= (view.min(axis=0) + view.max(axis=0)) / 2
    dot = int(np.clip(0.7 * size / len(coord) ** 0.5, 1, 4))
    pixels = (view[:, :2] / (np.ptp(view[:, :2], axis=0).max() or 1) * (size - dot - 4) + (size - dot) / 2).astype(int)
    order = np.argsort(view[:, 2], kind="stable")
    nearest = np.full((size, size), -1)
    for down in range(dot):
        for across in range(dot):
            np.maximum.at(nearest, (pixels[order, 1] + down, pixels[order, 0] + across), np.arange(len(order)))
    shaded = colors[order] * np.linspace(0.7, 1, len(order))[:, None]
    return np.vstack([shaded, [_BACKGROUND] * 3]).astype(np.uint8)[nearest]
