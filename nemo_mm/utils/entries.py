"""Write and read the cache's entries, each with a checksum that is verified whenever it is read.

An entry ends with the checksum of its name and its content. A damaged one counts as absent.
"""

import io
import logging
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128

from nemo_mm.utils.mapped import map_file

log = logging.getLogger(__name__)

_SUM_BYTES = 16
_CHUNK_BYTES = 2**20
_MAPPED_BYTES = 2**26  # a smaller entry is copied, so that no later damage can reach it

Bytes = bytes | memoryview


@contextmanager
def drafted(path: Path, chunks: Iterable[Bytes]) -> Iterator[Path]:
    """Yield a whole entry under a temporary name, for the caller to rename to `path`.

    It is not flushed to the disk, since the checksum shows what a crash has torn.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft, total = (
        path.with_name(f".{uuid.uuid4().hex[:8]}.{path.name}"),
        xxh3_128(path.name.encode()),
    )
    try:
        with draft.open("wb") as file:
            for chunk in chunks:
                total.update(chunk)
                file.write(chunk)
            file.write(total.digest())
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def write_entry(path: Path, chunks: Iterable[Bytes]) -> None:
    with drafted(path, chunks) as draft:
        draft.replace(path)


def read_entry(path: Path, discard: bool = False) -> memoryview | None:
    """Return an entry's content, or None. Set `discard` if no new entry will replace a bad one.

    The file's modification time becomes that of its last use.
    """
    try:
        is_large = path.stat().st_size > _MAPPED_BYTES
        stored = map_file(path).data if is_large else memoryview(path.read_bytes())
    except OSError:
        return None
    content, total = stored[:-_SUM_BYTES], xxh3_128(path.name.encode())
    total.update(content)
    is_sound = total.digest() == stored[-_SUM_BYTES:]
    if not is_sound:
        report_damage(path)
    with suppress(OSError):  # the cache may be read-only
        if is_sound:
            os.utime(path)
        elif discard:
            path.unlink()
    return content if is_sound else None


def report_damage(path: Path) -> None:
    log.warning("%s is damaged, and is rebuilt.", path, extra={"every_rank": True})


def array_chunks(array: NDArray[Any]) -> list[Bytes]:
    """Return an array in NumPy's file format, without a copy of its values."""
    header, array = io.BytesIO(), np.ascontiguousarray(array)
    np.lib.format.write_array_header_2_0(header, np.lib.format.header_data_from_array_1_0(array))
    return [header.getvalue(), array.reshape(-1).view(np.uint8).data]


def read_array(path: Path, discard: bool = False) -> NDArray[Any] | None:
    """Return the read-only array in an entry that `array_chunks` has filled, or None."""
    if (content := read_entry(path, discard)) is None:
        return None
    header = io.BytesIO(content[:4096])
    np.lib.format.read_magic(header)
    shape, _, dtype = np.lib.format.read_array_header_2_0(header)
    return np.ndarray(shape, dtype, content[header.tell() :])


def remembered(cache: Path, key: str, compute: Callable[[], str]) -> str:
    """Return the digest that is stored under `key`, or else compute it and try to store it."""
    path = cache / "digests" / f"{key}.entry"
    if (content := read_entry(path)) is not None:
        return str(content, "ascii")
    digest = compute()
    with suppress(OSError):  # it only saves time, and what must be stored will name the cause
        write_entry(path, [digest.encode()])
    return digest


def chunks_of(file: Any) -> Iterator[bytes]:
    return iter(lambda: file.read(_CHUNK_BYTES), b"")


def content_checksum(file: Any) -> str:
    """Return the checksum of what is left to read in a binary file."""
    total = xxh3_128()
    for chunk in chunks_of(file):
        total.update(chunk)
    return total.hexdigest()
