"""Turn a dataset's path into its files and its shards, by asking the sources in turn."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from nemo_mm.config.data_schema import DatasetConfig
from nemo_mm.data.remote.copies import DOWNLOADS
from nemo_mm.data.remote.paths import AnyPath, as_path
from nemo_mm.data.remote.patterns import expand, is_pattern
from nemo_mm.data.sources.base import SOURCES, DataShard, DataSource, RawRecord
from nemo_mm.data.sources.folders import data_files, subset_folder
from nemo_mm.data.sources.listing import ListedFile, fetch, listed
from nemo_mm.data.sources.media_folders import describe_media_beside, media_shard
from nemo_mm.data.sources.metadata_files import as_metadata, is_metadata
from nemo_mm.data.sources.side_files import without_side_files
from nemo_mm.data.sources.splits import TRAIN, choose_split, warn_of_held_out
from nemo_mm.data.sources.text_files import open_binary
from nemo_mm.errors import DataError, UserError
from nemo_mm.utils.files import file_stamp

_HEAD_BYTES = 1 << 14


def open_shards(dataset: DatasetConfig, default_split: str, cache: Path) -> list[DataShard]:
    return list(iter_shards(dataset, default_split, cache))


def iter_shards(dataset: DatasetConfig, default_split: str, cache: Path) -> Iterator[DataShard]:
    """Yield all shards of a dataset. A remote file is fetched only when its turn comes."""
    split, folder = dataset.split or default_split, None
    if claimant := _claimant(dataset):
        if (files := claimant.files(dataset.path, dataset, split)) is None:
            found = claimant.shards(dataset.path, dataset, split, cache)
            yield from _completed(found, claimant, _stamps(dataset.path))
            return
    else:
        folder, files = _unclaimed_files(dataset, split)
        if folder and files is None:
            yield media_shard(folder, dataset, split)
    for file in files or ():
        # A local file's content identifies it here, so that it may be moved or copied.
        for shard in _open(file, dataset, split, cache, cache / DOWNLOADS, not file.is_remote):
            yield as_metadata(shard, folder, dataset, split) if folder else shard


def list_dataset(dataset: DatasetConfig, default_split: str) -> list[ListedFile] | None:
    """List the files of a dataset's split, and fetch none.

    Return None if it is not made of files that can be opened one by one, as a folder of media or
    a plugin's location is not.
    """
    split = dataset.split or default_split
    if claimant := _claimant(dataset):
        return claimant.files_to_stream(dataset.path, dataset, split)
    folder, files = _unclaimed_files(dataset, split)
    return None if folder and any(is_metadata(file.address) for file in files or ()) else files


def open_file(
    file: ListedFile, dataset: DatasetConfig, default_split: str, cache: Path, copies: Path
) -> list[DataShard]:
    """Return the shards of one file of `list_dataset`. A remote one is fetched below `copies`."""
    return _open(file, dataset, dataset.split or default_split, cache, copies, by_content=False)


def brings_validation(dataset: DatasetConfig) -> bool:
    return any(source.splits_itself and source.claims(dataset.path) for source in _sources())


def _sources() -> list[DataSource]:
    """List users' sources, the latest first, and then the built-in ones."""
    return [SOURCES[name]() for name in dict.fromkeys([*reversed(SOURCES.registered), *SOURCES])]


def _claimant(dataset: DatasetConfig) -> DataSource | None:
    return next((source for source in _sources() if source.claims(dataset.path)), None)


def _unclaimed_files(
    dataset: DatasetConfig, split: str
) -> tuple[AnyPath | None, list[ListedFile] | None]:
    """Return the folder, if the path names one, and its files, which a folder of media lacks."""
    path = as_path(dataset.path)
    if is_pattern(path) or not path.is_dir():
        return None, _named_files(path, split)
    suffixes = tuple(suffix for source in _sources() for suffix in source.suffixes)
    folder = subset_folder(path, dataset, suffixes)
    names = data_files(folder, suffixes, split, dataset)
    if not names or describe_media_beside(folder, names, dataset):
        return folder, None
    chosen = choose_split(names, split, bool(dataset.split), folder)
    return folder, [listed(folder / name) for name in names if name in chosen]


def _named_files(path: AnyPath, split: str) -> list[ListedFile]:
    """List the files that a name or a pattern stands for. They are read whatever their split."""
    files = expand(path)
    if missing := [file for file in files if not file.exists()]:
        if files == [path]:
            raise DataError(
                f"The dataset {path} does not exist. Check model.data.data_path and val_dataset; "
                "a dataset on the hub is named hf://OWNER/NAME."
            )
        verb = "is" if len(missing) == 1 else "are"
        raise DataError(
            f"{missing[0]} does not exist ({len(missing):,} of the {len(files):,} files of {path} "
            f"{verb} missing). Correct the braces, or take the files that there are with `*`."
        )
    if "*" in str(path):
        kept = set(without_side_files(list(map(str, files))))
        files = [file for file in files if str(file) in kept]
    if split == TRAIN and files != [path]:
        names = [os.path.abspath(str(file)) for file in files]  # noqa: PTH100
        shared = os.path.commonpath({name.rpartition("/")[0] or "/" for name in names})
        warn_of_held_out([name[len(shared) :].lstrip("/") for name in names], path)
    return [listed(file) for file in files]


def _open(
    file: ListedFile,
    dataset: DatasetConfig,
    split: str,
    cache: Path,
    copies: Path,
    by_content: bool,
) -> list[DataShard]:
    path = fetch(file, copies) if file.is_remote or not by_content else Path(file.address)
    source = SOURCES[file.source]() if file.source else _source_of(path, file.address)
    source.notes, source.known_digest = file.notes, None if by_content else file.digest
    stamps = _stamps(str(path))
    with _naming(path, file.address):
        shards = _completed(source.shards(str(path), dataset, split, cache), source, stamps)
    return [_at_address(one, path, file.address) for one in shards] if file.is_remote else shards


def _stamps(path: str) -> tuple[tuple[Path, str], ...]:
    return ((Path(path), file_stamp(Path(path))),) if os.path.isfile(path) else ()  # noqa: PTH113


def _completed(
    shards: Iterable[DataShard], source: DataSource, stamps: tuple[tuple[Path, str], ...]
) -> list[DataShard]:
    """Fill in what a source need not say: its class, and the file that it reads."""
    stamped = (replace(shard, stamps=shard.stamps or stamps) for shard in shards)
    return [
        replace(one, records=partial(_raw_records, one), source=one.source or type(source))
        for one in stamped
    ]


def _at_address(shard: DataShard, copy: Path, address: str) -> DataShard:
    """Give the shard of a local copy the remote file's name, and its folder for media."""
    return replace(
        shard,
        name=shard.name.replace(str(copy), address),
        home=as_path(address).parent if shard.home == copy.parent else shard.home,
        records=partial(_renamed_records, shard, copy, address),
    )


def _renamed_records(shard: DataShard, copy: Path, address: str) -> Iterator[RawRecord]:
    with _naming(copy, address):
        yield from shard.records()


@contextmanager
def _naming(copy: Path, address: str) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        error.args = (str(error).replace(str(copy), address),)
        raise


def _source_of(path: Path, name: str) -> DataSource:
    with _naming(path, name), open_binary(path) as file:
        head = file.read(_HEAD_BYTES)
    for source in _sources():
        if source.matches(path, head):
            return source
    raise DataError(f"No data source reads {name}. Convert it to JSON Lines, CSV or Parquet.")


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
