"""Read datasets of the `datasets` library: from the hub, or written by `save_to_disk`."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from nemo_mm.config.data_schema import DatasetConfig
from nemo_mm.data.remote.paths import AnyPath, as_path
from nemo_mm.data.remote.patterns import as_folder, list_ahead
from nemo_mm.data.sources.arrow_files import RECORDS_AT_ONCE, records_of
from nemo_mm.data.sources.base import DataShard, DataSource, RawRecord
from nemo_mm.data.sources.hub_splits import HubSplit, load_split, spelling_of
from nemo_mm.data.sources.listing import ListedFile, listed
from nemo_mm.data.sources.table_media import TableContainer
from nemo_mm.errors import DataError
from nemo_mm.utils.addresses import protocol_of
from nemo_mm.utils.files import file_digest, file_stamp, fingerprint

PREFIX = "hf://"
_WHOLE_DATASET = re.compile(
    r"(datasets/|(?!buckets/))(?P<name>[^/@]+/[^/@]+(@(refs/(convert|pr)/)?[^/]+)?)"
)


class HubSource(DataSource):
    priority = 9  # other sources would ask the hub about a dataset of which there is a stored copy

    def claims(self, location: str) -> bool:
        if _hub_name(location):
            return True
        return (folder := as_folder(location)) is not None and _is_saved(folder)

    def files(self, location: str, dataset: DatasetConfig, split: str) -> list[ListedFile] | None:
        if _hub_name(location) or not protocol_of(location):
            return None
        return _saved_files(as_path(location), split)

    def files_to_stream(
        self, location: str, dataset: DatasetConfig, split: str
    ) -> list[ListedFile] | None:
        if not (name := _hub_name(location)):
            return _saved_files(as_path(location), split)
        if not (addresses := HubSplit(name, split, dataset.subset).addresses()):
            return None
        first = as_path(addresses[0])
        list_ahead(paths := [first / address for address in addresses])  # they share its listings
        return [listed(path) for path in paths]

    def shards(self, path: str, dataset: DatasetConfig, split: str, cache: Path) -> list[DataShard]:
        if name := _hub_name(path):
            return [hub_shard(name, split, dataset.subset, cache)]
        home = Path(path).expanduser()
        return [_shard(load_split(str(home), split, from_disk=True), str(home), split, home, cache)]


def _hub_name(location: str) -> str | None:
    """Return the name of a whole dataset. A file or a folder in one is read as in any store."""
    if not location.startswith(PREFIX):
        return None
    name = location.removeprefix(PREFIX).rstrip("/")
    if match := _WHOLE_DATASET.fullmatch(name):
        return match["name"]
    return name if "/" not in name or Path(name).is_dir() else None


def _is_saved(folder: AnyPath) -> bool:
    # Other tools write a `state.json` too, but only `save_to_disk` puts Arrow files beside it.
    is_one_split = (folder / "state.json").exists() and any(folder.glob("*.arrow"))
    return is_one_split or (folder / "dataset_dict.json").exists()


def _saved_files(folder: AnyPath, split: str) -> list[ListedFile]:
    try:
        if (splits := folder / "dataset_dict.json").exists():
            folder /= spelling_of(split, json.loads(splits.read_bytes())["splits"], folder)
        parts = json.loads((folder / "state.json").read_bytes())["_data_files"]
        names = [part["filename"] for part in parts]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise DataError(f"Cannot load the dataset {folder}: {error!r}. Save it again.") from error
    list_ahead(paths := [folder / name for name in names])
    return [listed(path) for path in paths]


def hub_shard(
    name: str, split: str, subset: str | None, cache: Path, folder: str | None = None
) -> DataShard:
    """Return one split of a dataset on the hub, or of one folder in its repository."""
    return _shard(HubSplit(name, split, subset, folder).load(cache), name, split, Path(), cache)


def _shard(table: Any, name: str, split: str, home: Path, cache: Path) -> DataShard:
    files = [Path(part["filename"]) for part in table.cache_files]
    stamps = tuple((file, file_stamp(file)) for file in files)
    digest = fingerprint([file_digest(file, cache) for file in files])
    records, container = partial(read_table, table, name), TableContainer(files)
    shard = DataShard(f"{name}[{split}]", home, digest, records, stamps=stamps, container=container)
    return replace(shard, description=table.features.to_dict())


def read_table(table: Any, name: str) -> Iterator[RawRecord]:
    """Yield the records of a `datasets.Dataset`. Its media are not decoded."""
    pieces = table.with_format("arrow").iter(RECORDS_AT_ONCE)
    batches = (batch for piece in pieces for batch in piece.to_batches())
    return records_of(batches, name, table.features.to_dict())
