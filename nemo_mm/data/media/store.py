"""Open media files by name, from a folder, a tar or tar shards."""

import glob
import io
import os
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Sequence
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
from nemo_mm.errors import DataError
from nemo_mm.utils.entries import content_checksum, remembered
from nemo_mm.utils.files import cache_folder, check_stamp, checksum, file_stamp, fingerprint

Location = str | os.PathLike[str]
_LONGEST_QUOTE = 300
_REMEMBERED_BYTES = 2**22  # a smaller file is hashed about as fast as its checksum is looked up


class MediaStore(ABC):
    """Finds and decodes media files. No file stays open, so forked processes can share a store."""

    _cache_dir: Location | None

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
    def watched(self, name: str, content: bool) -> Path | None:
        """Return the path whose mtime changes if the file comes, goes or changes its `content`."""

    @abstractmethod
    def _open(self, name: str) -> BinaryIO: ...

    @abstractmethod
    def _holder(self, name: str) -> Path:
        """Return the file on disk that holds the content of `name`."""

    def stamp(self, name: str) -> tuple[Path, str]:
        """Return the file on disk that holds `name`, and its `file_stamp`."""
        try:
            holder = self._holder(self.require(name))
            return holder, file_stamp(holder)
        except OSError as error:
            raise DataError(f"{name} cannot be read: {error.strerror}") from error

    def digest(self, source: str | bytes | Embedded) -> str:
        """Return the checksum of a file's content. That of a large file is remembered."""
        if isinstance(source, Embedded):
            return source.digest
        if isinstance(source, bytes):
            return checksum(source)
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
        shown = name if len(name) <= _LONGEST_QUOTE else f"{name:.60}..."
        return DataError(f"{shown} is not found in {self}")

    def open(self, source: str | bytes | Embedded) -> BinaryIO:
        if not isinstance(source, str):
            return io.BytesIO(bytes(source))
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


class FolderStore(MediaStore):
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


class TarStore(MediaStore):
    def __init__(self, archives: list[Path], cache: Path) -> None:
        self._cache_dir, self._index = cache, index_archives(archives, cache)

    def __str__(self) -> str:
        first, *more = self._index.archives
        return f"{first}" + (f" and {len(more)} more shard(s)" if more else "")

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
        return FolderStore(paths[0], cache_dir)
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
