"""List a tar's members once, into a sorted table that every process maps."""

import bz2
import gzip
import hashlib
import lzma
import posixpath
import shutil
import tarfile
import unicodedata
import zlib
from bisect import bisect_left
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_mm.errors import DataError
from nemo_mm.utils.files import atomic_path, file_stamp, fingerprint, locked

_FORMAT = 1
_ENTRY = np.dtype([("key", "S16"), ("shard", "<i4"), ("offset", "<i8"), ("size", "<i8")])
_COMPRESSIONS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh9": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_SIDE_FILES = (".DS_Store", "Thumbs.db", "desktop.ini")


def member_key(name: str) -> bytes:
    """Hash a member's name. Names that reach the same file once unpacked have the same key."""
    return _key(_normal_name(name))


def _key(normal_name: bytes) -> bytes:
    digest = hashlib.blake2b(normal_name, digest_size=15).digest()
    return digest + b"."  # NumPy would drop trailing zero bytes


def _normal_name(name: str) -> bytes:
    path = posixpath.normpath(unicodedata.normalize("NFC", name.replace("\\", "/"))).lstrip("/")
    return path.encode(errors="surrogatepass")


def index_archives(archives: list[Path], cache: Path) -> tuple[list[Path], NDArray[Any]]:
    """Return the files to read members from, and the table of members."""
    folder = cache / "archives"
    table = _table_path(archives, cache, "")
    with locked(table.with_suffix(".lock")):
        plain = [_decompressed(archive, folder) for archive in archives]
        return plain, _mapped(table, lambda: _entries(archives, plain))


def index_names(archives: list[Path], plain: list[Path], cache: Path) -> NDArray[np.bytes_]:
    """Return the sorted names of all members. Only a folder of frames needs this second table."""
    table = _table_path(archives, cache, "-names")

    def names() -> NDArray[np.bytes_]:
        shards = [np.array([*_scan(*paths)], "S") for paths in zip(plain, archives, strict=True)]
        return np.unique(np.concatenate(shards))

    with locked(table.with_suffix(".lock")):
        return _mapped(table, names)


def names_in_folder(names: NDArray[np.bytes_], folder: str) -> list[str]:
    """Return the names of the members that lie directly in a folder."""
    path = _normal_name(folder)
    # "0" is the character after "/", so these two enclose all that lies below the folder.
    below = names[bisect_left(names, path + b"/") : bisect_left(names, path + b"0")]
    rests = (name[len(path) + 1 :].decode(errors="surrogatepass") for name in below)
    return [rest for rest in rests if "/" not in rest]


def _table_path(archives: list[Path], cache: Path, suffix: str) -> Path:
    return cache / "archives" / f"{fingerprint([_FORMAT, *map(file_stamp, archives)])}{suffix}.npy"


def _mapped(table: Path, build: Callable[[], NDArray[Any]]) -> NDArray[Any]:
    try:
        return np.load(table, mmap_mode="r")
    except (OSError, ValueError, EOFError):  # not built yet, or damaged
        rows = build()
        with atomic_path(table) as temporary:
            np.save(temporary, rows)
        return np.load(table, mmap_mode="r")


def _entries(archives: list[Path], plain: list[Path]) -> NDArray[Any]:
    members: dict[bytes, tuple[int, int, int]] = {}
    for shard, (archive, file) in enumerate(zip(archives, plain, strict=True)):
        members |= {_key(name): (shard, *place) for name, place in _scan(file, archive).items()}
    return np.array([(key, *members[key]) for key in sorted(members)], _ENTRY)


def _decompressed(archive: Path, folder: Path) -> Path:
    """Return a seekable tar. A compressed one is not, so it is unpacked into the cache once."""
    with archive.open("rb") as file:
        head = file.read(8)
    opener = next((opener for mark, opener in _COMPRESSIONS.items() if head.startswith(mark)), None)
    if opener is None:
        return archive
    plain = folder / f"{file_stamp(archive)}.tar"
    if not plain.exists():
        try:
            with atomic_path(plain) as path, opener(archive) as source, path.open("wb") as target:
                shutil.copyfileobj(source, target)
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise DataError(f"Cannot unpack {archive}; is it cut short? ({error})") from error
    return plain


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
