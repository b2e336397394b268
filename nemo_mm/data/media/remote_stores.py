"""Open media in object stores: in a remote folder, or at the addresses that records give."""

import io
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

from nemo_mm.data.media.embedded import Embedded
from nemo_mm.data.media.store import FolderStore, MediaStore, Stamp
from nemo_mm.data.remote import client
from nemo_mm.data.remote.paths import AnyPath, RemotePath, as_path
from nemo_mm.errors import DataError
from nemo_mm.utils.addresses import OBJECT_STORES, protocol_of

_REMEMBERED_NAMES = 4096


class RemoteStore(MediaStore):
    """Fetches each file whole, since a decoder would take a failed read for a damaged file."""

    def __init__(self, root: RemotePath | None) -> None:
        """Without a `root`, the names are addresses."""
        self._root = root
        self._status = lru_cache(_REMEMBERED_NAMES)(client.status)
        # A clip is opened several times in a row: for its times, its frames and its sound.
        self._content = lru_cache(1)(client.read)

    def __reduce__(self) -> tuple[type, tuple[RemotePath | None]]:
        return RemoteStore, (self._root,)

    def __str__(self) -> str:
        return str(self._root or "its store")

    def _address(self, name: str) -> str:
        if self._root is None:
            return str(as_path(name))
        # A record must not lead to any other kind of server.
        return str(self._root / f"./{name}".replace("\\", "/"))

    def find(self, name: str) -> str | None:
        found = self._status(self._address(name))
        return name if found and not found.is_folder else None

    def _list(self, folder: str) -> list[str]:
        address = self._address(folder)
        return list(client.list_folder(address)) if self._status(address) == client.FOLDER else []

    def identity(self) -> list[str]:
        return [str(self)]

    def watched(self, name: str, content: bool) -> AnyPath | None:
        """Watch only what is missing, since each start would else send a request for each file."""
        address = self._address(name)
        return None if self._status(address) else RemotePath(address)

    def stamp(self, name: str) -> None:
        return None

    def open(self, source: str | bytes | Embedded) -> BinaryIO:
        return io.BytesIO(self._read(source) if isinstance(source, str) else bytes(source))

    def _read(self, name: str) -> bytes:
        try:
            return self._content(self._address(name))
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            raise self.missing(name) from None


class StoreWithAddresses(MediaStore):
    """Leaves a name to a dataset's own store, unless it says where its file is."""

    def __init__(self, own: MediaStore) -> None:
        self._own, self._addresses = own, RemoteStore(None)
        self._full_paths = FolderStore(Path("/")) if isinstance(own, RemoteStore) else own

    def __str__(self) -> str:
        return str(self._own)

    def _of(self, name: object) -> MediaStore:
        if not isinstance(name, str):
            return self._own
        if "://" in name and protocol_of(name) in OBJECT_STORES:
            return self._addresses
        return self._full_paths if name.startswith("/") else self._own

    def identity(self) -> list[str]:
        return self._own.identity()

    def find(self, name: str) -> str | None:
        return self._of(name).find(name)

    def find_outside(self, name: str, takes_folder: bool = False) -> str | None:
        return self._of(name).find_outside(name, takes_folder)

    def now_holds(self, outside: str) -> bool:
        return self._own.now_holds(outside)

    def _list(self, folder: str) -> list[str]:
        return self._of(folder)._list(folder)

    def watched(self, name: str, content: bool) -> AnyPath | None:
        return self._of(name).watched(name, content)

    def missing(self, name: str) -> DataError:
        return self._of(name).missing(name)

    def stamp(self, name: str) -> Stamp | None:
        return self._of(name).stamp(name)

    def digest(self, source: str | bytes | Embedded) -> str:
        return self._of(source).digest(source)

    def open(self, source: str | bytes | Embedded) -> BinaryIO:
        return self._of(source).open(source)
