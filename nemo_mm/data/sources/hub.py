"""Read datasets of the `datasets` library: from the hub, or written by `save_to_disk`."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from nemo_mm.config.data_schema import DatasetConfig
from nemo_mm.data.sources.arrow_files import RECORDS_AT_ONCE, records_of
from nemo_mm.data.sources.base import DataShard, DataSource, RawRecord
from nemo_mm.data.sources.table_media import TableContainer
from nemo_mm.errors import DataError, first_line
from nemo_mm.utils.files import file_digest, file_stamp, fingerprint

PREFIX = "hf://"


class HubSource(DataSource):
    def claims(self, location: str) -> bool:
        return location.startswith(PREFIX) or _is_saved(Path(location).expanduser())

    def shards(self, path: str, dataset: DatasetConfig, split: str, cache: Path) -> list[DataShard]:
        if path.startswith(PREFIX):
            return [hub_shard(path.removeprefix(PREFIX), split, dataset.subset, cache)]
        home = Path(path).expanduser()
        return [_shard(load_split(str(home), split, from_disk=True), str(home), split, home, cache)]


def _is_saved(folder: Path) -> bool:
    # Other tools write a `state.json` too, but only `save_to_disk` puts Arrow files beside it.
    is_one_split = (folder / "state.json").exists() and any(folder.glob("*.arrow"))
    return is_one_split or (folder / "dataset_dict.json").exists()


def hub_shard(
    name: str, split: str, subset: str | None, cache: Path, folder: str | None = None
) -> DataShard:
    """Return one split of a dataset on the hub, or of one folder in its repository."""
    return _shard(load_split(name, split, subset, folder=folder), name, split, Path(), cache)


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


def load_split(
    name: str,
    split: str,
    subset: str | None = None,
    from_disk: bool = False,
    folder: str | None = None,
) -> Any:
    """Load one split of a dataset on the hub, or of one written by `save_to_disk`."""
    import datasets

    try:
        if from_disk:
            loaded = datasets.load_from_disk(name)
        else:
            loaded = datasets.load_dataset(name, subset, data_dir=folder)
    except Exception as error:  # its own errors, the hub client's and Arrow's
        raise DataError(f"Cannot load the dataset {name}: {first_line(error)}") from error
    if not isinstance(loaded, datasets.DatasetDict):
        return loaded
    spellings = ("validation", "valid", "val", "dev") if split.startswith("val") else ()
    for spelling in (split, *spellings):
        if spelling in loaded:
            return loaded[spelling]
    raise DataError(f"The dataset {name} has no split {split!r}, only {', '.join(loaded)}.")
