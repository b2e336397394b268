"""Address embedded media as ranges of bytes in local files."""

import base64
import io
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from nemo_mm.data.sources.base import RawRecord


class Extent(NamedTuple):
    offset: int
    size: int
    is_base64: bool = False
    file: int = 0
    """The file's number within its shard. Its name is not stored, so that it may move."""
    codec: str | None = None
    """If set, the range is compressed, and `inner` says where the bytes lie once it is unpacked."""
    inner: Sequence[int] = ()
    """The unpacked size, and the offset and the size within that."""


class FileContainer:
    """Reads extents. A subclass for each file format finds them."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.files = [file.absolute() for file in files]

    def read_range(self, file: int, offset: int, size: int) -> bytes:
        with self.files[file].open("rb") as opened:
            opened.seek(offset)
            return opened.read(size)

    def read(self, address: Any) -> bytes:
        extent = Extent(*address)
        content = self.read_range(extent.file, extent.offset, extent.size)
        if extent.codec:
            unpacked, start, size = extent.inner
            content = bytes(unpack(content, extent.codec, unpacked)[start : start + size])
        if extent.is_base64:  # the decoder passes over all else that is no digit
            return base64.b64decode(content.replace(rb"\n", b"") + b"==", altchars=b"-_")
        return content


def unpack(content: bytes, codec: str, size: int) -> memoryview:
    """Decompress bytes. Snappy's come without their leading size, so that any blocks will do."""
    import pyarrow

    if codec == "snappy":
        digits = [size >> shift & 0x7F for shift in range(0, max(size.bit_length(), 1), 7)]
        content = bytes([*(digit | 0x80 for digit in digits[:-1]), digits[-1]]) + content
    return memoryview(pyarrow.decompress(content, size, codec)).cast("B")


def base64_spellings(content: bytes) -> Iterator[bytes]:
    """Yield the usual ways to write bytes in base64, without the padding at their end."""
    plain = base64.b64encode(content).rstrip(b"=")
    yield plain
    yield plain.replace(b"/", rb"\/")
    yield base64.urlsafe_b64encode(content).rstrip(b"=")
    yield (lines := base64.encodebytes(content).rstrip(b"=\n"))
    yield lines.replace(b"\n", rb"\n")


def with_places(records: Iterable[RawRecord], file: TextIO) -> Iterator[RawRecord]:
    """Give each record that is read from a text file a range of bytes that holds it."""
    if not isinstance(raw := file.buffer, io.BufferedReader):  # it is compressed
        yield from records
        return
    # Readers run ahead of their records, so the range begins some reads earlier.
    ends = [0, 0, 0, 0]
    for record in records:
        if (end := raw.tell()) != ends[-1]:
            ends = [*ends[1:], end]
        yield RawRecord(*record[:-1], (ends[0], end))


class TextContainer(FileContainer):
    """Finds base64 in a text file, by searching the range that `with_places` gave a record."""

    _place, _window, _position = None, b"", 0

    def find(self, place: Any, content: bytes) -> Extent | None:
        if place is None:
            return None
        start, stop = place
        if place != self._place:
            self._place, self._window = place, self.read_range(0, start, stop - start)
        for text in base64_spellings(content):
            for begin in (max(self._position - start, 0), 0):  # most often it follows the last
                if (at := self._window.find(text, begin)) >= 0:
                    self._position = start + at
                    return Extent(start + at, len(text), is_base64=True)
        return None

    def release(self) -> None:
        self._place, self._window, self._position = None, b"", 0
