"""Find where a Parquet file keeps each binary value, since pyarrow reads only whole row groups."""

import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import cache, partial
from typing import Any, BinaryIO

from nemo_mm.data.sources.extents import Extent, unpack

Value = tuple[memoryview, Extent]

_DATA_PAGE, _DICTIONARY_PAGE, _DATA_PAGE_V2 = 0, 2, 3
_PLAIN = 0
_CODECS = {"UNCOMPRESSED": None, "LZ4": "lz4_raw"}
_SNAPPY_BLOCK = 1 << 16
_LARGEST_UNPACKED = 32 << 20  # unpacking more for each value would take longer than decoding it
SMALLEST_VALUE = 48


def values_in(file: BinaryIO, chunk: Any, column: Any) -> Iterator[Value]:
    """Yield the values of a column in one row group that can be read back cheaply."""
    codec = _CODECS.get(chunk.compression, chunk.compression.lower())
    start = chunk.dictionary_page_offset or chunk.data_page_offset
    file.seek(start)
    while file.tell() < start + chunk.total_compressed_size:
        # The numbers are those of the fields of `PageHeader` in parquet.thrift.
        header = _thrift(file, _STRUCT)
        kind, size, offset = header[1], header[2], file.tell()
        stored = file.read(header[3])
        if kind == _DICTIONARY_PAGE:
            yield from _page(stored, offset, codec, size)
        elif kind == _DATA_PAGE and header[5][2] == _PLAIN:
            levels = bool(column.max_repetition_level) + bool(column.max_definition_level)
            yield from _page(stored, offset, codec, size, levels)
        elif kind == _DATA_PAGE_V2 and header[8][4] == _PLAIN:
            skip, own = header[8][5] + header[8][6], codec if header[8].get(7, True) else None
            yield from _page(stored[skip:], offset + skip, own, size - skip)


def _page(
    stored: bytes, offset: int, codec: str | None, size: int, levels: int = 0
) -> Iterator[Value]:
    """Yield a page's values. Each follows its size, as do the `levels` lists that come first."""
    if codec == "snappy" and stored:
        skip = next(at for at, byte in enumerate(stored) if byte < 0x80) + 1
        stored, offset = stored[skip:], offset + skip
    page = unpack(stored, codec, size) if codec and size else memoryview(stored)
    cuts, end = cache(partial(_cuts, stored, codec, size)), 0
    while end + 4 <= len(page):
        start, (length,) = end + 4, struct.unpack_from("<I", page, end)
        end, levels = start + length, levels - 1
        if levels >= 0 or length < SMALLEST_VALUE:
            continue
        if codec is None:
            yield page[start:end], Extent(offset + start, length)
            continue
        packed, plain = cuts()
        first, last = bisect_right(plain, start) - 1, bisect_left(plain, end)
        if (unpacked := plain[last] - plain[first]) <= _LARGEST_UNPACKED + 4 * length:
            span = (offset + packed[first], packed[last] - packed[first])
            inner = (unpacked, start - plain[first], length)
            yield page[start:end], Extent(*span, codec=codec, inner=inner)


def _cuts(stored: bytes, codec: str | None, size: int) -> tuple[list[int], list[int]]:
    """Return where a page divides into parts that unpack alone: as stored, and once unpacked.

    Snappy works in blocks, but does not mark them, so its instructions are followed.
    """
    packed, plain, at, done = [0], [0], 0, 0
    while codec == "snappy" and size > 16 * _SNAPPY_BLOCK and at < len(stored):
        if done and not done % _SNAPPY_BLOCK:
            packed.append(at)
            plain.append(done)
        length, kind = divmod(stored[at], 4)
        if kind == 0:  # a literal, whose length may take further bytes
            if extra := max(length - 59, 0):
                length = int.from_bytes(stored[at + 1 : at + 1 + extra], "little")
            at += extra + length + 2
        else:  # a copy of earlier bytes, which no cut may part from it
            width = 4 if kind == 3 else kind
            back = int.from_bytes(stored[at + 1 : at + 1 + width], "little")
            if kind == 1:
                back, length = back | length >> 3 << 8, length % 8 + 3
            while done - back < plain[-1]:
                del packed[-1], plain[-1]
            at += width + 1
        done += length + 1
    return [*packed, len(stored)], [*plain, size]


_TRUE, _FALSE, _NUMBERS, _BINARY, _STRUCT = 1, 2, (4, 5, 6), 8, 12


def _thrift(file: BinaryIO, kind: int) -> Any:
    """Read a value in Thrift's compact protocol, of the types that a page's header has."""
    if kind in (_TRUE, _FALSE):
        return kind == _TRUE
    if kind in _NUMBERS:
        return (number := _varint(file)) >> 1 ^ -(number & 1)
    if kind == _BINARY:
        return file.read(_varint(file))
    if kind != _STRUCT:
        raise ValueError(f"a page's header has a field of the type {kind}")
    fields, number = {}, 0
    while mark := file.read(1)[0]:
        number = number + (mark >> 4) if mark >> 4 else _thrift(file, _NUMBERS[0])
        fields[number] = _thrift(file, mark & 0xF)
    return fields


def _varint(file: BinaryIO) -> int:
    byte = file.read(1)[0]
    return byte if byte < 0x80 else byte & 0x7F | _varint(file) << 7
