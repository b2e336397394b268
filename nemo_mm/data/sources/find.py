"""Turn a dataset's path into its shards, by asking the sources in turn."""

import glob
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from nemo_mm.config.data_schema import DatasetConfig
from nemo_mm.data.sources.base import SOURCES, DataShard, DataSource, RawRecord
from nemo_mm.data.sources.text_files import open_binary
from nemo_mm.errors import DataError, UserError

_HEAD_BYTES = 1 << 14


def open_shards(dataset: DatasetConfig, default_split: str, cache: Path) -> list[DataShard]:
    sources = _sources()
    if claimant := next((source for source in sources if source.claims(dataset.path)), None):
        places = [(claimant, dataset.path)]
    else:
        places = [(_source_of(file, sources), str(file)) for file in _files(dataset.path, sources)]
    return [
        replace(shard, records=partial(_raw_records, shard), source=type(source))
        for source, path in places
        for shard in source.shards(path, dataset, dataset.split or default_split, cache)
    ]


def brings_validation(dataset: DatasetConfig) -> bool:
    return any(source.splits_itself and source.claims(dataset.path) for source in _sources())


def _sources() -> list[DataSource]:
    """List users' sources, the latest first, and then the built-in ones."""
    return [SOURCES[name]() for name in dict.fromkeys([*reversed(SOURCES.registered), *SOURCES])]


def _files(location: str, sources: list[DataSource]) -> list[Path]:
    """List the files that a file's name, a folder or a pattern stands for."""
    path = Path(location).expanduser()
    if path.is_dir():
        suffixes = tuple(suffix for source in sources for suffix in source.suffixes)
        files = [
            file
            for file in path.glob("[!.]*")
            if file.name.lower().removesuffix(".gz").endswith(suffixes)
        ]
    else:
        files = [path] if path.exists() else list(map(Path, glob.glob(str(path))))  # noqa: PTH207
    if not files:
        cause = "holds no data files" if path.is_dir() else "does not exist"
        raise DataError(
            f"The dataset {location} {cause}. Check model.data.data_path and val_dataset; "
            "a dataset on the hub is named hf://OWNER/NAME."
        )
    return sorted(files)


def _source_of(path: Path, sources: list[DataSource]) -> DataSource:
    if not path.is_file():
        raise DataError(f"{path} is not a regular file. Data is read twice, so a pipe will not do.")
    with open_binary(path) as file:
        head = file.read(_HEAD_BYTES)
    for source in sources:
        if source.matches(path, head):
            return source
    raise DataError(f"No data source reads {path}. Convert it to JSON Lines, CSV or Parquet.")


def _raw_records(shard: DataShard) -> Iterator[RawRecord]:
    count = 0
    try:
        for record in shard.records():
            yield record if isinstance(record, RawRecord) else RawRecord(None, record)
            count += 1
    except UserError:
        raise
    except Exception as error:  # the source may be a user's code
        raise DataError(f"{shard.name}, record {count}: its source raised {error!r}") from error
