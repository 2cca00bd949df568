"""Videos for the benchmarks, and the few lines of PyAV with which one would read a clip by hand."""

from pathlib import Path

import av
import numpy as np
from PIL import Image


def write_video(file, frames, height, width, seed=0):
    """A camera that pans over a detailed texture, in H.264 at 25 frames a second with a keyframe every two seconds."""
    draws = np.random.default_rng(seed)
    coarse = Image.fromarray(draws.integers(256, size=(height // 8, width // 4, 3), dtype=np.uint8))
    texture = np.array(coarse.resize((2 * width, height), Image.Resampling.BICUBIC))
    with av.open(str(file), "w") as container:
        stream = container.add_stream("h264", rate=25, options={"g": "50", "sc_threshold": "0", "preset": "veryfast"})
        stream.height, stream.width, stream.pix_fmt = height, width, "yuv420p"
        stream.codec_context.thread_count = 1
        for number in range(frames):
            left = abs(3 * number % (2 * width) - width)
            picture = np.ascontiguousarray(texture[:, left : left + width])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        container.mux(stream.encode())
    Path(file).with_suffix(".txt").write_text(f"a camera pans over pattern number {seed}")


def plain_clip(file, frames, height, width, place):
    """uint8 (3, T, height, width), scaled to cover that size and cropped, starting `place` of the way through."""
    with av.open(str(file)) as container:
        stream = container.streams.video[0]
        stream.thread_count = 1
        start = int(int(place * (stream.frames - frames + 1)) / stream.average_rate / stream.time_base)
        container.seek(start, stream=stream)
        scale = max(height / stream.height, width / stream.width)
        rows = round(scale * stream.height)
        columns = round(scale * stream.width)
        top = (rows - height) // 2
        left = (columns - width) // 2
        scaler = av.video.reformatter.VideoReformatter()
        pictures = []
        for frame in container.decode(stream):
            if frame.pts >= start:
                picture = scaler.reformat(frame, columns, rows, "rgb24", interpolation="BICUBIC", threads=1)
                pictures.append(picture.to_ndarray()[top : top + height, left : left + width])
                if len(pictures) == frames:
                    break
    return np.ascontiguousarray(np.stack(pictures).transpose(3, 0, 1, 2))
