"""A video file's frames with their times, from any point on, and its real length.

Decoding starts at the keyframe before the wanted frame, so its cost depends on the spacing of keyframes and not on the
file's length. On the way there, the frames that no other frame refers to are not decoded.
"""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, dropwhile, islice
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import numpy as np

from pimm.utils.errors import BadFileError, import_extra, raise_storage_error

if TYPE_CHECKING:
    from av import Packet, VideoFrame
    from av.container import InputContainer

_TAIL_SECONDS = 2.0
_STATED_LENGTH_TOLERANCE = 0.5  # Seconds.


class TimedFrame(NamedTuple):
    """A frame, and the seconds from the stream's start at which it appears."""

    time: float
    frame: "VideoFrame"


class Orientation(NamedTuple):
    """How a frame is turned upright: first its axes are swapped, and then it is mirrored."""

    swaps_axes: bool = False
    mirrors_x: bool = False
    mirrors_y: bool = False

    @classmethod
    def of(cls, frame: "VideoFrame") -> "Orientation":
        """FFmpeg shows the point (x, y) at (ax + cy, bx + dy)."""
        matrix = frame.side_data.get("DISPLAYMATRIX")
        if matrix is None:
            return cls()
        a, b, _, c, d = np.frombuffer(bytes(matrix), dtype=np.int32)[:5].tolist()
        return cls(True, c < 0, b < 0) if abs(b) > abs(a) else cls(False, a < 0, d < 0)


@dataclass(frozen=True)
class VideoFile:
    """A local file or, given a seekable `file`, that one. `path` then only names it in messages."""

    path: str
    file: BinaryIO | None = None

    @contextmanager
    def open(self) -> Iterator["VideoStream"]:
        """Its video, from the start. Whatever shows the file to be bad within the block becomes a `BadFileError`."""
        av = import_extra("av", "video")
        if self.file is not None:
            self.file.seek(0)
        # The whitelist keeps a playlist that poses as a video from opening anything but files.
        options = {"container_options": {"protocol_whitelist": "file"}}
        # Before 19, PyAV must be told to accept a title that is not UTF-8. From then on it refuses the argument.
        lenient = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
        try:
            with av.open(self.file or os.path.abspath(self.path), "r", **options, **lenient) as container:
                yield VideoStream(container)
        except FileNotFoundError as error:
            raise BadFileError(f"{self.path} does not exist.", self.path) from error
        except (av.FFmpegError, OSError, ValueError) as error:
            raise_storage_error(error)
            cause = getattr(error, "strerror", None) or error
            raise BadFileError(f"{self.path} is damaged or is not a video: {cause}.", self.path) from error


class Ending(NamedTuple):
    """Where a video's frames really end. `stated` is the length that its header claims, if the file is cut off."""

    last_time: float
    stated: float | None = None


class VideoStream:
    """A container's video, with times in seconds from its start."""

    def __init__(self, container: "InputContainer") -> None:
        stream: Any = container.streams.best("video")  # PyAV's annotations lack most of a video stream.
        if stream is None or stream.codec_context is None:
            raise ValueError("it has no video stream that can be decoded")
        self.container = container
        self.stream = stream
        self.codec = stream.codec_context
        self.codec.thread_count = 1  # Loader workers are the parallelism. Threads would also decode ahead.
        #: A pixel's width over its height.
        self.aspect = float(self.stream.sample_aspect_ratio or 1)
        #: The mean seconds from one frame to the next.
        self.period = 1 / float(stream.average_rate or stream.guessed_rate or 25)
        self._origin = stream.start_time or 0
        self._tick = float(self.stream.time_base)

    def _seconds(self, timestamp: int | None, otherwise: float) -> float:
        return otherwise if timestamp is None else (timestamp - self._origin) * self._tick

    def packets(self) -> Iterator["Packet"]:
        return self.container.demux(self.stream)

    # The length.

    def stated_duration(self) -> float | None:
        """What the header claims. A recording that was written as a stream claims nothing."""
        if self.container.format.name == "avi" and self.stream.frames:  # FFmpeg shortens a cut AVI file's duration.
            return self.stream.frames * self._tick
        if self.stream.duration:
            return self.stream.duration * self._tick
        return self.container.duration / 1e6 if self.container.duration else None

    def seek_to_tail(self) -> bool:
        """Go to shortly before the stated end, if there is one and the format can."""
        stated = self.stated_duration()
        return stated is not None and self._try_seek(max(stated - _TAIL_SECONDS, 0))

    def read_to_end(self) -> Ending | None:
        """Read the remaining packets without decoding them. None if there are no frames among them."""
        last_time = None
        last_whole_time = 0.0
        reached = 0.0
        for packet in self.container.demux():
            if packet.stream.index == self.stream.index and is_shown(packet):
                time = self.time_of(packet, otherwise=0 if last_time is None else last_time + self.period)
                last_time = max(time, last_time or 0)
                last_whole_time = self._seconds(packet.dts, time) - self.period
                reached = max(reached, time + (packet.duration or 0) * self._tick)
            # Some formats state one length for the whole file, from time 0 to the end of its longest stream.
            if packet.pts is not None and packet.time_base:
                reached = max(reached, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if last_time is None:
            return None
        stated = self.stated_duration()
        if stated is not None and reached < stated - self.period - _STATED_LENGTH_TOLERANCE:
            return Ending(max(last_whole_time, 0), stated)  # The last packet may be cut in two.
        return Ending(last_time)

    def time_of(self, packet: "Packet", otherwise: float) -> float:
        return self._seconds(packet.pts, self._seconds(packet.dts, otherwise))

    # The frames.

    def frames_from(self, start: float, lead: float = 0.0) -> Iterator[TimedFrame] | None:
        """The frames from `start` on, after a seek to `lead` seconds before it. None if that lands past `start`."""
        earliest = start - self.period / 2
        packets = self.packets()
        if start > lead:
            self._read_first_headers()
            if not self._try_seek(start - lead + self.period / 2):
                return None
            packets = dropwhile(lambda packet: not packet.is_keyframe, self.packets())
            keyframe = next(packets, None)
            if keyframe is None or self._seconds(keyframe.pts, math.inf) > start + self.period / 2:
                return None
            packets = chain([keyframe], packets)
        frames = self.decode(packets, earliest)
        return dropwhile(lambda timed: start > 0 and timed.time < earliest, frames)

    def _try_seek(self, time: float) -> bool:
        try:
            self.container.seek(self._origin + int(time / self._tick), stream=self.stream)
        except import_extra("av", "video").FFmpegError:
            return False
        return True

    def _read_first_headers(self) -> None:
        """The first packet names the encoder. Without that, H.264 from an old x264 can decode to noise."""
        self.codec.skip_frame = "ALL"
        for packet in islice(self.packets(), 1):
            self.codec.decode(packet)

    def decode(self, packets: Iterator["Packet"], earliest: float = 0.0) -> Iterator[TimedFrame]:
        """Where presentation times turn out to run backwards, decoding times take over, as in FFmpeg's tools."""
        time = -self.period
        is_faulty = False
        for frame in self._frames(packets, earliest):
            stated = self._seconds(frame.pts, time + self.period)
            is_faulty = is_faulty or stated < time
            time = self._seconds(frame.dts, time + self.period) if is_faulty else stated
            yield TimedFrame(time, frame)

    def _frames(self, packets: Iterator["Packet"], earliest: float) -> Iterator["VideoFrame"]:
        is_early = earliest > 0
        for packet in packets:
            is_early = is_early and self._seconds(packet.pts, math.inf) < earliest
            self.codec.skip_frame = "NONREF" if is_early else "DEFAULT"
            if packet.size:  # An empty packet repeats a frame, and would end the decoding.
                yield from self.codec.decode(packet)
        yield from self.codec.decode(None)


def is_shown(packet: "Packet") -> bool:
    """Whether the packet holds a frame that a player shows. An edit list hides some."""
    return packet.size > 0 and not packet.is_discard


def find_ending(video: VideoFile) -> Ending:
    """From the timestamps of the file's last packets, or of all where it cannot seek. Headers misstate lengths."""
    with video.open() as stream:
        if stream.seek_to_tail() and (ending := stream.read_to_end()):
            return ending
    with video.open() as stream:
        if ending := stream.read_to_end():
            return ending
        raise ValueError("it has no frames")
