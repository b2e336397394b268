"""Open text files as people save them, and define the limits that every reader shares."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, TextIO, cast

from nemo_mm.data.remote.paths import AnyPath
from nemo_mm.errors import ConfigError, DataError

MAX_RECORD_CHARACTERS = 64 << 20  # room for embedded media
TOO_LARGE = f"the record is over the limit of {MAX_RECORD_CHARACTERS >> 20} MiB"
LINE_TOO_LARGE = f"{TOO_LARGE}; keep media in files of their own"
_SKIPPED_AT_ONCE = 1 << 20
_UNDECODED = re.compile("[\udc80-\udcff]")


@contextmanager
def open_binary(path: AnyPath) -> Iterator[BinaryIO]:
    """Open a file for reading, and unpack gzip whatever the file's name."""
    try:
        with path.open("rb") as file:
            yield (
                cast(BinaryIO, gzip.GzipFile(fileobj=file))
                if file.peek(2)[:2] == b"\x1f\x8b"
                else file
            )
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise DataError(f"{path} is cut short or damaged ({error}). Fetch it again.") from error
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error


@contextmanager
def open_text(path: AnyPath, encoding: str | None) -> Iterator[TextIO]:
    """Open a text file, in which every kind of line end reads as a newline.

    See `encoding_problem` for undecodable bytes.
    """
    with open_binary(path) as file:
        detected = json.detect_encoding(file.read(4))
        file.seek(0)
        try:
            chosen = encoding if encoding and detected == "utf-8" else detected
            text = io.TextIOWrapper(file, chosen, errors="surrogateescape")
        except LookupError as error:
            raise ConfigError(f"model.data.encoding={encoding} is no text encoding.") from error
        try:
            yield text
        except UnicodeError as error:
            raise DataError(
                f"{path} is not valid {chosen} text ({error}). Save it as UTF-8."
            ) from error


def read_text(path: AnyPath, encoding: str | None) -> str:
    """Read a small file whole."""
    with open_text(path, encoding) as file:
        return "".join(bounded_lines(file, path))


def opening_text(head: bytes) -> str:
    """Decode a file's first bytes, to tell its format by."""
    return head.decode(json.detect_encoding(head), "replace").lstrip()


def encoding_problem(text: str) -> str | None:
    """Describe the first undecodable byte in a text, or return None.

    Old encodings cannot be told apart, so none is guessed.
    """
    if text.isascii() or not (match := _UNDECODED.search(text)):
        return None
    return (
        f"the byte 0x{ord(match[0]) & 0xFF:02X} is not UTF-8; save the file as UTF-8, or name its "
        "encoding, as in model.data.encoding=cp1252"
    )


def numbered_lines(file: TextIO) -> Iterator[tuple[int, str | None]]:
    """Yield each line with its number. One over the limit gives None, and is never held whole."""
    number = 0
    while line := file.readline(MAX_RECORD_CHARACTERS + 1):
        number += 1
        if len(line) <= MAX_RECORD_CHARACTERS:
            yield number, line
            continue
        while line and not line.endswith("\n"):
            line = file.readline(_SKIPPED_AT_ONCE)
        yield number, None


def bounded_lines(file: TextIO, path: AnyPath) -> Iterator[str]:
    """Yield the lines of a format whose records may span lines, so that none can be passed over."""
    for number, line in numbered_lines(file):
        if line is None:
            raise DataError(f"{path}, line {number}: {LINE_TOO_LARGE}.")
        yield line
