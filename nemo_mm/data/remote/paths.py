"""Give addresses the part of `pathlib` that finding data needs, so that one code serves both."""

import io
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from os import PathLike
from pathlib import Path, PurePosixPath
from typing import Literal

from nemo_mm.data.remote import client
from nemo_mm.data.remote.client import FOLDER, Status
from nemo_mm.data.remote.revisions import pinned
from nemo_mm.errors import DataError
from nemo_mm.utils.addresses import protocol_of


@dataclass
class _Seen:
    """Holds what the store has said so far, by address."""

    statuses: dict[str, Status | None] = field(default_factory=dict)
    folders: dict[str, dict[str, Status]] = field(default_factory=dict)
    trees: dict[str, list[str]] = field(default_factory=dict)


@dataclass(frozen=True, order=True)
class RemotePath:
    """Names a file or a folder in an object store.

    The paths that are derived from it share its listings, so a listed file costs no request.
    `as_path` gives one that has seen nothing yet.
    """

    address: str
    _seen: _Seen = field(default_factory=_Seen, compare=False, repr=False)

    def __str__(self) -> str:
        return self.address

    def __truediv__(self, name: str) -> "RemotePath":
        if protocol_of(name):
            return RemotePath(pinned(name.rstrip("/")), self._seen)
        path = self
        for part in filter(None, name.split("/")):
            if part != ".":
                path = path.parent if part == ".." else RemotePath(f"{path}/{part}", self._seen)
        return path

    @property
    def name(self) -> str:
        return self.address.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> "RemotePath":
        above = self.address.rpartition("/")[0]
        return RemotePath(above, self._seen) if "://" in above else self

    @property
    def parents(self) -> list["RemotePath"]:
        return [] if self.parent == self else [self.parent, *self.parent.parents]

    def absolute(self) -> "RemotePath":
        return self

    def resolve(self) -> "RemotePath":
        return self

    def status(self) -> Status | None:
        if self.address not in self._seen.statuses:
            is_listed = self.parent != self and self.parent.address in self._seen.folders
            self._seen.statuses[self.address] = None if is_listed else client.status(self.address)
        return self._seen.statuses[self.address]

    def exists(self) -> bool:
        return self.status() is not None

    def is_dir(self) -> bool:
        return self.status() == FOLDER

    def is_file(self) -> bool:
        return self.status() not in (None, FOLDER)

    def iterdir(self) -> Iterator["RemotePath"]:
        if self.address not in self._seen.folders:
            self._seen.folders[self.address] = self._note(client.list_folder(self.address))
        return (self / name for name in sorted(self._seen.folders[self.address]))

    def glob(self, pattern: str) -> Iterator["RemotePath"]:
        """Yield the files and folders directly in this one whose names match."""
        return (path for path in self.iterdir() if fnmatchcase(path.name, pattern))

    def files_below(self) -> list[str]:
        """Return the relative names of all files at any depth. A request lists a thousand."""
        own = self._seen.folders.get(self.address)
        if own is not None and FOLDER not in own.values():
            return list(own)
        if self.address not in self._seen.trees:
            found = self._note(client.list_folder(self.address, recursive=True))
            self._seen.trees[self.address] = [name for name in found if found[name] != FOLDER]
        return self._seen.trees[self.address]

    def _note(self, found: dict[str, Status]) -> dict[str, Status]:
        self._seen.statuses |= {f"{self}/{name}": status for name, status in found.items()}
        return found

    def read_bytes(self) -> bytes:
        try:
            return client.read(self.address)
        except (FileNotFoundError, IsADirectoryError):
            raise DataError(f"{self} does not exist.") from None

    def open(self, mode: Literal["rb"] = "rb") -> io.BufferedReader:
        """Fetch a small file whole."""
        return io.BufferedReader(io.BytesIO(self.read_bytes()))


AnyPath = Path | RemotePath


def as_path(location: str | PathLike[str] | RemotePath) -> AnyPath:
    """Return a path for a setting's value, which may be an address."""
    if isinstance(location, RemotePath):
        return location
    if protocol_of(location):
        return RemotePath(pinned(str(location).rstrip("/")))
    return Path(str(location).removeprefix("file://")).expanduser()
