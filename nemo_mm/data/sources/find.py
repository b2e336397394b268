"""Turn a dataset's path into its shards, by asking the sources in turn."""

import glob
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from nemo_mm.config.data_schema import DatasetConfig
from nemo_mm.data.sources.base import SOURCES, DataShard, DataSource, RawRecord
from nemo_mm.data.sources.folders import data_files, subset_folder
from nemo_mm.data.sources.media_folders import describe_media_beside, media_shard
from nemo_mm.data.sources.metadata_files import as_metadata
from nemo_mm.data.sources.splits import TRAIN, choose_split, warn_of_held_out
from nemo_mm.data.sources.text_files import open_binary
from nemo_mm.errors import DataError, UserError
from nemo_mm.utils.files import file_stamp

_HEAD_BYTES = 1 << 14


def open_shards(dataset: DatasetConfig, default_split: str, cache: Path) -> list[DataShard]:
    sources, split = _sources(), dataset.split or default_split

    def shards_of(path: str, source: DataSource | None = None) -> list[DataShard]:
        source = source or _source_of(Path(path), sources)
        # A user's source that makes its own shards need not say what it reads.
        stamps = ((Path(path), file_stamp(Path(path))),) if os.path.isfile(path) else ()  # noqa: PTH113
        found = source.shards(path, dataset, split, cache)
        shards = (replace(shard, stamps=shard.stamps or stamps) for shard in found)
        return [
            replace(one, records=partial(_raw_records, one), source=one.source or type(source))
            for one in shards
        ]

    if claimant := next((source for source in sources if source.claims(dataset.path)), None):
        return shards_of(dataset.path, claimant)
    path = Path(dataset.path).expanduser()
    if not path.is_dir():
        return [shard for file in _named_files(path, split) for shard in shards_of(str(file))]
    suffixes = tuple(suffix for source in sources for suffix in source.suffixes)
    folder = subset_folder(path, dataset, suffixes)
    names = data_files(folder, suffixes, split)
    if not names or describe_media_beside(folder, names, dataset):
        return [media_shard(folder, dataset, split)]
    chosen = choose_split(names, split, bool(dataset.split), folder)
    shards = (shard for name in names if name in chosen for shard in shards_of(str(folder / name)))
    return [as_metadata(shard, folder, dataset, split) for shard in shards]


def brings_validation(dataset: DatasetConfig) -> bool:
    return any(source.splits_itself and source.claims(dataset.path) for source in _sources())


def _sources() -> list[DataSource]:
    """List users' sources, the latest first, and then the built-in ones."""
    return [SOURCES[name]() for name in dict.fromkeys([*reversed(SOURCES.registered), *SOURCES])]


def _named_files(path: Path, split: str) -> list[Path]:
    """List the files that a name or a pattern stands for. They are read whatever their split."""
    if path.exists():
        return [path]
    if not (files := sorted(map(Path, glob.glob(str(path))))):  # noqa: PTH207
        raise DataError(
            f"The dataset {path} does not exist. Check model.data.data_path and val_dataset; "
            "a dataset on the hub is named hf://OWNER/NAME."
        )
    if split == TRAIN:
        shared = os.path.commonpath([file.absolute().parent for file in files])
        warn_of_held_out([os.path.relpath(file, shared) for file in files], path)
    return files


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
    except Exception as error:  # the source may be a user's code
        shard.check_unchanged()
        if isinstance(error, UserError):
            raise
        raise DataError(f"{shard.name}, record {count}: its source raised {error!r}") from error
    shard.check_unchanged()
