"""List data files without opening them, and read them, whether they are local or remote."""

import io
import stat
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, BinaryIO

from nemo_mm.data.media.sections import open_ranges
from nemo_mm.data.remote import client
from nemo_mm.data.remote.client import Status
from nemo_mm.data.remote.copies import check_unchanged, copy_path, local_copy
from nemo_mm.data.remote.paths import AnyPath, RemotePath, as_path
from nemo_mm.data.remote.patterns import expand
from nemo_mm.data.sources.walking import walk
from nemo_mm.errors import DataError
from nemo_mm.utils.addresses import protocol_of
from nemo_mm.utils.files import fingerprint


@dataclass(frozen=True)
class ListedFile:
    """Names one version of a file."""

    address: str
    """A local path, or an address such as `s3://bucket/key`."""
    size: int
    version: str
    """Its ETag or its hash on the hub. A local file's is its time, which `cp -p` keeps."""
    samples: int | None = None
    """The number of its records, if a description of the dataset gives it."""
    source: str | None = None
    """The name in `SOURCES` of the source that opens it. Without one, its content decides."""
    notes: Any = None
    """What else that source needs to open it, such as the keys to leave out. JSON can hold it."""

    @property
    def is_remote(self) -> bool:
        return protocol_of(self.address) is not None

    @property
    def status(self) -> Status:
        return Status(False, self.size, self.version)

    @property
    def digest(self) -> str:
        return fingerprint([self.address, self.size, self.version])

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "ListedFile":
        return cls(**values)


def list_files(location: str | AnyPath) -> list[ListedFile]:
    """List a file, the files of a pattern with braces or wildcards, or all files in a folder."""
    files = []
    for path in expand(as_path(location)):
        files += [path / name for name in walk(path)] if path.is_dir() else [path]
    return [listed(file) for file in files]


def listed(path: AnyPath) -> ListedFile:
    """Describe one file. That costs no request if the path comes from a folder's listing."""
    if (status := _status(path)) is None:
        raise DataError(f"{path} does not exist. Check model.data.data_path and val_dataset.")
    if status.is_folder:
        raise DataError(f"{path} is not a regular file. Data is read twice, so a pipe will not do.")
    return ListedFile(str(path), status.size, status.version)


def _status(path: AnyPath) -> Status | None:
    if isinstance(path, RemotePath):
        return path.status()
    try:
        found = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error
    return Status(not stat.S_ISREG(found.st_mode), found.st_size, str(found.st_mtime_ns))


def check_listed(file: ListedFile) -> None:
    """Raise a JobError unless the file is still as it was listed."""
    check_unchanged(file.address, file.status, _status(as_path(file.address)))


def open_listed(file: ListedFile) -> BinaryIO:
    """Open a file to read parts of it, such as a footer. To read all of it, `fetch` it."""
    check_listed(file)
    if not file.is_remote:
        return Path(file.address).open("rb")
    return open_ranges(lambda offset, size: read_range(file, offset, size), file.size)


def read_range(file: ListedFile, offset: int, size: int) -> bytes:
    """Return bytes of a file, in one request. Only a change that removes them is noticed."""
    size = max(min(size, file.size - offset), 0)

    def read() -> bytes:
        try:
            if file.is_remote:
                content = client.read_range(file.address, offset, size)
            else:
                with Path(file.address).open("rb") as opened:
                    opened.seek(offset, io.SEEK_SET)
                    content = opened.read(size)
        except FileNotFoundError:
            content = b""
        if len(content) != size:
            check_listed(file)
            raise ConnectionError(f"{len(content):,} of {size:,} bytes arrived")
        return content

    return client.retrying(file.address, read) if file.is_remote else read()


def fetch(file: ListedFile, folder: Path) -> Path:
    """Return a local path with the listed content: the file itself, or its copy below `folder`."""
    if file.is_remote:
        return local_copy(file.address, file.status, folder)
    check_listed(file)
    return Path(file.address)


def copy_folder(file: ListedFile, folder: Path) -> Path:
    """Return the folder that holds a remote file's copy and nothing else. It may be removed."""
    return copy_path(file.address, file.status, folder).parent
