"""Reads a clip from anywhere in a video file, as a player would show it, at a given size.

Decoding starts at the keyframe before the clip, so its cost depends on the spacing of keyframes and not on the file's
length. On the way to the clip, the frames that no other frame refers to are not decoded.
"""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, count, dropwhile, islice
from typing import Any, BinaryIO

import numpy as np

from pimm.datasets import tally
from pimm.utils.errors import import_extra, raise_storage_error

Timed = tuple[float, Any]  # Seconds from the stream's start, and the frame that appears then.


def read_clip(
    path: str,
    frames: int,
    height: int,
    width: int,
    stride: int = 1,
    fps: float | None = None,
    place: float = 0.0,
    file: BinaryIO | None = None,
) -> np.ndarray:
    """A clip as uint8 (3, T, H, W): upright, scaled to cover the size, and cropped in the centre.

    It has every `stride`-th frame or, with `fps`, the frames that show at that rate. `place` runs from 0 for the first
    clip that fits to 1 for the last. Given a seekable `file`, `path` only names it in messages.
    """
    av = import_extra("av", "video")
    reader = _ClipReader(path, file, frames, height, width, stride, fps)
    try:
        pictures = reader.read(place)
    except FileNotFoundError as error:
        raise ValueError(f"{path} does not exist.") from error
    except (av.FFmpegError, OSError, ValueError) as error:
        raise_storage_error(error)
        cause = getattr(error, "strerror", None) or error
        raise ValueError(f"{path} is damaged or is not a video: {cause}.") from error
    if len(pictures) < frames:
        pace = f" at fps={fps}" if fps else f" at stride={stride}" if stride > 1 else ""
        raise ValueError(
            f"{path} is too short or cut off: it has {len(pictures)} frames{pace}, and {frames} are needed."
        )
    return np.ascontiguousarray(np.stack(pictures).transpose(3, 0, 1, 2))


@dataclass
class _ClipReader:
    path: str
    file: BinaryIO | None
    frames: int
    height: int
    width: int
    stride: int
    fps: float | None

    def read(self, place: float) -> list[np.ndarray]:
        """Headers overstate lengths, and some formats seek past their target. Each new attempt begins earlier."""
        start, lead = None, 0.0
        for attempt in count():
            with self._open() as container:
                stream = _Stream(container)
                start = self._start(stream, place) if start is None else start
                timed = stream.frames_from(start, lead)
                if timed is None:
                    lead = 2 * lead or 1.0
                    continue
                pictures = self._pictures(stream, timed)
            if len(pictures) == self.frames or start == 0:
                break
            start = max(start - (self.frames - len(pictures)) * self._spacing(stream) * 2**attempt, 0.0)
        return pictures

    def _open(self) -> Any:
        if self.file is not None:
            self.file.seek(0)
        # The whitelist keeps a playlist that poses as a video from opening anything but files.
        source, options = self.file or os.path.abspath(self.path), {"protocol_whitelist": "file"}
        av = import_extra("av", "video")
        # Before 19, PyAV must be told to accept a title that is not UTF-8. From then on it refuses the argument.
        lenient = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
        return av.open(source, "r", container_options=options, **lenient)

    def _spacing(self, stream: "_Stream") -> float:
        return 1 / self.fps if self.fps else self.stride * stream.period

    def _start(self, stream: "_Stream", place: float) -> float:
        """Each frame at which a whole clip can start gets an equal share of `place`."""
        if place == 0:
            return 0.0
        starts = round((stream.duration() - (self.frames - 1) * self._spacing(stream)) / stream.period)
        return max(min(int(place * starts), starts - 1), 0) * stream.period

    def _pictures(self, stream: "_Stream", timed: Iterator[Timed]) -> list[np.ndarray]:
        if self.fps:
            chosen = _at_rate(timed, self.fps, stream.period)
        else:
            chosen = (frame for _, frame in islice(timed, 0, None, self.stride))
        scaler, pictures, corrupt = import_extra("av", "video").video.reformatter.VideoReformatter(), [], 0
        for frame in islice(chosen, self.frames):
            swap, flip_x, flip_y = _orientation(frame)
            rows, columns = (self.width, self.height) if swap else (self.height, self.width)
            picture = _fit(scaler, frame, stream.aspect, rows, columns)
            picture = picture.swapaxes(0, 1) if swap else picture
            pictures.append(picture[:: -1 if flip_y else 1, :: -1 if flip_x else 1])
            corrupt += frame.is_corrupt
        if corrupt:
            tally.count("corrupt_frames", corrupt, f"{self.path} has damaged frames, which the decoder painted over.")
        return pictures


class _Stream:
    """A container's video, with times in seconds from its start."""

    def __init__(self, container: Any) -> None:
        self.container, self.stream = container, (stream := container.streams.best("video"))
        if stream is None or stream.codec_context is None:
            raise ValueError("it has no video stream that can be decoded")
        stream.codec_context.thread_count = 1  # Loader workers are the parallelism. Threads would also decode ahead.
        self.aspect = float(stream.sample_aspect_ratio or 1)
        self.period = 1 / float(stream.average_rate or stream.guessed_rate or 25)
        self._origin, self._tick = stream.start_time or 0, float(stream.time_base)
        self.is_spent = False

    def _seconds(self, timestamp: int | None, otherwise: float) -> float:
        return otherwise if timestamp is None else (timestamp - self._origin) * self._tick

    def duration(self) -> float:
        if self.stream.duration:
            return self.stream.duration * self._tick
        if self.container.duration:
            return self.container.duration / 1e6
        # A recording that was written as a stream does not state its length. This reads it to its end.
        self.is_spent = True
        return max(self._seconds(packet.pts, 0) for packet in self.container.demux(self.stream)) + self.period

    def frames_from(self, start: float, lead: float) -> Iterator[Timed] | None:
        """The frames from `start` on, after a seek to `lead` seconds before it. None if that lands past `start`."""
        earliest = start - self.period / 2
        if start > lead:
            packets = self._seek(start - lead + self.period / 2, start + self.period / 2)
        else:
            packets = None if self.is_spent else self.container.demux(self.stream)
        if packets is None:
            return None
        timed = self._timed(self._decode(packets, earliest))
        return dropwhile(lambda pair: start > 0 and pair[0] < earliest, timed)

    def _seek(self, target: float, latest: float) -> Iterator[Any] | None:
        try:
            self._read_first_headers()
            self.container.seek(self._origin + int(target / self._tick), stream=self.stream)
        except import_extra("av", "video").FFmpegError:
            return None
        packets = dropwhile(lambda packet: not packet.is_keyframe, self.container.demux(self.stream))
        key = next(packets, None)
        return chain([key], packets) if key is not None and self._seconds(key.pts, math.inf) <= latest else None

    def _read_first_headers(self) -> None:
        """The first packet names the encoder. Without that, H.264 from an old x264 can decode to noise."""
        codec = self.stream.codec_context
        codec.skip_frame = "ALL"
        for packet in islice(self.container.demux(self.stream), 1):
            codec.decode(packet)

    def _decode(self, packets: Iterator[Any], earliest: float) -> Iterator[Any]:
        codec, is_early = self.stream.codec_context, earliest > 0
        for packet in packets:
            is_early = is_early and self._seconds(packet.pts, math.inf) < earliest
            codec.skip_frame = "NONREF" if is_early else "DEFAULT"
            if packet.size:  # An empty packet repeats a frame, and would end the decoding.
                yield from codec.decode(packet)
        yield from codec.decode(None)

    def _timed(self, frames: Iterator[Any]) -> Iterator[Timed]:
        """Where presentation times turn out to run backwards, decoding times take over, as in FFmpeg's own tools."""
        time, is_faulty = -self.period, False
        for frame in frames:
            stated = self._seconds(frame.pts, time + self.period)
            is_faulty = is_faulty or stated < time
            time = self._seconds(frame.dts, time + self.period) if is_faulty else stated
            yield time, frame


def _at_rate(timed: Iterator[Timed], fps: float, period: float) -> Iterator[Any]:
    """The frame nearest to each tick of a clock that starts with the first. Over a gap, the last frame stays."""
    tick, shown = None, None
    for time, frame in timed:
        tick = time if tick is None else tick
        while tick < time + 0.501 * period:  # A tick halfway between two frames takes the first, despite rounding.
            yield frame if tick >= time - 0.501 * period else shown
            tick += 1 / fps
        shown = frame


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
