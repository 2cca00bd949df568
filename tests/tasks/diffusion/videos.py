"""Small video files, written with PyAV."""

from fractions import Fraction

import av
import numpy as np


def pictures(count=6, height=24, width=40):
    """Red grows to the right, green downwards and blue with time."""
    time, row, column = np.meshgrid(*(np.linspace(20, 230, size) for size in (count, height, width)), indexing="ij")
    return np.stack([column, row, time], axis=-1).astype(np.uint8)


def write(
    file,
    frames,
    codec="h264",
    pix_fmt="yuv444p",
    times=None,
    rotation=None,
    aspect=None,
    prompt="a ramp",
    container=None,
    **options,
):
    file.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(file), "w", options=container) as output:
        stream = output.add_stream(codec, rate=25, options={"crf": "4", **options} if codec == "h264" else {})
        stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], pix_fmt
        if rotation:
            stream.set_display_rotation(*rotation)
        if aspect:
            stream.codec_context.sample_aspect_ratio = aspect
        for number, picture in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), format="rgb24")
            frame.pts, frame.time_base = times[number] if times else number, Fraction(1, 25)
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    if prompt is not None:
        file.with_suffix(".txt").write_text(prompt, encoding="utf-8")


def numbered(count, side=16):
    """Frames whose grey level is twice their number."""
    return (2 * np.arange(count, dtype=np.uint8))[:, None, None, None] + np.zeros((side, side, 3), np.uint8)


def numbers(clip):
    """Of the frames in a clip (3, T, H, W) of `numbered`."""
    return (np.asarray(clip).mean(axis=(0, 2, 3)) / 2).round().astype(int).tolist()
