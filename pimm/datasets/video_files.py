"""Reads the first frames of a video file as a player would show them, at a given size."""

import math
import os
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from pimm.utils.errors import import_extra


def read_clip(path: str, frames: int, height: int, width: int) -> np.ndarray:
    """The first `frames` frames as uint8 (3, T, H, W): upright, scaled to cover the size, and cropped in the centre."""
    av = import_extra("av", "video")
    try:
        # The whitelist keeps a playlist that poses as a video from opening anything but files.
        options = {"protocol_whitelist": "file"}
        with av.open(os.path.abspath(path), container_options=options, metadata_errors="ignore") as container:
            pictures = list(islice(_pictures(container, height, width), frames))
    except (av.FFmpegError, ValueError) as error:
        raise ValueError(
            f"{path} is damaged or is not a video: {getattr(error, 'strerror', None) or error}."
        ) from error
    if len(pictures) < frames:
        raise ValueError(f"{path} is too short or cut off: it has {len(pictures)} frames, and {frames} are needed.")
    return np.ascontiguousarray(np.stack(pictures).transpose(3, 0, 1, 2))


def _pictures(container: Any, height: int, width: int) -> Iterator[np.ndarray]:
    av = import_extra("av", "video")
    stream = container.streams.best("video")
    if stream is None or stream.codec_context is None:
        raise ValueError("it has no video stream that can be decoded")
    stream.codec_context.thread_count = 1  # Loader workers are the parallelism. Threads would also decode ahead.
    stream.codec_context.options = {"err_detect": "explode"}  # Else the decoder paints over the damage.
    scaler = av.video.reformatter.VideoReformatter()
    aspect = float(stream.sample_aspect_ratio or 1)
    for number, frame in enumerate(container.decode(stream)):
        if frame.is_corrupt:
            raise ValueError(f"frame {number} is corrupt")
        if number == 0:
            swap, flip_x, flip_y = _orientation(frame)
            rows, columns = (width, height) if swap else (height, width)
        picture = _fit(scaler, frame, aspect, rows, columns)
        picture = picture.swapaxes(0, 1) if swap else picture
        yield picture[:: -1 if flip_y else 1, :: -1 if flip_x else 1]


def _orientation(frame: Any) -> tuple[bool, bool, bool]:
    """Whether to swap the axes, and then to mirror x and y. FFmpeg shows the point (x, y) at (ax + cy, bx + dy)."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, False, False
    a, b, _, c, d = np.frombuffer(bytes(matrix), dtype=np.int32)[:5].tolist()
    return (True, c < 0, b < 0) if abs(b) > abs(a) else (False, a < 0, d < 0)


def _fit(scaler: Any, frame: Any, aspect: float, rows: int, columns: int) -> np.ndarray:
    scale = max(rows / frame.height, columns / (frame.width * aspect))
    height = max(rows, math.floor(frame.height * scale + 0.5))
    width = max(columns, math.floor(frame.width * aspect * scale + 0.5))
    picture = scaler.reformat(frame, width, height, "rgb24", interpolation="BICUBIC", threads=1).to_ndarray()
    top, left = (height - rows) // 2, (width - columns) // 2
    return picture[top : top + rows, left : left + columns].copy()
