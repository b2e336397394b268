"""Read a byte range of a file, or whatever gives ranges of bytes, as a file of its own."""

import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

_REQUEST_BYTES = 1 << 16


def open_section(path: Path, offset: int, size: int) -> BinaryIO:
    return io.BufferedReader(_Section(path, offset, size))


def open_ranges(read: Callable[[int, int], bytes], size: int) -> BinaryIO:
    """Return a file whose bytes come from `read(offset, size)`."""
    return io.BufferedReader(_Ranges(read, size), _REQUEST_BYTES)


class _Seekable(io.RawIOBase):
    def __init__(self, size: int) -> None:
        self._size, self._position = size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position


class _Section(_Seekable):
    """Presents a byte range of a file as a file, so that a long video is never read whole."""

    def __init__(self, path: Path, offset: int, size: int) -> None:
        super().__init__(size)
        self._offset, self._file = offset, path.open("rb", buffering=0)

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._offset + self._position)
        count = self._file.readinto(memoryview(buffer)[: max(self._size - self._position, 0)]) or 0
        self._position += count
        return count

    def close(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()
        super().close()


class _Ranges(_Seekable):
    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        super().__init__(size)
        self._read = read

    def readinto(self, buffer: Any) -> int:
        content = self._take(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def readall(self) -> bytes:
        return self._take(self._size)

    def _take(self, most: int) -> bytes:
        content = self._read(self._position, max(min(most, self._size - self._position), 0))
        self._position += len(content)
        return content
