"""TensorBoard's event file.

A row is one event, packed with one `struct` call from a layout that is cached per set of tags. Going through protobuf
objects would cost more than a small model's whole step. Images and the like do go through them.
"""

import os
import struct
import time
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np

from pimm.writers import media as encode
from pimm.writers.records import Media, Row, Sink

PATTERN = "events.out.tfevents.*"
OWN_PATTERN = "events.out.tfevents.*.pimm.*"
_FLOAT_MAX = float(np.finfo(np.float32).max)
_pack_crc = struct.Struct("<I").pack
_pack_time = struct.Struct("<Bd").pack


def _varint(number: int) -> bytes:
    number &= 2**64 - 1
    digits = []
    while number > 127:
        digits.append(number & 127 | 128)
        number >>= 7
    return bytes([*digits, number])


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return _pack_crc(((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


@lru_cache(maxsize=256)
def _header(size: int) -> bytes:
    length = struct.pack("<Q", size)
    return length + _checksum(length)


def _record(event: bytes) -> bytes:
    """The TFRecord framing."""
    return _header(len(event)) + event + _checksum(event)


def _event(wall_time: float, step: int, body: bytes) -> bytes:
    """Fields 1 and 2 of event.proto's `Event`, then `body`."""
    return _record(_pack_time(9, wall_time) + b"\x10" + _varint(step) + body)


@lru_cache(maxsize=256)
def _layout(tags: tuple[str, ...]) -> tuple[struct.Struct, list[Any]]:
    """`Event.summary` for these tags: constant bytes in the even places, and a `simple_value` in each odd one."""
    heads = []
    for tag in tags:
        name = tag.encode("utf-8", "backslashreplace")
        value = b"\x0a" + _varint(len(name)) + name + b"\x15"
        heads.append(b"\x0a" + _varint(len(value) + 4) + value)
    heads[0] = b"\x2a" + _varint(sum(len(head) + 4 for head in heads)) + heads[0]
    return struct.Struct("<" + "".join(f"{len(head)}sf" for head in heads)), [part for h in heads for part in (h, 0.0)]


def _scalars(values: Mapping[str, Any]) -> bytes:
    layout, template = _layout(tuple(values))
    parts = template.copy()
    parts[1::2] = values.values()
    try:
        return layout.pack(*parts)
    except OverflowError:
        parts[1::2] = [number * float("inf") if abs(number) > _FLOAT_MAX else number for number in values.values()]
        return layout.pack(*parts)


class TensorBoardSink(Sink):
    """`offsets` maps a tag to what is added to its step."""

    name = "TensorBoard"

    def __init__(self, folder: Path, offsets: Mapping[str, int], purge_from: int | None = None) -> None:
        self.offsets = offsets
        # Readers take the files in the order of their names.
        stamps = [int(part) for path in folder.glob(PATTERN) if (part := path.name.split(".")[3]).isdecimal()]
        stamp = max([int(time.time()), *(stamp + 1 for stamp in stamps)])
        self.path = folder / f"events.out.tfevents.{stamp:010d}.pimm.{os.getpid()}"
        self.file = open(self.path, "ab")  # noqa: SIM115
        self._write(_event(time.time(), 0, b"\x1a\x0dbrain.Event:2"))
        if purge_from is not None:  # `session_log { status: START }` tells readers to forget the steps from here on.
            # Twice, because TensorBoard's Python reader takes the first that it meets for the start of the run.
            self._write(_event(time.time(), purge_from, b"\x3a\x02\x08\x01") * 2)

    def _write(self, data: bytes) -> None:
        self.file.write(data)
        self.file.flush()

    def write_rows(self, rows: list[Row]) -> None:
        if not self.offsets:
            self._write(b"".join([_event(row.time, row.step, _scalars(row.values)) for row in rows if row.values]))
            return
        events = []
        for row in rows:
            groups: dict[int, dict[str, Any]] = {}
            for tag, value in row.values.items():
                groups.setdefault(self.offsets.get(tag, 0), {})[tag] = value
            events += [_event(row.time, row.step + offset, _scalars(values)) for offset, values in groups.items()]
        self._write(b"".join(events))

    def write_media(self, media: Media) -> None:
        if media.kind == "scalar":
            body = _scalars({media.tag: media.content})
        else:
            summary = _summary(media).SerializeToString()
            body = b"\x2a" + _varint(len(summary)) + summary
        self._write(_event(time.time(), media.step, body))

    def mark(self) -> dict[str, Any]:
        os.fsync(self.file.fileno())
        return {"events": [self.path.name, self.file.tell()]}

    def close(self, failed: bool = False) -> None:
        self.file.close()


def _summary(media: Media) -> Any:
    from tensorboard.compat.proto.summary_pb2 import Summary
    from torch.utils.tensorboard import summary

    if media.kind == "text":
        return summary.text(media.tag, media.content)
    if media.kind == "histogram":
        return summary.histogram(media.tag, *media.content)
    pixels = media.content if media.kind == "image" else media.content[0][0]
    data = encode.png(media.content) if media.kind == "image" else encode.gif(*media.content)
    height, width, channels = pixels.shape
    image = Summary.Image(height=height, width=width, colorspace=channels, encoded_image_string=data)
    return Summary(value=[Summary.Value(tag=media.tag, image=image)])


def cut_events(folder: Path, mark: list[Any] | None) -> bool:
    """Remove what was written after `mark`. False if the files here are not those that it was taken on."""
    files = {path.name: path for path in folder.glob(PATTERN)}
    if mark is None or mark[0] not in files:
        return not files
    name, size = mark
    os.truncate(files[name], min(size, files[name].stat().st_size))
    for later in files:
        if later > name and ".pimm." in later:
            files[later].unlink()
    return True
