"""Encodes frames as a video file that ordinary players and browsers open."""

import io

import numpy as np

from pimm.utils.errors import import_extra


def encode_mp4(frames: np.ndarray, fps: int) -> bytes:
    """uint8 `frames` (T, H, W, 3) as H.264. An odd side grows by one pixel, since the format needs even ones."""
    av = import_extra("av", "video")
    frames = np.pad(frames, [(0, 0), (0, frames.shape[1] % 2), (0, frames.shape[2] % 2), (0, 0)], mode="edge")
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("h264", rate=fps, options={"crf": "12"})
        codec = stream.codec_context
        codec.height, codec.width, codec.pix_fmt = frames.shape[1], frames.shape[2], "yuv420p"
        codec.thread_count = 1  # The same bytes on any number of cores.
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
    return file.getvalue()
