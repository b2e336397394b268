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
    path = posixpath.normpath(unicodedata.normalize("NFC", name.replace("\\", "/"))).lstrip("/")
    digest = hashlib.blake2b(path.encode(errors="surrogatepass"), digest_size=15).digest()
    return digest + b"."  # NumPy would drop trailing zero bytes


def index_archives(archives: list[Path], cache: Path) -> tuple[list[Path], NDArray[Any]]:
    """Return the files to read members from, and the table of members."""
    folder = cache / "archives"
    table = folder / f"{fingerprint([_FORMAT, *map(file_stamp, archives)])}.npy"
    with locked(table.with_suffix(".lock")):
        plain = [_decompressed(archive, folder) for archive in archives]
        try:
            return plain, np.load(table, mmap_mode="r")
        except (OSError, ValueError, EOFError):  # not built yet, or damaged
            members: dict[bytes, tuple[int, int, int]] = {}
            for shard, (archive, file) in enumerate(zip(archives, plain, strict=True)):
                members |= {key: (shard, *place) for key, place in _scan(file, archive).items()}
            entries = np.array([(key, *members[key]) for key in sorted(members)], _ENTRY)
            with atomic_path(table) as temporary:
                np.save(temporary, entries)
            return plain, np.load(table, mmap_mode="r")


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
                    places[member_key(member.name)] = (member.offset_data, member.size)
                elif member.islnk() or member.issym():
                    base = posixpath.dirname(member.name) if member.issym() else ""
                    links[member_key(member.name)] = member_key(
                        posixpath.join(base, member.linkname)
                    )
            tar.fileobj.seek(tar.offset)
            if tar.fileobj.read(tarfile.BLOCKSIZE) != tarfile.NUL * tarfile.BLOCKSIZE:
                raise tarfile.ReadError("no end-of-archive mark")
    except tarfile.TarError as error:
        raise DataError(
            f"{archive} is truncated or is no tar archive ({error}). Fetch or pack it again."
        ) from error
    return places | {key: places[target] for key, target in links.items() if target in places}


def _is_side_file(name: str) -> bool:
    base = posixpath.basename(name)
    return base.startswith("._") or base in _SIDE_FILES or "__MACOSX/" in name
