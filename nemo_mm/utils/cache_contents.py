"""Say what lies in a cache folder, and remove it.

The folder may hold a user's own files too. So a file is ours only if its whole path has the form
that its kind gives to files, and no link is followed.
"""

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from nemo_mm.utils.files import IN_USE

_KEY = "[0-9a-f]{32}"
_DRAFT = re.compile(r"\.[0-9a-f]{8}\.(?=[^/]+$)")
_COLUMNS = rf"(?P<entry>{_KEY})(\.lock|(\.partial|\.[0-9a-f]+)?/[^/]+\.(bin|json))"
_INDEX = (
    rf"[0-9a-f]{{2}}\.lock|(?P<entry>{_KEY})"
    r"(\.(index|partial|rechecked|lock)|(\.partial|\.[0-9a-f]+)?/[^/]+\.(bin|json))"
)


class Kind(NamedTuple):
    holds: str
    files: str
    """The pattern of its files' paths. The files of one entry agree in the group `entry`."""
    outlives_removal: bool = False
    """Whether a running job goes on without it."""
    can_be_remade: bool = True


# The patterns also match what earlier versions stored.
KINDS = {
    "index": Kind("tokenised data files", _INDEX),
    "tables": Kind("token tables", _COLUMNS),
    "features": Kind(
        "frozen towers' output",
        rf"ledger\.(entry|lock)|(?P<entry>{_KEY}/[0-9a-f]{{2}}/{_KEY})\.(entry|npy)",
        outlives_removal=True,
    ),
    "reference": Kind(
        "reference models' scores",
        rf"(?P<entry>{_KEY})/{_KEY}\.(entry|npy)",
        outlives_removal=True,
    ),
    "archives": Kind(
        "tar indexes, unpacked tars",
        rf"(?P<entry>{_KEY})(/(members|names|unpacked)\.(entry|lock)|(-names)?\.(npy|tar|lock))",
    ),
    "downloads": Kind("copies of remote files", rf"(?P<entry>{_KEY})/[^/]+"),
    "windows": Kind("streamed shards and indexes", rf"holders\.lock|(?P<entry>{_KEY})/.+"),
    "nemo": Kind(
        "unpacked .nemo files",
        rf"(?P<entry>{_KEY})/(description|weights)(\.lock|\.done|(\.partial)?/.+)",
    ),
    "digests": Kind("files' hashes", rf"(?P<entry>{_KEY})(\.entry)?", outlives_removal=True),
    "drawings": Kind(
        "the demos' data",
        r"(?P<entry>[0-9a-f]{8}/[^/]+/(train|validation))(\.lock|(\.partial)?/[^/]+)",
    ),
    "records": Kind(
        "records passed from Python",
        rf"(?P<entry>{_KEY}/(val_)?data)\.jsonl",
        can_be_remade=False,
    ),
}


class StoredFile(NamedTuple):
    path: Path
    entry: str | None
    """The entry that it belongs to. A lock, a ledger and a draft belong to none."""
    is_draft: bool
    size: int
    written: int
    read: int
    """The times of its last change and its last reading, in nanoseconds."""


class Usage(NamedTuple):
    entries: int
    size: int
    last_use: float | None


def stored_files(folder: Path) -> Iterator[StoredFile]:
    """Yield our files in the folder of one kind."""
    pattern = re.compile(KINDS[folder.name].files)
    for parent, _, names in os.walk(folder):
        within = os.path.relpath(parent, folder)
        for name in names:
            final = name[draft.end() :] if (draft := _DRAFT.match(name)) else name
            if match := pattern.fullmatch(f"{within}/{final}".removeprefix("./")):
                entry = None if draft or name.endswith("lock") else match["entry"]
                with suppress(FileNotFoundError):  # a job has renamed or evicted it
                    status = (path := Path(parent, name)).lstat()
                    times = status.st_mtime_ns, status.st_atime_ns
                    yield StoredFile(path, entry, bool(draft), status.st_size, *times)


def usage(folder: Path) -> Usage:
    entries, size, last_use = set(), 0, 0
    for file in stored_files(folder):
        size += file.size
        if file.entry:
            entries.add(file.entry)
            last_use = max(last_use, file.written, file.read)
    return Usage(len(entries), size, last_use / 1e9 or None)


def remove(folder: Path, is_in_use: bool) -> None:
    """Remove our files of one kind. A running job keeps its locks, drafts and folders."""
    parents = set[Path]()
    for file in stored_files(folder):
        if not is_in_use or not (file.is_draft or file.path.name.endswith("lock")):
            file.path.unlink(missing_ok=True)
            parents.update(folder / above for above in file.path.relative_to(folder).parents)
    if not is_in_use:
        emptied = (*folder.glob("[0-9a-f]" * 32), *folder.glob("[0-9a-f]" * 32 + "/??"))
        parents.update(emptied)  # an eviction leaves its folders behind
        for parent in sorted(parents, reverse=True):
            with suppress(OSError):  # it holds other files
                parent.rmdir()


@contextmanager
def keeping_jobs_out(cache: Path) -> Iterator[bool]:
    """Yield whether a job is using the cache. If none is, new ones wait for the block's end."""
    with (cache / IN_USE).open("a") as file:
        is_in_use = False
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            is_in_use = True
        yield is_in_use
        if not is_in_use:
            (cache / IN_USE).unlink(missing_ok=True)
