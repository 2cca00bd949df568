"""Encodes frames as a video file that ordinary players and browsers open."""

import io
from fractions import Fraction

import numpy as np

from pimm.utils.errors import import_extra


def encode_mp4(frames: np.ndarray, fps: float) -> bytes:
    """uint8 `frames` (T, H, W, 3) as H.264. An odd side grows by one pixel, since the format needs even ones."""
    av = import_extra("av", "video")
    _, height, width, _ = frames.shape
    frames = np.pad(frames, [(0, 0), (0, height % 2), (0, width % 2), (0, 0)], mode="edge")
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("h264", rate=Fraction(fps).limit_denominator(1001), options={"crf": "12"})
        codec = stream.codec_context
        codec.height, codec.width = frames.shape[1:3]
        codec.pix_fmt = "yuv420p"
        codec.thread_count = 1  # The same bytes on any number of cores.
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
    return file.getvalue()
