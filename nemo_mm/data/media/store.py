"""Open media files by name, from a folder, a tar or tar shards."""

import glob
import hashlib
import io
import os
import re
import unicodedata
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from nemo_mm.data.media import audio, images, video
from nemo_mm.data.media.tar_index import index_archives, member_key
from nemo_mm.errors import DataError
from nemo_mm.utils.files import cache_folder, file_stamp

Location = str | os.PathLike[str]


class MediaStore(ABC):
    """Finds and decodes media files. No file stays open, so forked processes can share a store."""

    @abstractmethod
    def find(self, name: str) -> str | None:
        """Return the name under which a file exists, or None if it does not."""

    @abstractmethod
    def identity(self) -> list[str]:
        """Return what identifies this store in the key of an index."""

    @abstractmethod
    def watched(self, name: str, content: bool) -> Path | None:
        """Return the path whose mtime changes if the file comes, goes or changes its `content`."""

    @abstractmethod
    def _open(self, name: str) -> BinaryIO: ...

    @abstractmethod
    def _holder(self, name: str) -> Path:
        """Return the file on disk that holds the content of `name`."""

    def stamp(self, source: str | bytes) -> list[Any]:
        """Return a stamp that changes with the content, but not in a copy that keeps file times."""
        if isinstance(source, bytes):
            return [hashlib.sha256(source).hexdigest()]
        try:
            status = self._holder(self.require(source)).stat()
        except OSError as error:
            raise DataError(f"{source} cannot be read: {error.strerror}") from error
        return [source, status.st_size, status.st_mtime_ns]

    def require(self, name: str) -> str:
        if (stored_name := self.find(name)) is None:
            raise DataError(f"{name} is not found in {self}")
        return stored_name

    def open(self, source: str | bytes) -> BinaryIO:
        if isinstance(source, bytes):
            return io.BytesIO(source)
        try:
            return self._open(self.require(source))
        except OSError as error:
            raise DataError(f"{source} cannot be read: {error.strerror}") from error

    def image(self, name: str | bytes) -> Image.Image:
        """Decode an image to upright, 8-bit RGB."""
        with self.open(name) as file:
            return images.decode(file, label(name))

    def video(self, name: str | bytes, num_frames: int) -> list[Image.Image]:
        """Decode `num_frames` upright frames, spread evenly over the clip; -1 takes all."""
        with self.open(name) as file:
            return video.decode(file, label(name), video.FrameSampling(num_frames=num_frames))

    def audio(self, name: str | bytes, sampling_rate: int = 16000) -> NDArray[np.float32]:
        """Decode an audio clip to mono samples from -1 to 1."""
        with self.open(name) as file:
            return audio.decode(file, label(name), sampling_rate)


def label(source: Any) -> str:
    """Return what to call a media item in a message."""
    return source if isinstance(source, str) else "(embedded)"


class FolderStore(MediaStore):
    def __init__(self, root: Path) -> None:
        self._root = root.resolve()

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
        return str(Path(name).resolve()) if _is_file("", name) else None

    def identity(self) -> list[str]:
        return [str(self._root)]

    def watched(self, name: str, content: bool) -> Path:
        return self._root / name if content else (self._root / name).parent

    def _open(self, name: str) -> BinaryIO:
        return self._holder(name).open("rb")

    def _holder(self, name: str) -> Path:
        return self._root / name


def _is_file(folder: Location, name: str) -> bool:
    # Unlike pathlib, this is false for a name that is too long, and it is several times faster.
    return os.path.isfile(os.path.join(folder, name))  # noqa: PTH113, PTH118


class TarStore(MediaStore):
    def __init__(self, archives: list[Path], cache: Path) -> None:
        self._archives = archives
        self._files, self._members = index_archives(archives, cache)
        self._keys = np.asarray(self._members["key"])

    def __str__(self) -> str:
        more = len(self._archives) - 1
        return f"{self._archives[0]}" + (f" and {more} more shard(s)" if more else "")

    def find(self, name: str) -> str | None:
        return name if self._entry(name) is not None else None

    def identity(self) -> list[str]:
        return [file_stamp(archive) for archive in self._archives]

    def watched(self, name: str, content: bool) -> None:
        return None

    def _entry(self, name: str) -> Any:
        key = member_key(name)
        at = bisect_left(self._keys, key)  # searchsorted would copy the strided column
        return self._members[at] if at < len(self._keys) and self._keys[at] == key else None

    def _holder(self, name: str) -> Path:
        return self._archives[self._entry(name)["shard"]]

    def _open(self, name: str) -> BinaryIO:
        _, shard, offset, size = self._entry(name).tolist()
        return io.BufferedReader(_Section(self._files[shard], offset, size))


class _Section(io.RawIOBase):
    """Presents a byte range of a file as a file, so that a long video is never read whole."""

    def __init__(self, path: Path, offset: int, size: int) -> None:
        self._offset, self._size, self._position = offset, size, 0
        self._file = path.open("rb", buffering=0)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._offset + self._position)
        count = self._file.readinto(memoryview(buffer)[: max(self._size - self._position, 0)]) or 0
        self._position += count
        return count

    def close(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()
        super().close()


def open_media(
    folder_or_tar: Location | Sequence[Location], cache_dir: Location | None = None
) -> MediaStore:
    """Open a folder, a tar, or shards given as a list, with `*` or with `{000..009}`."""
    given = [folder_or_tar] if isinstance(folder_or_tar, str | os.PathLike) else folder_or_tar
    paths = [path for location in given for path in _expand(Path(location).expanduser())]
    if missing := [path for path in paths if not path.exists()]:
        raise DataError(
            f"The media folder or archive {missing[0]} does not exist. "
            "Check model.data.image_folder and model.data.video_folder."
        )
    if len(paths) == 1 and paths[0].is_dir():
        return FolderStore(paths[0])
    if not paths or any(path.is_dir() for path in paths):
        raise DataError(f"Media must lie in one folder or in tar files, not in {folder_or_tar}.")
    return TarStore(paths, cache_folder(cache_dir))


def _expand(path: Path) -> list[Path]:
    if path.exists():
        return [path]
    if span := re.search(r"\{(\d{1,7})\.\.(\d{1,7})\}", str(path)):
        numbers = range(int(span[1]), int(span[2]) + 1)
        return [Path(str(path).replace(span[0], str(n).zfill(len(span[1])), 1)) for n in numbers]
    return [Path(match) for match in sorted(glob.glob(str(path)))] or [path]  # noqa: PTH207
