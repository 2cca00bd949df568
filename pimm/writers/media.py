"""Brings images and videos into one form, uint8 with the channels last, and encodes them."""

import io
import math
from typing import Any

import numpy as np
import torch


def to_array(value: Any) -> np.ndarray:
    """A copy, which the caller can no longer change."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() else value).numpy()
    return np.array(value)


def to_pixels(value: Any, layout: str) -> np.ndarray:
    """uint8 (T, H, W, C) from axes named by `layout`, such as "CHW" or "NTCHW". Floats run from 0 to 1.

    The N pictures are laid out in a grid, eight to a row.
    """
    array: Any = to_array(value)
    layout = layout.upper()
    if array.ndim != len(layout) or not set("HW") <= set(layout) <= set("NTHWC"):
        raise ValueError(f"An array of shape {array.shape} does not fit dataformats={layout!r}.")
    missing = "".join(axis for axis in "NTHWC" if axis not in layout)
    array = array.reshape(array.shape + (1,) * len(missing)).transpose([(layout + missing).index(a) for a in "NTHWC"])
    count, frames, height, width, channels = array.shape
    if channels not in (1, 3, 4):
        raise ValueError(f"A picture has 1, 3 or 4 channels. With dataformats={layout!r} this one has {channels}.")
    if array.dtype != np.uint8:
        array = (np.nan_to_num(array.astype(np.float32)) * 255).round().clip(0, 255).astype(np.uint8)
    columns = min(count, 8)
    rows = math.ceil(count / columns)
    array = np.pad(array, [(0, rows * columns - count)] + [(0, 0)] * 4)
    grid = array.reshape(rows, columns, frames, height, width, channels).transpose(2, 0, 3, 1, 4, 5)
    grid = grid.reshape(frames, rows * height, columns * width, channels)
    return grid.repeat(3, axis=-1) if channels == 1 else grid


def figure_pixels(figure: Any, close: bool) -> np.ndarray:
    """uint8 (H, W, 3) of a matplotlib figure."""
    from matplotlib import pyplot
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    pixels = np.array(canvas.buffer_rgba())[..., :3]
    if close:
        pyplot.close(figure)
    return pixels


def png(pixels: np.ndarray) -> bytes:
    from PIL import Image

    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return buffer.getvalue()


def gif(frames: np.ndarray, fps: float) -> bytes:
    from PIL import Image

    first, *rest = (Image.fromarray(frame) for frame in frames)
    buffer = io.BytesIO()
    first.save(buffer, "GIF", save_all=True, append_images=rest, duration=round(1000 / fps), loop=0)
    return buffer.getvalue()
