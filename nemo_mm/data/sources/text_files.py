"""Open text files as people save them, and the limits that every reader shares."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO, cast

from nemo_mm.errors import ConfigError, DataError
from nemo_mm.files import guess_encoding

MAX_RECORD_CHARACTERS = 64 << 20  # room for embedded media
TOO_LARGE = f"the record is over the limit of {MAX_RECORD_CHARACTERS >> 20} MiB"
_UNDECODED = re.compile("[\udc80-\udcff]")


class Row(NamedTuple):
    """A record as read, or the reason why it cannot be."""

    line: int | None
    value: Any = None
    error: str | None = None
    size: int = 0
    """Roughly its bytes."""


@contextmanager
def open_binary(path: Path) -> Iterator[BinaryIO]:
    """Unpacks gzip, whatever the file's name."""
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
def open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    """Every kind of line end reads as a newline. See `encoding_problem` for undecodable bytes."""
    with open_binary(path) as file:
        head = file.read(4)
        file.seek(0)
        guessed = guess_encoding(head)
        has_mark = guessed != "utf-8-sig" or head.startswith(codecs.BOM_UTF8)
        try:
            chosen = guessed if has_mark or not encoding else encoding
            text = io.TextIOWrapper(file, chosen, errors="surrogateescape")
        except LookupError as error:
            raise ConfigError(f"model.data.encoding={encoding} is no text encoding.") from error
        try:
            yield text
        except UnicodeError as error:
            raise DataError(
                f"{path} is not valid {chosen} text ({error}). Save it as UTF-8."
            ) from error


def encoding_problem(text: str) -> str | None:
    """Old encodings cannot be told apart, so none is guessed."""
    if text.isascii() or not (match := _UNDECODED.search(text)):
        return None
    return (
        f"the byte 0x{ord(match[0]) & 0xFF:02X} is not UTF-8; save the file as UTF-8, or name its "
        "encoding, as in model.data.encoding=cp1252"
    )


def bounded_lines(file: TextIO, path: Path) -> Iterator[str]:
    number = 0
    while line := file.readline(MAX_RECORD_CHARACTERS + 1):
        number += 1
        if len(line) > MAX_RECORD_CHARACTERS:
            raise DataError(
                f"{path}, line {number}: {TOO_LARGE}. Keep media in files of their own."
            )
        yield line


def read_plain_text(path: Path, encoding: str | None) -> Iterator[Row]:
    with open_text(path, encoding) as file:
        for number, line in enumerate(bounded_lines(file, path), 1):
            if line.strip():
                yield Row(number, {"text": line.rstrip("\n")}, encoding_problem(line), len(line))
