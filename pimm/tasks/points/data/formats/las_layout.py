"""The bytes around the points of a LAS or LAZ file (ASPRS LAS 1.4 R15, sections 2.4 to 2.7).

laspy reads the points. When it writes, it makes the header and the records anew, and loses part of what they said.
So a copy takes them from here, byte for byte, and changes only the sizes and offsets.
"""

import struct
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import BinaryIO

import numpy as np

from pimm.utils.errors import import_extra

# Places in the public header.
_MINOR_VERSION = 25
_SIZES = 94
_WAVEFORM_START = 227
_EXTENDED_START = 235

#: The header's size, the offset of the points, the number of records, the point format and a point's size.
_SIZE_FIELDS = struct.Struct("<HIIBH")
#: Reserved, user, number, length and description.
_RECORD = struct.Struct("<2s16sHH32s")
_EXTENDED_RECORD = struct.Struct("<2s16sHQ32s")

EXTRA_BYTES = (b"LASF_Spec", 4)
_WAVEFORMS = (b"LASF_Spec", 65535)
_LASZIP = (b"laszip encoded", 22204)
_COMPRESSED_BIT = 0x80


@dataclass(frozen=True)
class Record:
    """A variable-length record."""

    user: bytes
    number: int
    data: bytes
    description: bytes = b""
    reserved: bytes = b"\0\0"

    @property
    def kind(self) -> tuple[bytes, int]:
        return self.user.partition(b"\0")[0], self.number

    def pack(self, head: struct.Struct) -> bytes:
        return head.pack(self.reserved, self.user, self.number, len(self.data), self.description) + self.data


@dataclass(frozen=True)
class Layout:
    header: bytes
    records: list[Record]
    #: What lies between the last record and the first point.
    padding: bytes
    #: The records that follow the points.
    extended_records: list[Record]

    @classmethod
    def read(cls, stream: BinaryIO) -> "Layout":
        if stream.read(4) != b"LASF":
            raise ValueError("it does not start with LASF")
        stream.seek(_SIZES)
        header_size, points_start, count, _, _ = _SIZE_FIELDS.unpack(stream.read(_SIZE_FIELDS.size))
        stream.seek(0)
        header = stream.read(header_size)
        if header_size + count * _RECORD.size > points_start:
            raise ValueError(f"its header is damaged: {count:,} records cannot lie before byte {points_start:,}")
        records = [_read_record(stream, _RECORD) for _ in range(count)]
        if stream.tell() > points_start:
            raise ValueError("its header is damaged: the records run into the points")
        padding = stream.read(points_start - stream.tell())

        start = 0
        if header[_MINOR_VERSION] >= 4:
            start, count = struct.unpack_from("<QI", header, _EXTENDED_START)
        elif header[_MINOR_VERSION] == 3:  # Its one extended record holds the waveforms.
            (start,) = struct.unpack_from("<Q", header, _WAVEFORM_START)
            count = 1
        extended_records = []
        if points_start <= start < stream.seek(0, 2):
            stream.seek(start)
            extended_records = [_read_record(stream, _EXTENDED_RECORD) for _ in range(count)]
        return cls(header, records, padding, extended_records)

    def descriptors(self) -> bytes:
        """The descriptions of the extra fields. Some surveys spread them over several records."""
        return b"".join(record.data for record in self.records + self.extended_records if record.kind == EXTRA_BYTES)

    def with_descriptors(self, descriptors: bytes) -> "Layout":
        """The layout of a copy. A COPC index is left out, since the byte ranges that it names hold no longer."""

        def kept(records: list[Record]) -> list[Record]:
            return [
                record for record in records if record.kind not in (EXTRA_BYTES, _LASZIP) and record.kind[0] != b"copc"
            ]

        described = Record(*EXTRA_BYTES, descriptors, b"Extra Bytes Record")
        return replace(self, records=[*kept(self.records), described], extended_records=kept(self.extended_records))

    def with_minor_version(self, lowest: int) -> "Layout":
        header = bytearray(self.header)
        header[_MINOR_VERSION] = max(header[_MINOR_VERSION], lowest)
        return replace(self, header=bytes(header))

    def write(
        self,
        stream: BinaryIO,
        chunks: Iterable[np.ndarray],
        point_format: int,
        point_size: int,
        extra_size: int,
        compress: bool,
    ) -> None:
        """Write the whole file. `chunks` are the points' records, whose last `extra_size` bytes are extra fields."""
        records = list(self.records)
        if compress:
            lazrs = import_extra("lazrs", "points")
            compression = lazrs.LazVlr.new_for_compression(point_format, extra_size)
            records.append(Record(*_LASZIP, bytes(compression.record_data())))
            point_format |= _COMPRESSED_BIT
        stream.write(self.header + b"".join(record.pack(_RECORD) for record in records) + self.padding)

        header = bytearray(self.header)
        _SIZE_FIELDS.pack_into(header, _SIZES, len(header), stream.tell(), len(records), point_format, point_size)
        if compress:
            compressor = lazrs.ParLasZipCompressor(stream, compression)
            compressor.reserve_offset_to_chunk_table()
            for chunk in chunks:
                compressor.compress_many(chunk.view(np.uint8))
            compressor.done()
        else:
            stream.writelines(chunk.tobytes() for chunk in chunks)

        end = stream.seek(0, 2)
        if header[_MINOR_VERSION] >= 4:
            start = end if self.extended_records else 0
            struct.pack_into("<QI", header, _EXTENDED_START, start, len(self.extended_records))
        for record in self.extended_records:
            if record.kind == _WAVEFORMS or header[_MINOR_VERSION] == 3:
                struct.pack_into("<Q", header, _WAVEFORM_START, stream.tell())
            stream.write(record.pack(_EXTENDED_RECORD))
        stream.seek(0)
        stream.write(header)


def _read_record(stream: BinaryIO, head: struct.Struct) -> Record:
    reserved, user, number, length, description = head.unpack(stream.read(head.size))
    start = stream.tell()
    length = min(length, stream.seek(0, 2) - start)
    stream.seek(start)
    return Record(user, number, stream.read(length), description, reserved)
