"""Choose the store for a media setting: a folder, a tar or tar shards, local or remote."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from nemo_mm.data.media.remote_stores import RemoteStore, StoreWithAddresses
from nemo_mm.data.media.store import FolderStore, Location, MediaStore, TarStore
from nemo_mm.data.remote.copies import DOWNLOADS, local_copy
from nemo_mm.data.remote.paths import AnyPath, RemotePath, as_path
from nemo_mm.data.remote.patterns import expand
from nemo_mm.errors import DataError
from nemo_mm.utils.files import cache_folder


def open_media(
    folder_or_tar: Location | RemotePath | Sequence[Location], cache_dir: Location | None = None
) -> MediaStore:
    """Open a folder, a tar, or shards given as a list, with `*` or with `{000..009}`.

    Each may be an address, such as `s3://bucket/images`.
    """
    return StoreWithAddresses(_store_of(folder_or_tar, cache_dir))


def _store_of(
    setting: Location | RemotePath | Sequence[Location], cache_dir: Location | None
) -> MediaStore:
    if isinstance(setting, RemotePath):  # the folder of a remote data file
        return RemoteStore(setting)
    given = [setting] if isinstance(setting, str | PathLike) else setting
    paths = [path for location in given for path in expand(as_path(location))]
    if missing := [path for path in paths if not path.exists()]:
        raise DataError(
            f"The media folder or archive {missing[0]} does not exist. "
            "Check model.data.image_folder and model.data.video_folder."
        )
    if len(paths) == 1 and (folder := paths[0]).is_dir():
        return FolderStore(folder, cache_dir) if isinstance(folder, Path) else RemoteStore(folder)
    if not paths or any(path.is_dir() for path in paths):
        raise DataError(f"Media must lie in one folder or in tar files, not in {setting}.")
    cache = cache_folder(cache_dir)
    return TarStore([_on_disk(path, cache) for path in paths], cache, str(paths[0]))


def _on_disk(tar: AnyPath, cache: Path) -> Path:
    """Fetch a remote tar. Its members can only be found by reading all of it."""
    if isinstance(tar, Path):
        return tar
    status = tar.status()
    assert status is not None
    return local_copy(tar.address, status, cache / DOWNLOADS)
