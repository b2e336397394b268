"""Keep local copies of remote files."""

from contextlib import suppress
from pathlib import Path

from nemo_mm.data.remote import client
from nemo_mm.data.remote.client import Status
from nemo_mm.errors import JobError
from nemo_mm.utils.files import atomic_path, fingerprint, locked, writing_to_cache

DOWNLOADS = "downloads"
"""The folder in the cache for the copies that stay."""
_LONGEST_NAME = 50  # characters, of up to four bytes each


def copy_path(address: str, status: Status, folder: Path) -> Path:
    """Return where a file's copy lies. It keeps its name, by which sources tell its format."""
    key = fingerprint([address, status.size, status.version])
    return folder / key / address.rpartition("/")[2][-_LONGEST_NAME:]


def local_copy(address: str, status: Status, folder: Path) -> Path:
    """Return the copy of one version of a file. One process fetches it; the others wait."""
    path = copy_path(address, status, folder)
    if _is_whole(path, status):
        return path
    with writing_to_cache(folder), locked(path.parent / ".lock"):
        if not _is_whole(path, status):
            for draft in path.parent.glob(".????????.*"):  # of a process that was killed
                draft.unlink()
            with atomic_path(path) as draft:
                check_unchanged(address, status, client.download(address, draft))
    return path


def _is_whole(path: Path, status: Status) -> bool:
    with suppress(OSError):
        return path.stat().st_size == status.size
    return False


def check_unchanged(address: str, listed: Status, now: Status | None) -> None:
    """Raise an error that no job passes over, unless a file is still as it was listed."""
    if now == listed:
        return
    if now is None:
        change = "it is gone"
    elif now.size != listed.size:
        change = f"it had {listed.size:,} bytes, and has {now.size:,}"
    else:
        change = "it was written again"
    raise JobError(
        f"{address} has changed since it was listed: {change}. Put the file back, or start a new "
        "run once nothing writes to it."
    )
