"""Read a byte range of a file as a file of its own."""

import io
import os
from pathlib import Path
from typing import Any, BinaryIO


def open_section(path: Path, offset: int, size: int) -> BinaryIO:
    return io.BufferedReader(_Section(path, offset, size))


class _Section(io.RawIOBase):
    """Presents a byte range of a file as a file, so that a long video is never read whole."""

    def __init__(self, path: Path, offset: int, size: int) -> None:
        self._offset, self._size, self._position = offset, size, 0
        self._file = path.open("rb", buffering=0)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._offset + self._position)
        count = self._file.readinto(memoryview(buffer)[: max(self._size - self._position, 0)]) or 0
        self._position += count
        return count

    def close(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()
        super().close()
