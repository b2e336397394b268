"""Cache a frozen tower's output on disk, in one entry per media item.

An item is needed once per epoch. To evict the least recently used would thus drop each one just
before its turn, whenever the epoch is larger than the cache. So a run evicts only what has not been
used since it began, other towers' features first, and adds nothing once none of that is left.

All writers count the bytes in one ledger, under a lock, so that one limit holds for them together.
"""

import fcntl
import json
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from nemo_mm.errors import JobError
from nemo_mm.utils.cache_contents import stored_files
from nemo_mm.utils.entries import array_chunks, drafted, read_array, read_entry, write_entry
from nemo_mm.utils.files import writing_to_cache

log = logging.getLogger(__name__)

_FREED_SHARE = 1 / 8  # an eviction lists all entries, so it makes room for many steps


class _Ledger(NamedTuple):
    used: int
    """The bytes of all entries. After a crash it may be too high, but never too low."""
    counted: int
    """When the entries were last listed, in nanoseconds."""
    oldest: int
    """No entry's last use lies before this time."""


class FeatureCache:
    def __init__(self, cache: Path, tower: str, limit_bytes: float) -> None:
        """Open the cache of one tower. `tower` stands for all but the pixels that it depends on."""
        self._root, self._tower, self._limit = cache / "features", tower, limit_bytes
        self._ledger, self._lock = self._root / "ledger.entry", self._root / "ledger.lock"
        self._began = 0
        self._is_counted = self._is_full = self._has_failed = False
        with self._giving_up_on_failure():
            self._began = self._now()

    def get(self, name: str) -> NDArray[Any] | None:
        features = read_array(self._path(name))
        return None if features is None else features.copy()  # torch wants it writable

    def put(self, features: Mapping[str, NDArray[Any]]) -> None:
        """Store as many of these as there is room for."""
        paths = {self._path(name): values for name, values in features.items()}
        if self._is_full:  # a damaged entry still has its place
            paths = {path: values for path, values in paths.items() if path.exists()}
        if self._has_failed or (self._is_counted and not paths):
            return
        with self._giving_up_on_failure(), ExitStack() as stack:
            drafts = {
                path: stack.enter_context(drafted(path, array_chunks(values)))
                for path, values in paths.items()
                if values.nbytes < self._limit
            }
            with self._lock.open("a") as lock:
                fcntl.lockf(lock, fcntl.LOCK_EX)
                self._admit(drafts)

    def _admit(self, drafts: dict[Path, Path]) -> None:
        """Give the drafts that fit their names. The caller holds the lock."""
        growth = {path: _size(draft) - _size(path) for path, draft in drafts.items()}
        ledger = self._with_room_for(sum(growth.values()))
        used, admitted = ledger.used, []
        for path, size in growth.items():
            if used + size <= self._limit:
                used += size
                admitted.append(path)
        write_entry(self._ledger, [json.dumps(ledger._replace(used=used)).encode()])
        for path in admitted:
            with suppress(FileNotFoundError):  # a job that has just begun took it for a leftover
                drafts[path].replace(path)
        self._is_counted = True
        if len(admitted) < len(drafts) and not self._is_full:
            self._is_full = True
            log.info(
                "The features in use fill model.data.feature_cache_gib in %s. The rest is computed "
                "each time.",
                self._root,
            )

    def _with_room_for(self, size: int) -> _Ledger:
        """Return the ledger. Each job counts anew, since files may have come or gone by hand."""
        if (content := read_entry(self._ledger)) is not None:
            ledger = _Ledger(*json.loads(bytes(content)))
            can_evict = ledger.oldest < self._began or ledger.used > self._limit
            if ledger.counted >= self._began and (
                ledger.used + size <= self._limit or not can_evict
            ):
                return ledger
        return self._evict(size)

    def _evict(self, size: int) -> _Ledger:
        now, entries = self._now(), []
        for file in stored_files(self._root):
            if file.entry:
                is_in_use, is_own = file.written >= self._began, self._tower in file.path.parts
                entries.append((is_in_use, is_own, file.written, file.size, file.path))
            elif file.is_draft and file.written < self._began:
                file.path.unlink(missing_ok=True)
        used, oldest = sum(entry[3] for entry in entries), now
        wanted = max(size, self._limit * _FREED_SHARE) if used + size > self._limit else 0
        for is_in_use, _, last_use, held, path in sorted(entries):
            if used > self._limit - (0 if is_in_use else wanted):
                path.unlink(missing_ok=True)
                used -= held
            else:
                oldest = min(oldest, last_use)
        return _Ledger(used, now, oldest)

    def _now(self) -> int:
        """Read the file system's clock, by which uses are dated on all nodes alike."""
        self._root.mkdir(parents=True, exist_ok=True)
        os.utime(self._root)
        return self._root.stat().st_mtime_ns

    @contextmanager
    def _giving_up_on_failure(self) -> Iterator[None]:
        try:
            with writing_to_cache(self._root):
                yield
        except JobError as error:
            self._has_failed = True
            log.warning("No more features are stored. %s", error, extra={"every_rank": True})

    def _path(self, name: str) -> Path:
        return self._root / self._tower / name[:2] / f"{name}.entry"


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
