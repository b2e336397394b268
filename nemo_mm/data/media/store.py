"""Open media files by name, from a folder, a tar or tar shards."""

import io
import os
import unicodedata
from abc import ABC, abstractmethod
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from nemo_mm.data.media import audio, images, video
from nemo_mm.data.media.embedded import Embedded
from nemo_mm.data.media.frame_folders import frames_among
from nemo_mm.data.media.tar_index import index_archives, names_in_folder
from nemo_mm.data.remote.paths import AnyPath
from nemo_mm.errors import DataError, without_secrets
from nemo_mm.utils.console import counted, shorten
from nemo_mm.utils.entries import content_checksum, remembered
from nemo_mm.utils.files import cache_folder, check_stamp, checksum, file_stamp, fingerprint

Location = str | os.PathLike[str]
Stamp = tuple[Path, str]
NOT_FOUND = "is not found in"
_LONGEST_QUOTE = 300
_REMEMBERED_BYTES = 2**22  # a smaller file is hashed about as fast as its checksum is looked up


class MediaStore(ABC):
    """Finds and decodes media files. No file stays open, so forked processes can share a store."""

    @abstractmethod
    def find(self, name: str) -> str | None:
        """Return the name under which a file exists, or None if it does not."""

    @abstractmethod
    def _list(self, folder: str) -> list[str]:
        """Return the names within a folder, which are none if there is no such folder."""

    @abstractmethod
    def identity(self) -> list[str]:
        """Return what identifies this store in the key of an index."""

    @abstractmethod
    def watched(self, name: str, content: bool) -> AnyPath | None:
        """Return the path whose mtime changes if the file comes, goes or changes its `content`."""

    @abstractmethod
    def open(self, source: str | bytes | Embedded) -> BinaryIO: ...

    @abstractmethod
    def stamp(self, name: str) -> Stamp | None:
        """Return the file on disk that holds `name`, if one does, and its `file_stamp`."""

    def digest(self, source: str | bytes | Embedded) -> str:
        """Return the checksum of a file's content."""
        if isinstance(source, Embedded):
            return source.digest
        with self.open(source) as file:
            return checksum(file.read())

    def find_outside(self, name: str, takes_folder: bool = False) -> str | None:
        """Return the full path of a file that the current directory has, if this store may."""
        return None

    def now_holds(self, outside: str) -> bool:
        """Return whether a file that `find_outside` gave has since come into this store."""
        return False

    def frames(self, name: str) -> list[str]:
        """Return the images in a folder, in natural order. Anything else has none."""
        folder = name.replace("\\", "/")
        return frames_among(folder, self._list(folder))

    def frames_of(self, video: Any) -> list[Any]:
        """Return the frames of a video that is a list or a folder of them. A clip has none."""
        if isinstance(video, list):
            return video
        return self.frames(video) if isinstance(video, str) and not self.find(video) else []

    def require(self, name: str) -> str:
        if (stored_name := self.find(name) or self.find_outside(name)) is None:
            raise self.missing(name)
        return stored_name

    def missing(self, name: str) -> DataError:
        """Return the error for a name under which there is no file."""
        shown = name if len(name) <= _LONGEST_QUOTE else shorten(without_secrets(name), 60)
        return DataError(f"{shown} {NOT_FOUND} {self}")

    def image(self, name: str | bytes) -> Image.Image:
        """Decode an image to upright, 8-bit RGB."""
        with self.open(name) as file:
            return images.decode(file, label(name))

    def video(self, name: str | bytes, num_frames: int) -> list[Image.Image]:
        """Decode `num_frames` upright frames, spread evenly over the clip; -1 takes all."""
        sampling = video.FrameSampling(num_frames=num_frames)
        if frames := self.frames_of(name):
            indices = sampling.indices(len(frames), len(frames) / sampling.fps)
            return [self.image(frames[at]) for at in indices]
        with self.open(name) as file:
            return video.decode(file, label(name), sampling)

    def audio(self, name: str | bytes, sampling_rate: int = 16000) -> NDArray[np.float32]:
        """Decode an audio clip to mono samples from -1 to 1."""
        with self.open(name) as file:
            return audio.decode(file, label(name), sampling_rate)


def label(source: Any) -> str:
    """Return what to call a media item in a message."""
    return source if isinstance(source, str) else "(embedded)"


class _DiskStore(MediaStore):
    _cache_dir: Location | None

    @abstractmethod
    def _open(self, name: str) -> BinaryIO: ...

    @abstractmethod
    def _holder(self, name: str) -> Path:
        """Return the file on disk that holds the content of `name`."""

    def stamp(self, name: str) -> Stamp:
        try:
            holder = self._holder(self.require(name))
            return holder, file_stamp(holder)
        except OSError as error:
            raise DataError(f"{name} cannot be read: {error.strerror}") from error

    def digest(self, source: str | bytes | Embedded) -> str:
        """Remember the checksum of a large file."""
        if not isinstance(source, str):
            return super().digest(source)
        holder, stamp = self.stamp(source)
        with self.open(source) as file:

            def compute() -> str:
                file.seek(0)
                digest = content_checksum(file)
                check_stamp(holder, stamp)
                return digest

            if file.seek(0, os.SEEK_END) < _REMEMBERED_BYTES:
                return compute()
            return remembered(cache_folder(self._cache_dir), fingerprint([stamp, source]), compute)

    def open(self, source: str | bytes | Embedded) -> BinaryIO:
        if not isinstance(source, str):
            return io.BytesIO(bytes(source))
        try:
            return self._open(self.require(source))
        except OSError as error:
            raise DataError(f"{source} cannot be read: {error.strerror}") from error


class FolderStore(_DiskStore):
    def __init__(self, root: Path, cache_dir: Location | None = None) -> None:
        self._root, self._cache_dir = root.resolve(), cache_dir

    def __str__(self) -> str:
        return str(self._root)

    def find(self, name: str) -> str | None:
        if _is_file(self._root, name):
            return name
        # Lists made on Windows or macOS spell the same name differently.
        for form in ("NFC", "NFD"):
            spelling = unicodedata.normalize(form, name.replace("\\", "/").strip())
            if _is_file(self._root, spelling):
                return spelling
        return None

    def find_outside(self, name: str, takes_folder: bool = False) -> str | None:
        is_there = _is_file("", name) or (takes_folder and FolderStore(Path()).frames(name))
        return str(Path(name).resolve()) if is_there else None

    def now_holds(self, outside: str) -> bool:
        if not outside.startswith("/") or (here := Path.cwd()) == self._root:
            return False
        name = outside.removeprefix(f"{here}/")
        return name != outside and bool(self.find(name) or self.frames(name))

    def missing(self, name: str) -> DataError:
        if not os.path.isdir(self._root / name):  # noqa: PTH112
            return super().missing(name)
        cause = "which only a video can be" if self.frames(name) else "and it holds no images"
        return DataError(f"{name} in {self} is a folder, {cause}")

    def _list(self, folder: str) -> list[str]:
        try:
            return os.listdir(self._root / folder)  # noqa: PTH208
        except (OSError, ValueError):
            return []

    def identity(self) -> list[str]:
        return [str(self._root)]

    def watched(self, name: str, content: bool) -> Path:
        return self._root / name if content else _subfolder(self._root, name[: name.rfind("/") + 1])

    def _open(self, name: str) -> BinaryIO:
        return self._holder(name).open("rb")

    def _holder(self, name: str) -> Path:
        return self._root / name


@lru_cache(maxsize=256)
def _subfolder(root: Path, name: str) -> Path:
    # Making and hashing a path for each record would take longer than finding its file.
    return root / name


def _is_file(folder: Location, name: str) -> bool:
    # Unlike pathlib, this is false for a name that is too long, and it is several times faster.
    return os.path.isfile(os.path.join(folder, name))  # noqa: PTH113, PTH118


class TarStore(_DiskStore):
    def __init__(self, archives: list[Path], cache: Path, name: str) -> None:
        """`name` is what to call the first archive."""
        self._cache_dir, self._index, self._name = cache, index_archives(archives, cache), name

    def __str__(self) -> str:
        more = len(self._index.archives) - 1
        return self._name + (f" and {counted(more, 'more shard')}" if more else "")

    def find(self, name: str) -> str | None:
        return name if self._index.find(name) is not None else None

    def identity(self) -> list[str]:
        return self._index.stamps

    def watched(self, name: str, content: bool) -> None:
        return None

    def _list(self, folder: str) -> list[str]:
        return names_in_folder(self._index.names, folder)

    def _holder(self, name: str) -> Path:
        return self._index.archives[self._index.find(name)["shard"]]

    def _open(self, name: str) -> BinaryIO:
        return self._index.open(name)
