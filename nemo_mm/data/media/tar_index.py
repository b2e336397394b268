"""List a tar's members once, into a sorted table, and open them by their names."""

import bz2
import gzip
import hashlib
import lzma
import posixpath
import tarfile
import unicodedata
import zlib
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from nemo_mm.data.media.sections import open_section
from nemo_mm.errors import DataError
from nemo_mm.utils.entries import (
    array_chunks,
    chunks_of,
    content_checksum,
    read_array,
    read_entry,
    report_damage,
    write_entry,
)
from nemo_mm.utils.files import check_stamp, file_stamp, fingerprint, locked, writing_to_cache

_FORMAT = 2
_ENTRY = np.dtype(
    [("key", "S16"), ("shard", "<i4"), ("offset", "<i8"), ("size", "<i8"), ("sum", "<u8")]
)
_COMPRESSIONS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh9": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_SIDE_FILES = (".DS_Store", "Thumbs.db", "desktop.ini")


def _key(normal_name: bytes) -> bytes:
    """Hash a member's name. Names that reach the same file once unpacked have the same key."""
    digest = hashlib.blake2b(normal_name, digest_size=15).digest()
    return digest + b"."  # NumPy would drop trailing zero bytes


def _normal_name(name: str) -> bytes:
    path = posixpath.normpath(unicodedata.normalize("NFC", name.replace("\\", "/"))).lstrip("/")
    return path.encode(errors="surrogatepass")


class TarIndex:
    """Finds and opens the members of tar shards. It keeps no shard open.

    A compressed shard cannot be sought in, so it is unpacked into the cache. The table has the
    checksums of that copy's members, and each is verified when it is opened.
    """

    def __init__(self, archives: list[Path], stamps: list[str], cache: Path) -> None:
        self.archives, self.stamps, self._root = archives, stamps, cache / "archives"
        self._name = fingerprint([_FORMAT, stamps])
        self._members = self._table("members", self._list_members)
        self._keys = self._members["key"]

    def find(self, name: str) -> Any:
        """Return a member's row of the table, or None."""
        key = _key(_normal_name(name))
        at = bisect_left(self._keys, key)  # searchsorted would copy the strided column
        return self._members[at] if at < len(self._keys) and self._keys[at] == key else None

    def open(self, name: str) -> BinaryIO:
        _, shard, offset, size, total = self.find(name).tolist()
        archive, copy = self.archives[shard], self._copy_path(shard)
        check_stamp(archive, self.stamps[shard])
        if not total:
            return open_section(archive, offset, size)
        if file := _verified(copy, offset, size, total):
            return file
        with self._locked(copy):
            # Another process may have mended the copy meanwhile.
            if file := _verified(copy, offset, size, total):
                return file
            if copy.exists():
                report_damage(copy)
            self._unpack(shard)
            return open_section(copy, offset, size)

    @cached_property
    def names(self) -> NDArray[np.bytes_]:
        """Return the sorted names of all members. Only a folder of frames needs this table."""

        def build() -> NDArray[np.bytes_]:
            shards = [np.array([*self._places(at)], "S") for at in range(len(self.archives))]
            return np.unique(np.concatenate(shards))

        return self._table("names", build)

    def _table(self, title: str, build: Callable[[], NDArray[Any]]) -> NDArray[Any]:
        path = self._root / self._name / f"{title}.entry"
        if (table := read_array(path, discard=True)) is not None:
            return table
        with self._locked(path):
            if (table := read_array(path)) is not None:
                return table
            write_entry(path, array_chunks(table := build()))
        stored = read_array(path)  # a large table is then mapped, and shared between processes
        return table if stored is None else stored

    @contextmanager
    def _locked(self, path: Path) -> Iterator[None]:
        with writing_to_cache(self._root), locked(path.with_suffix(".lock")):
            for draft in path.parent.glob(f".*.{path.name}"):  # of a process that was killed
                draft.unlink()
            yield

    def _list_members(self) -> NDArray[Any]:
        members: dict[bytes, tuple[Any, ...]] = {}
        for shard in range(len(self.archives)):
            members |= {_key(name): (shard, *place) for name, place in self._places(shard).items()}
        return np.array([(key, *members[key]) for key in sorted(members)], _ENTRY)

    def _places(self, shard: int) -> dict[bytes, tuple[int, int, int]]:
        """Return each member's offset, size and checksum. The checksum is 0 in a plain tar."""
        archive, copy = self.archives[shard], self._copy_path(shard)
        if _decompressor(archive) is None:
            try:
                return {name: (*place, 0) for name, place in _scan(archive, archive).items()}
            finally:
                check_stamp(archive, self.stamps[shard])
        with self._locked(copy):
            if read_entry(copy) is None:
                self._unpack(shard)
            places = _scan(copy, archive)
            return {name: (*place, _sum_at(copy, *place)) for name, place in places.items()}

    def _copy_path(self, shard: int) -> Path:
        return self._root / self.stamps[shard] / "unpacked.entry"

    def _unpack(self, shard: int) -> None:
        write_entry(self._copy_path(shard), _unpacked(self.archives[shard], self.stamps[shard]))


_open_indexes = WeakValueDictionary[tuple[Any, ...], TarIndex]()


def index_archives(archives: list[Path], cache: Path) -> TarIndex:
    """Return the shards' index. All data files that take their media from them share it."""
    key = (cache.resolve(), *archives, *(stamps := [file_stamp(archive) for archive in archives]))
    if (index := _open_indexes.get(key)) is None:
        index = _open_indexes[key] = TarIndex(archives, stamps, cache)
    return index


def names_in_folder(names: NDArray[np.bytes_], folder: str) -> list[str]:
    """Return the names of the members that lie directly in a folder."""
    path = _normal_name(folder)
    # "0" is the character after "/", so these two enclose all that lies below the folder.
    below = names[bisect_left(names, path + b"/") : bisect_left(names, path + b"0")]
    rests = (name[len(path) + 1 :].decode(errors="surrogatepass") for name in below)
    return [rest for rest in rests if "/" not in rest]


def _decompressor(archive: Path) -> Callable[..., Any] | None:
    try:
        with archive.open("rb") as file:
            head = file.read(8)
    except OSError as error:
        raise DataError(f"{archive} cannot be read: {error.strerror}.") from error
    return next((opener for mark, opener in _COMPRESSIONS.items() if head.startswith(mark)), None)


def _unpacked(archive: Path, stamp: str) -> Iterator[bytes]:
    """Yield the plain tar. A failure to write it is not raised in here, so the two stay apart."""
    try:
        with (_decompressor(archive) or open)(archive, "rb") as file:
            yield from chunks_of(file)
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        check_stamp(archive, stamp)
        raise DataError(f"Cannot unpack {archive}; is it cut short? ({error})") from error
    check_stamp(archive, stamp)


def _sum_at(path: Path, offset: int, size: int) -> int:
    with open_section(path, offset, size) as file:
        return int(content_checksum(file)[:16], 16) or 1


def _verified(path: Path, offset: int, size: int, total: int) -> BinaryIO | None:
    with suppress(OSError):
        if _sum_at(path, offset, size) == total:
            return open_section(path, offset, size)
    return None


def _scan(file: Path, archive: Path) -> dict[bytes, tuple[int, int]]:
    """Return each member's offset and size. As when unpacking, the last of one name counts."""
    places, links = {}, {}
    try:
        with tarfile.open(file, "r:") as tar:
            while member := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]  # it would keep every header
                if member.isreg() and not member.issparse() and not _is_side_file(member.name):
                    places[_normal_name(member.name)] = (member.offset_data, member.size)
                elif member.islnk() or member.issym():
                    base = posixpath.dirname(member.name) if member.issym() else ""
                    links[_normal_name(member.name)] = _normal_name(
                        posixpath.join(base, member.linkname)
                    )
            tar.fileobj.seek(tar.offset)
            if tar.fileobj.read(tarfile.BLOCKSIZE) != tarfile.NUL * tarfile.BLOCKSIZE:
                raise tarfile.ReadError("no end-of-archive mark")
    except tarfile.TarError as error:
        raise DataError(
            f"{archive} is truncated or is no tar archive ({error}). Fetch or pack it again."
        ) from error
    return places | {name: places[target] for name, target in links.items() if target in places}


def _is_side_file(name: str) -> bool:
    base = posixpath.basename(name)
    return base.startswith("._") or base in _SIDE_FILES or "__MACOSX/" in name
