"""Read a tar from start to end, and group its members into samples as WebDataset does.

The headers are parsed here. `tarfile` takes longer for them than a small image takes to decode,
and it ends without an error at a damaged header, or where a file is cut between two members.
"""

import bz2
import gzip
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from nemo_mm.data.sources.extents import Extent, TextContainer
from nemo_mm.errors import DataError

TAR_SUFFIXES = (".tar", ".tgz", ".tar.bz2", ".tar.xz")
"""Like every source's suffixes, they may be followed by `.gz`."""
_BLOCK = 512
_END_MARK = bytes(_BLOCK)
_LONGEST_PADDING = 4 << 20
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\x00": lzma.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}
_FILE_TYPES, _LINK_TYPES = b"0\x007", b"12S"
# The key runs to the first dot of the base name. Hidden files, such as macOS's `._a.jpg`, and
# names like `__x__` are no parts.
_KEY_AND_PART = re.compile(r"(?!__[^/]*__(?:/|$)|__MACOSX/)((?:.*/)?[^./]+)\.([^/]+)", re.DOTALL)


class Member(NamedTuple):
    name: str
    offset: int
    content: bytes | None
    """None for a link or a sparse file."""


class TarSample(NamedTuple):
    key: str
    parts: dict[str, bytes]
    """Each member's content, by the rest of its name in lower case, such as `jpg` or `0.jpg`."""
    place: tuple[tuple[int, int], ...]
    """Each part's offset and size."""
    error: str | None = None


def is_tar_name(name: str) -> bool:
    return name.lower().removesuffix(".gz").endswith(TAR_SUFFIXES)


def samples_in(path: Path) -> Iterator[TarSample]:
    """Yield the runs of adjacent members that share a key. Raise if the tar is cut or empty."""
    named = ((_KEY_AND_PART.fullmatch(member.name), member) for member in members_of(path))
    members = ((match[1], match[2].lower(), member) for match, member in named if match)
    is_empty = True
    for key, run in groupby(members, key=lambda item: item[0]):
        parts, place, error, is_empty = dict[str, bytes](), [], None, False
        for _, part, member in run:
            if member.content is None:
                error = f"{member.name} is a link or a sparse file; pack the file's content"
            elif part in parts:
                error = (
                    f"the sample {key} has the part {part!r} twice; give each sample its own key"
                )
            else:
                parts[part] = member.content
                place.append((member.offset, len(member.content)))
        yield TarSample(key, parts, tuple(place), error)
    if is_empty:
        raise DataError(
            f"The shard {path} is empty: it holds no files named like KEY.jpg or KEY.json. Fetch "
            "or pack it again, or leave it out."
        )


def decompressor(path: Path) -> Callable[..., Any] | None:
    with path.open("rb") as file:
        head = file.read(10)
    return next((opener for mark, opener in _DECOMPRESSORS.items() if head.startswith(mark)), None)


def members_of(path: Path) -> Iterator[Member]:
    try:
        with (decompressor(path) or open)(path, "rb") as file:
            if file.peek(1):
                yield from _members(file)
    except (EOFError, ValueError, OSError, zlib.error, lzma.LZMAError) as error:
        if isinstance(error, OSError) and error.errno:
            raise DataError(f"Cannot read {path}: {error.strerror}.") from error
        raise DataError(
            f"The shard {path} is cut short or damaged ({error}). Fetch or pack it again."
        ) from error


def _members(file: BinaryIO) -> Iterator[Member]:
    position, extended = 0, dict[bytes, bytes]()
    while (header := file.read(_BLOCK)) != _END_MARK:
        if len(header) < _BLOCK:
            raise EOFError(f"it ends after {position + len(header):,} bytes, without an end mark")
        name, size, kind = _parse_header(header, position)
        if kind not in b"xgLK":
            name, size = extended.get(b"path", name), int(extended.get(b"size", size))
        content, padding = file.read(size), -size % _BLOCK
        if len(content) + len(file.read(padding)) < size + padding:
            raise EOFError(f"it ends within {name.decode(errors='replace')}")
        if kind == b"x":
            extended |= _pax_fields(content)
        elif kind == b"L":
            extended[b"path"] = content.rstrip(b"\0")
        elif kind not in b"gK":
            if kind in _FILE_TYPES or kind in _LINK_TYPES:
                is_whole = kind in _FILE_TYPES and b"GNU.sparse.name" not in extended
                text = name.decode(errors="replace")
                yield Member(text, position + _BLOCK, content if is_whole else None)
            extended = {}
        position += _BLOCK + size + padding
    rest = file.read(_LONGEST_PADDING)
    if rest.count(0) < len(rest) or len(rest) == _LONGEST_PADDING:
        raise ValueError(f"it goes on after its end mark at byte {position:,}")


def _parse_header(header: bytes, position: int) -> tuple[bytes, int, bytes]:
    """Return a member's name, size and type."""
    # The checksum counts its own eight bytes as spaces.
    total = _sum(header[:148]) + 8 * ord(" ") + _sum(header[156:334]) + _sum(header[334:])
    if header[148:156].strip(b" \0").lstrip(b"0") != b"%o" % total:
        raise ValueError(f"byte {position:,} begins no tar header")
    name, digits = header[:100].partition(b"\0")[0], header[124:136]
    if header[345] and header[257:263] == b"ustar\0":
        name = header[345:500].partition(b"\0")[0] + b"/" + name
    size = int.from_bytes(digits[1:]) if digits[0] == 0x80 else int(digits.strip(b" \0") or b"0", 8)
    return name, size, header[156:157]


def _sum(content: bytes) -> int:
    """Add up at most 256 bytes, many times faster than `sum` does."""
    return (zlib.adler32(content) & 0xFFFF) - 1


def _pax_fields(content: bytes) -> dict[bytes, bytes]:
    """Parse the lines `LENGTH NAME=VALUE` that hold what a plain header has no room for."""
    fields, start = {}, 0
    while start < len(content) and content[start]:
        space = content.index(b" ", start)
        if (end := start + int(content[start:space])) <= space:
            raise ValueError("an extended header is not valid")
        name, _, value = content[space + 1 : end - 1].partition(b"=")
        fields[name], start = value, end
    return fields


class TarContainer(TextContainer):
    """Finds media among the parts of their sample: as a whole part, within one, or in base64."""

    def find(self, place: Any, content: bytes) -> Extent | None:
        for offset, size in sorted(place or (), key=lambda part: part[1]):
            if size < len(content):
                continue
            part = self.read_range(0, offset, size)
            if (at := 0 if part == content else part.find(content)) >= 0:
                return Extent(offset + at, len(content))
            if extent := super().find((offset, offset + size), content):
                return extent
        return None


def container_of(path: Path) -> TarContainer | None:
    """A compressed tar cannot be sought in, so it has none, and the index keeps its media."""
    return None if decompressor(path) else TarContainer([path])
