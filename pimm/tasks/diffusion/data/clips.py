"""Reads a clip from anywhere in a video file, as a player would show it, at a given size."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from pimm.datasets import tally
from pimm.tasks.diffusion.data import colour
from pimm.tasks.diffusion.data.streams import Orientation, TimedFrame, VideoFile, VideoStream, find_ending
from pimm.utils.errors import BadFileError, import_extra

if TYPE_CHECKING:
    from av import VideoFrame
    from av.video.reformatter import VideoReformatter

#: A frame serves the ticks within this share of a period. One halfway between two frames takes the first.
NEAREST = 0.501


def read_clip(
    path: str,
    frames: int,
    height: int,
    width: int,
    stride: int = 1,
    fps: float | None = None,
    place: float = 0.0,
    file: BinaryIO | None = None,
    last_time: float | None = None,
) -> np.ndarray:
    """A clip as uint8 sRGB (3, T, H, W): upright, scaled to cover the size, and cropped in the centre.

    It has every `stride`-th frame or, with `fps`, the frames that show at that rate. `place` runs from 0 for the first
    clip that fits to 1 for the last. `last_time` is that of the file's last frame, if the caller knows it. Given a
    seekable `file`, `path` only names it in messages.
    """
    video = VideoFile(path, file)
    if last_time is None and place > 0:
        last_time, stated = find_ending(video)
        if stated is not None:
            tally.count("cut_off_clips", note=cut_off_note(path, last_time, stated))
    pictures = _ClipReader(video, frames, height, width, stride, fps).read(place, last_time or 0)
    if len(pictures) < frames:
        raise BadFileError(too_short_note(path, len(pictures), frames, stride, fps), path)
    return np.ascontiguousarray(np.stack(pictures).transpose(3, 0, 1, 2))


def too_short_note(path: str, frames: int, needed: int, stride: int, fps: float | None) -> str:
    pace = f" at stride={stride}" if stride > 1 else ""
    if fps:
        pace = f" at fps={fps}"
    return f"{path} is too short or cut off: it has {frames} frames{pace}, and {needed} are needed."


def cut_off_note(path: str, last_time: float, stated: float) -> str:
    return f"{path} is cut off after {last_time:.1f} of the {stated:.1f} s that it states. Clips come from that part."


@dataclass
class _ClipReader:
    video: VideoFile
    frames: int
    height: int
    width: int
    stride: int
    fps: float | None

    def read(self, place: float, last_time: float) -> list[np.ndarray]:
        """Frames may come at uneven times, and some formats seek past their target. Each new attempt begins earlier."""
        start = None
        lead = 0.0
        for attempt in count():
            with self.video.open() as stream:
                if start is None:
                    start = self._start(stream, place, last_time)
                timed = stream.frames_from(start, lead)
                if timed is None:
                    lead = 2 * lead or 1.0
                    continue
                pictures = self._pictures(stream, timed)
            if len(pictures) == self.frames or start == 0:
                break
            missing = self.frames - len(pictures)
            start = max(start - missing * self._spacing(stream) * 2**attempt, 0.0)
        return pictures

    def _spacing(self, stream: VideoStream) -> float:
        return 1 / self.fps if self.fps else self.stride * stream.period

    def _start(self, stream: VideoStream, place: float, last_time: float) -> float:
        """Each frame at which a whole clip can start gets an equal share of `place`."""
        latest = last_time - (self.frames - 1) * self._spacing(stream)
        starts = round(latest / stream.period) + 1
        return max(min(int(place * starts), starts - 1), 0) * stream.period

    def _pictures(self, stream: VideoStream, timed: Iterator[TimedFrame]) -> list[np.ndarray]:
        if self.fps:
            chosen = _at_rate(timed, self.fps, stream.period)
        else:
            chosen = (frame for _, frame in islice(timed, 0, None, self.stride))
        scaler = import_extra("av", "video").video.reformatter.VideoReformatter()
        pictures = []
        corrupt = 0
        for frame in islice(chosen, self.frames):
            pictures.append(self._upright(scaler, frame, stream.aspect))
            corrupt += frame.is_corrupt
        if corrupt:
            note = f"{self.video.path} has damaged frames, which the decoder painted over."
            tally.count("corrupt_frames", corrupt, note)
        return pictures

    def _upright(self, scaler: "VideoReformatter", frame: "VideoFrame", aspect: float) -> np.ndarray:
        orientation = Orientation.of(frame)
        if orientation.swaps_axes:
            picture = _fit(scaler, frame, aspect, self.width, self.height).swapaxes(0, 1)
        else:
            picture = _fit(scaler, frame, aspect, self.height, self.width)
        if orientation.mirrors_y:
            picture = picture[::-1]
        if orientation.mirrors_x:
            picture = picture[:, ::-1]
        return picture


def _at_rate(timed: Iterator[TimedFrame], fps: float, period: float) -> Iterator["VideoFrame"]:
    """The frame nearest to each tick of a clock that starts with the first. Over a gap, the last frame stays."""
    first = next(timed, None)
    if first is None:
        return
    tick, shown = first
    for time, frame in chain([first], timed):
        while tick < time + NEAREST * period:
            yield frame if tick >= time - NEAREST * period else shown
            tick += 1 / fps
        shown = frame


def _fit(scaler: "VideoReformatter", frame: "VideoFrame", aspect: float, rows: int, columns: int) -> np.ndarray:
    """The frame in sRGB (rows, columns, 3), with square pixels, scaled to cover that size and cropped in the centre."""
    scale = max(rows / frame.height, columns / (frame.width * aspect))
    height = max(rows, math.floor(frame.height * scale + 0.5))
    width = max(columns, math.floor(frame.width * aspect * scale + 0.5))
    needs_mapping = colour.needs_mapping(frame.color_trc, frame.color_primaries)
    pixel_format = "rgb48le" if needs_mapping else "rgb24"
    picture = scaler.reformat(frame, width, height, pixel_format, interpolation="BICUBIC", threads=1).to_ndarray()
    top = (height - rows) // 2
    left = (width - columns) // 2
    cropped = picture[top : top + rows, left : left + columns]
    return colour.to_srgb(cropped, frame.color_trc, frame.color_primaries) if needs_mapping else cropped.copy()
