"""Open video and audio files with PyAV, and tell a cut-off download from a short clip."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from nemo_mm.errors import DataError, first_line
from nemo_mm.utils.console import shorten
from nemo_mm.utils.workers import reading

TIME_LIMIT_SECONDS = 300.0
# FFmpeg also knows playlists, which would make it open other files and addresses.
_FORMATS = "mov,matroska,avi,flv,mpegts,mpeg,ogg,gif,asf,h264,hevc,m4v,wav,flac,mp3,aac,aiff,caf"
_MATROSKA, _SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"


class Deadline:
    def __init__(self, name: str) -> None:
        self._name, self._end = name, time.monotonic() + TIME_LIMIT_SECONDS

    def remaining(self) -> float:
        if (seconds := self._end - time.monotonic()) <= 0:
            raise self.error()
        return seconds

    def error(self) -> DataError:
        return DataError(f"{self._name} was not decoded within {TIME_LIMIT_SECONDS:g} seconds")


@contextmanager
def opened(file: BinaryIO, name: str) -> Iterator[Any]:
    import av

    check_whole(file, name)
    try:
        options = {"format_whitelist": _FORMATS}
        # Before version 19, a title that is not UTF-8 is an error by default.
        lenient = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
        with (
            reading(name),
            av.open(
                file, "r", container_options=options, timeout=TIME_LIMIT_SECONDS, **lenient
            ) as container,
        ):
            yield container
    except av.FFmpegError as error:
        raise DataError(
            f"{name} is damaged, or is not video or audio ({error.strerror})"
        ) from error
    except DataError:
        raise
    except Exception as error:  # on damaged files, PyAV also fails in its own code
        raise DataError(f"{name} is damaged ({shorten(first_line(error), 200)})") from error


def check_whole(file: BinaryIO, name: str) -> None:
    """Raise if a file is empty or truncated. FFmpeg would silently play as much as there is."""
    size = file.seek(0, os.SEEK_END)
    if not size:
        raise DataError(f"{name} is empty (0 bytes)")
    if (promised := _promised_size(file, size)) > size:
        raise DataError(f"{name} is truncated: it has {size} bytes of at least {promised}")
    file.seek(0)


def _promised_size(file: BinaryIO, size: int) -> int:
    file.seek(0)
    head = file.read(128)
    if head[4:8] in (b"ftyp", b"moov", b"mdat", b"wide", b"free"):
        return _end_of_boxes(file, size)
    if head.startswith(b"RIFF"):
        length = int.from_bytes(head[4:8], "little")
        return length + 7 if length < 0x7FFFFFF0 else 0  # a stream's writer cannot know it
    if head.startswith(_MATROSKA) and (at := head.find(_SEGMENT) + 4) >= 4 and at < len(head):
        width = 9 - head[at].bit_length()
        unknown = (1 << 7 * width) - 1  # browsers record without going back to fill it in
        length = int.from_bytes(head[at : at + width]) & unknown
        return at + width + length if length != unknown else 0
    return 0


def _end_of_boxes(file: BinaryIO, size: int) -> int:
    position, has_index = 0, False
    while position + 8 <= size:
        file.seek(position)
        header = file.read(16)
        length = int.from_bytes(header[:4])
        length = int.from_bytes(header[8:]) if length == 1 else length or size - position
        if length < 8 or not header[4:8].replace(b" ", b"").isalnum():
            break  # some cameras append data of their own
        has_index |= header[4:8] in (b"moov", b"meta")  # an AVIF image has only the second
        position += length
    return position if has_index else max(position, size + 1)
