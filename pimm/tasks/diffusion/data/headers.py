"""Finds each file's size and length before training, and keeps them in the cache folder for the next job."""

import hashlib
import json
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from pimm.tasks.diffusion.data.clips import NEAREST
from pimm.tasks.diffusion.data.items import Item, Kind
from pimm.tasks.diffusion.data.pictures import read_picture_size
from pimm.tasks.diffusion.data.streams import Orientation, VideoFile, find_ending, is_shown
from pimm.utils.errors import BadFileError
from pimm.utils.fs import write_atomically
from pimm.utils.fs.cache import cache_dir
from pimm.utils.progress import track

_VERSION = 1
_THREADS = 8
_FILES_AT_ONCE = 1024


class Header(NamedTuple):
    """What a file holds, as a player shows it. A file that cannot be read has a `problem`, and nothing else."""

    width: int = 1
    height: int = 1
    #: Counted only as far as the dataset needs.
    frames: int = 1
    #: The seconds at which the first and the last frame appear, and the mean time between two.
    first_time: float = 0.0
    last_time: float = 0.0
    period: float = 0.0
    #: The length that the file states, if it is cut off before that.
    stated_duration: float | None = None
    problem: str | None = None

    def clip_frames(self, stride: int, fps: float | None) -> int:
        """The frames of the longest clip that the file fills."""
        if fps and self.period:
            return math.ceil((self.last_time - self.first_time + NEAREST * self.period) * fps)
        return math.ceil(self.frames / stride)


def read_headers(items: Sequence[Item], kind: Kind, enough_frames: int) -> list[Header]:
    """The header of each item. A video's frames are counted up to `enough_frames`."""
    names = json.dumps([_VERSION, kind, enough_frames, items[0].name, items[-1].name])
    path = cache_dir("headers", f"{hashlib.blake2b(names.encode(), digest_size=16).hexdigest()}.json")
    known = _load(path)

    def read(item: Item) -> tuple[str, Header]:
        key = f"{item.name} {item.stamp()}"
        return key, known.get(key) or _read_header(item, kind, enough_frames)

    with ThreadPoolExecutor(_THREADS) as pool:
        chunks = (items[start : start + _FILES_AT_ONCE] for start in range(0, len(items), _FILES_AT_ONCE))
        results = (result for chunk in chunks for result in pool.map(read, chunk))
        found = list(track(results, len(items), "Reading headers"))
    readable = {key: header for key, header in found if header.problem is None}
    if readable != known:
        with suppress(OSError):  # The next job then reads the files again.
            write_atomically(path, json.dumps(readable).encode())
    return [header for _, header in found]


def _load(path: Path) -> dict[str, Header]:
    """A damaged file counts as none."""
    try:
        return {key: Header(*values) for key, values in json.loads(path.read_bytes()).items()}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}


def _read_header(item: Item, kind: Kind, enough_frames: int) -> Header:
    try:
        if kind.is_still(item.name):
            size = read_picture_size(item)
            return Header(size.width, size.height)
        with item.open_unless_local() as file:
            return _video_header(VideoFile(item.name, file), enough_frames)
    except BadFileError as error:
        return Header(problem=str(error))


def _video_header(video: VideoFile, enough_frames: int) -> Header:
    """Decodes the first frame, which tells the rotation and that the codec works. Of the rest it reads times alone."""
    ending = find_ending(video)
    with video.open() as stream:
        first = next(stream.decode(stream.packets()), None)
        if first is None:
            raise ValueError("none of its frames can be decoded")
        width = round(first.frame.width * stream.aspect)
        height = first.frame.height
        if Orientation.of(first.frame).swaps_axes:
            width, height = height, width
    with video.open() as stream:
        times = (stream.time_of(packet, first.time) for packet in stream.packets() if is_shown(packet))
        slack = stream.period / 2
        earliest = min(first.time, 0) if stream.container.format.name == "avi" else first.time
        usable = (time for time in times if earliest - slack <= time <= ending.last_time + slack)
        frames = sum(1 for _ in islice(usable, enough_frames))
    return Header(width, height, frames, first.time, ending.last_time, stream.period, ending.stated)
