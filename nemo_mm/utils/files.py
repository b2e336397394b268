"""File helpers that every package shares: atomic writes, locks, hashes and the cache folder."""

import dataclasses
import errno
import fcntl
import hashlib
import json
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash

from nemo_mm.errors import DataError, JobError, UserError
from nemo_mm.utils.entries import remembered

_POLL_SECONDS = 0.2
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_TICK_SECONDS, _COARSE_TICK_SECONDS = 0.02, 2.0
_OTHER_CACHE = "set model.data.cache_dir. `nemo-mm cache` shows what takes the room"
IN_USE = ".nemo_mm_in_use"
"""The file in a cache folder on which every job that uses the folder holds a shared lock."""
_jobs: list[tuple[ExitStack, set[Path]]] = []

# What we store is checked against damage, not forgery, so the checksum is a fast one.
new_checksum = xxhash.xxh3_128
checksum = xxhash.xxh3_128_hexdigest


def cache_location(chosen: str | os.PathLike[str] | None = None) -> Path:
    """Return `chosen`, else $NEMO_MM_CACHE, else `nemo_mm` in the user's cache."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(chosen or os.environ.get("NEMO_MM_CACHE") or home / "nemo_mm").expanduser()


def cache_folder(chosen: str | os.PathLike[str] | None = None) -> Path:
    """Create and return the cache's folder. Within `using_caches`, mark it as in use."""
    folder = cache_location(chosen)
    try:
        with naming_full_disk(folder, _OTHER_CACHE):
            folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DataError(
            f"Cannot create the cache folder {folder}: {error.strerror}. "
            "Set model.data.cache_dir or NEMO_MM_CACHE to a folder that you can write to."
        ) from error
    for locks, held in _jobs[:1]:  # the outermost block ends last
        if (resolved := folder.resolve()) not in held:
            held.add(resolved)
            with suppress(OSError):  # the cache may be read-only
                _share_lock(folder / IN_USE, locks)
    return folder


def _share_lock(path: Path, locks: ExitStack) -> None:
    while True:
        descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o666)
        locks.callback(os.close, descriptor)
        fcntl.lockf(descriptor, fcntl.LOCK_SH)
        if os.fstat(descriptor).st_nlink:  # else it was cleared away while we waited
            return


@contextmanager
def using_caches() -> Iterator[None]:
    """Keep `nemo-mm cache clear` from what a job needs, in each cache that the block opens."""
    with ExitStack() as locks:
        _jobs.append((locks, set()))
        locks.callback(_jobs.pop)
        yield


@contextmanager
def writing_to_cache(folder: Path) -> Iterator[None]:
    """Report a failure to write below a folder of the cache as a UserError."""
    try:
        with naming_full_disk(folder, _OTHER_CACHE):
            yield
    except OSError as error:
        raise JobError(
            f"Cannot write to {folder}: {error}. Set model.data.cache_dir to another folder."
        ) from error


@contextmanager
def naming_full_disk(folder: Path, way_out: str) -> Iterator[None]:
    """Report a write below `folder` that finds no room as a UserError, which offers `way_out`."""
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        raise JobError(
            f"The disk of {folder} is full ({error.strerror}). Make room, or {way_out}."
        ) from error


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex[:8]}.{path.name}")
    try:
        yield temporary
        sync(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write a UTF-8 text file atomically."""
    with atomic_path(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="replace")


@contextmanager
def writing_output(path: Path) -> Iterator[None]:
    """Report a failure to write a file whose path the user chose as a UserError."""
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another place.") from error


def write_output(path: Path, text: str) -> None:
    with writing_output(path):
        write_text(path, text)


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=1) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """Read a JSON Lines file, if it exists. A line that a kill cut short is left out."""
    if not path.exists():
        return []
    records = []
    for line in path.read_text(errors="replace").splitlines():
        try:
            records.append(json.loads(line))
        except ValueError:
            continue
    return records


@contextmanager
def locked(path: Path, on_busy: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Hold a lock that ends with the process, however it ends; forked workers do not inherit it.

    `on_busy` is called once if another process holds it. It may raise, to give up.
    """
    with naming_full_disk(path.parent, "choose a folder on another disk"):
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a")
    with file:
        if not _try_lock(file.fileno()):
            on_busy()
            while not _try_lock(file.fileno()):
                time.sleep(_POLL_SECONDS)
        yield


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return False
        raise OSError(error.errno, "the file system offers no locks") from error
    return True


def fingerprint(value: object) -> str:
    """Return a short hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]


def changed_fields(value: Any) -> Any:
    """Return a dataclass's non-default fields as a dict, so that a new field changes no hash."""
    if not dataclasses.is_dataclass(value):
        return value
    values = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
    return {field.name: changed_fields(held) for field, held in values if held != _default(field)}


def _default(field: dataclasses.Field[Any]) -> Any:
    return field.default_factory() if callable(field.default_factory) else field.default


def file_stamp(path: Path) -> str:
    """Return a hash that changes whenever the file does, without reading the file."""
    status = path.stat()
    # A second change within one tick of the file system's clock would leave the times as they are.
    tick = _TICK_SECONDS if status.st_ctime_ns % 10**9 else _COARSE_TICK_SECONDS
    if abs(age := time.time() - status.st_ctime) < tick:
        time.sleep(tick - age)
    times = [status.st_mtime_ns, status.st_ctime_ns]
    return fingerprint([path.resolve(), status.st_ino, status.st_size, times])


def check_stamp(path: Path, stamp: str) -> None:
    """Raise an error unless the file still has this stamp. No job may pass over it."""
    with suppress(OSError):
        if file_stamp(path) == stamp:
            return
    raise JobError(f"{path} changed while it was read. Start again once nothing writes to it.")


def file_digest(path: Path, cache: Path) -> str:
    """Return a file's SHA-256, remembered in the cache for as long as the file is untouched."""
    stamp = file_stamp(path)

    def compute() -> str:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        check_stamp(path, stamp)
        return digest

    return remembered(cache, stamp, compute)
