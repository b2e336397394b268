"""Keep a shard's copy and index on disk for as long as any process needs them, and no longer.

Each shard has a folder. A process that needs it holds a shared lock on one byte of a common file,
so ranks and jobs need no messages, and a process that is killed holds nothing.
"""

import fcntl
import os
import re
import shutil
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

from nemo_mm.errors import NetworkError
from nemo_mm.utils.files import locked, write_text, writing_to_cache

_KEY = re.compile("[0-9a-f]{32}")
_READY, _FAILURE = "ready", "failure"


class BusyError(Exception):
    """Another process is filling the shard's folder."""


class WindowCache:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def hold(self, key: str) -> None:
        with writing_to_cache(self._folder):
            self._holds.add(key)

    def release(self, key: str) -> None:
        self._holds.remove(key)

    def is_ready(self, key: str) -> bool:
        return (self._folder / key / _READY).exists()

    @contextmanager
    def filling(self, key: str, waits: bool = True) -> Iterator[Path]:
        """Yield a shard's folder. Until it has been filled, one process at a time gets it.

        The others wait, or else raise `BusyError`.
        """
        folder = self._folder / key
        with ExitStack() as stack:
            self.hold(key)
            stack.callback(self.release, key)
            if not self._await_turn(key, stack, waits):
                yield folder
                return
            try:
                yield folder
            except NetworkError as error:
                with suppress(OSError):
                    write_text(folder / _FAILURE, f"{uuid.uuid4().hex}\n{error}")
                raise
            with writing_to_cache(self._folder):
                (folder / _READY).touch()

    def sweep(self) -> None:
        """Remove the shards that no process holds, those of jobs that have ended too."""
        with suppress(FileNotFoundError):
            for folder in list(self._folder.iterdir()):
                if _KEY.fullmatch(folder.name):
                    with self._holds.excluding_others(folder.name) as is_unused:
                        if is_unused:
                            shutil.rmtree(folder, ignore_errors=True)

    def _await_turn(self, key: str, stack: ExitStack, waits: bool) -> bool:
        """Return whether this process is to fill the folder. `stack` then holds its lock."""
        if self.is_ready(key):
            return False
        folder = self._folder / key
        earlier = _failure_in(folder)
        with ExitStack() as lock, writing_to_cache(self._folder):
            lock.enter_context(locked(folder / "fill.lock", (lambda: None) if waits else _give_way))
            if self.is_ready(key):
                return False
            # If each rank in the queue went through its own retries, the job would time out.
            if (failure := _failure_in(folder)) != earlier:
                raise NetworkError(failure.partition("\n")[2])
            stack.enter_context(lock.pop_all())
            return True

    @property
    def _holds(self) -> "_Holds":
        return _holds_of(self._folder.resolve() / "holders.lock", os.getpid())


class _Holds:
    """Counts one process's holds. It has one descriptor, since closing any would end them all."""

    def __init__(self, path: Path) -> None:
        self._path, self._descriptor, self._counts = path, -1, Counter[str]()

    def add(self, key: str) -> None:
        if not self._counts[key]:
            self._lock(key, fcntl.LOCK_SH)
        self._counts[key] += 1

    def remove(self, key: str) -> None:
        self._counts[key] -= 1
        if self._counts[key] <= 0:
            del self._counts[key]
            self._lock(key, fcntl.LOCK_UN)

    @contextmanager
    def excluding_others(self, key: str) -> Iterator[bool]:
        """Yield whether nobody holds the key. If so, nobody can until the block ends."""
        is_unused = False
        if not self._counts[key]:
            with suppress(BlockingIOError, PermissionError):
                self._lock(key, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_unused = True
        try:
            yield is_unused
        finally:
            if is_unused:
                self._lock(key, fcntl.LOCK_UN)

    def _lock(self, key: str, kind: int) -> None:
        if self._descriptor >= 0 and not os.fstat(self._descriptor).st_nlink:  # it was cleared
            os.close(self._descriptor)
            self._descriptor = -1
        if self._descriptor < 0:
            if kind == fcntl.LOCK_UN:
                return
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        fcntl.lockf(self._descriptor, kind, 1, int(key[:15], 16))


@cache
def _holds_of(path: Path, process: int) -> _Holds:
    """A forked process inherits no lock, so it starts with no holds."""
    return _Holds(path)


def _give_way() -> None:
    raise BusyError


def _failure_in(folder: Path) -> str:
    with suppress(OSError):
        return (folder / _FAILURE).read_text()
    return ""
