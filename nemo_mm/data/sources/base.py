"""Define the interface of a data source, which turns a dataset's path into shards of records."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from nemo_mm.config.data_schema import DatasetConfig
from nemo_mm.data.media.embedded import Container
from nemo_mm.data.remote.paths import AnyPath
from nemo_mm.data.sources.listing import ListedFile
from nemo_mm.utils.files import check_stamp, file_digest, file_stamp, fingerprint
from nemo_mm.utils.registry import Registry, check_subclass, subclasses_in


class RawRecord(NamedTuple):
    """Holds a record as read, or the reason why it cannot be read."""

    line: int | None
    value: Any = None
    error: str | None = None
    size: int = 0
    """The record's approximate size in bytes."""
    corrections: tuple[str, ...] = ()
    """What applies to it of `ReadStats.corrections`."""
    place: Any = None
    """What tells the shard's `container` where to look for the media that this record embeds."""


@dataclass(frozen=True)
class DataShard:
    """Describes a part of a dataset that is read and indexed as one: most often a file."""

    name: str
    home: AnyPath
    """The folder in which its media lie, unless the settings name another."""
    digest: str
    """A hash or a version that changes whenever the records do."""
    records: Callable[[], Iterable[Any]]
    """Each call reads the records anew, in the same order."""
    source: type | None = None
    """The class of the source, which is filled in for it. Its code is part of the index's key."""
    dataset: DatasetConfig | None = None
    """The dataset's settings, if the source has added to them, as from a description file."""
    stamps: tuple[tuple[Path, str], ...] = ()
    """The files that it is read from, each with its `file_stamp` from before `digest` was made."""
    container: Container | None = None
    """With one, the index refers to embedded media. Without, it holds their bytes."""
    description: object = None
    """What else decides its records, such as the names of labels. It is in the index's key."""

    def check_unchanged(self) -> None:
        for path, stamp in self.stamps:
            check_stamp(path, stamp)


class DataSource:
    """Reads records from a file format or from a location.

    A file format needs `suffixes` and `records`; a location needs `claims` and `shards`.
    """

    suffixes: ClassVar[tuple[str, ...]] = ()
    """The endings of its files in lower case, such as `.json`. A folder's files go by them."""
    priority: ClassVar[int] = 0
    """The built-in sources are asked in this order, the highest first. Users' own go before all."""

    splits_itself: ClassVar[bool] = False
    """Whether each dataset that it claims has a `validation` split, to be used unasked."""

    notes: Any = None
    """While `shards` opens a file that `files` has listed: the `notes` of its `ListedFile`."""
    known_digest: str | None = None
    """While `shards` opens a remote or a streamed file: what identifies it, without reading it."""

    def claims(self, location: str) -> bool:
        """Return whether a dataset's whole path is this source's, as by a prefix like `hf://`."""
        return False

    def matches(self, path: Path, head: bytes) -> bool:
        """Return whether this source reads the file, which begins with `head`."""
        return path.name.lower().removesuffix(".gz").endswith(self.suffixes)

    def files(self, location: str, dataset: DatasetConfig, split: str) -> list[ListedFile] | None:
        """List the files of a path that it has claimed, so that they can be opened one by one.

        Each goes to the `shards` of the source that it names or that matches it, as a local path.
        With None, `shards` is given the claimed path, and the dataset cannot be streamed.
        """
        return None

    def files_to_stream(
        self, location: str, dataset: DatasetConfig, split: str
    ) -> list[ListedFile] | None:
        """List the files for streaming, where reading all at once takes another way."""
        return self.files(location, dataset, split)

    def shards(self, path: str, dataset: DatasetConfig, split: str, cache: Path) -> list[DataShard]:
        """Return the shards of a path that it has claimed, or of a file that it has matched."""
        file = Path(path)
        records = partial(self.records, file, dataset)
        stamps = ((file, file_stamp(file)),)
        digest, container = self.known_digest or file_digest(file, cache), self._container(file)
        if self.notes is not None:
            digest = fingerprint([digest, self.notes])
        return [DataShard(path, file.parent, digest, records, stamps=stamps, container=container)]

    def _container(self, path: Path) -> Container | None:
        return None

    def records(self, path: Path, dataset: DatasetConfig) -> Iterable[Any]:
        """Yield the records of one file, each as a dictionary or as a `RawRecord`."""
        raise NotImplementedError


def _built_in() -> dict[str, type[DataSource]]:
    sources = sorted(subclasses_in(__package__, DataSource), key=lambda source: -source.priority)
    return {source.__name__.removesuffix("Source").lower(): source for source in sources}


SOURCES: Registry[type[DataSource]] = Registry("source", _built_in)


def register_source(name: str, source: type[DataSource]) -> None:
    """Let a class read the paths in `model.data.data_path` that it claims or matches."""
    check_subclass(source, DataSource, "register_source")
    SOURCES.register(name, source)
