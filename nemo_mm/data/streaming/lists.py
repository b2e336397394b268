"""List the shards that a run streams, keep that list for its resumes, and count their records."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from nemo_mm.config.data_schema import DataConfig, DatasetConfig
from nemo_mm.data.sources.find import list_dataset
from nemo_mm.data.sources.listing import ListedFile, check_listed, open_listed
from nemo_mm.data.sources.side_files import downloaded_count
from nemo_mm.errors import DataError, JobError, NetworkError, first_line
from nemo_mm.utils.console import counted
from nemo_mm.utils.files import read_json, write_json

log = logging.getLogger(__name__)
SHARD_LIST = "shards.json"
_FOOTERS_AT_ONCE = 16


class CannotStreamError(Exception):
    """The data has to be indexed whole. The message is a clause that says why."""


def list_training_shards(data: DataConfig, stored: Path | None = None) -> list[list[ListedFile]]:
    """List the files of each training dataset: those in `stored`, if that list names it."""
    if data.packed_sequence:
        raise CannotStreamError("stored packs are read in place")
    known, lists = _read_stored(stored), []
    for entry in data.training_sets():
        if entry.max_samples:
            raise CannotStreamError("max_samples counts from the start of the data")
        if (files := list_dataset(entry, "train")) is None:
            raise CannotStreamError(f"{entry.path} is no list of data files")
        if stored and _key(entry) in known:
            files = _as_stored(known[_key(entry)], files, stored)
        if not files:
            raise DataError(f"The dataset {entry.path} has no data files.")
        if empty := next((file for file in files if not file.size), None):
            raise empty_shard(empty)
        lists.append(files)
    return lists


def store_lists(path: Path, data: DataConfig, lists: Sequence[Sequence[ListedFile]]) -> None:
    named = zip(data.training_sets(), lists, strict=True)
    write_json(path, {_key(entry): [file.to_json() for file in files] for entry, files in named})


def empty_shard(file: ListedFile) -> DataError:
    return DataError(
        f"The shard {file.address} is empty, as after a failed copy. Write it again, or take it "
        "out of the dataset."
    )


def can_count(files: Sequence[ListedFile]) -> bool:
    """Of tars, only the first is asked for its count here, since each takes a request."""
    others = [one for one in files if one.samples is None and not one.address.endswith(".parquet")]
    return not others or downloaded_count(others[0].address) is not None


def count_records(files: Sequence[ListedFile]) -> int:
    """Count by the dataset's description, by img2dataset's statistics, or by Parquet's footers."""
    uncounted = [file for file in files if file.samples is None]
    with ThreadPoolExecutor(_FOOTERS_AT_ONCE) as threads:
        return sum(file.samples or 0 for file in files) + sum(threads.map(_rows, uncounted))


def _rows(file: ListedFile) -> int:
    import pyarrow.parquet

    if (count := downloaded_count(file.address)) is not None:
        return count
    if not file.address.endswith(".parquet"):
        raise CannotStreamError(f"{file.address} has no _stats.json that counts its samples")
    try:
        with open_listed(file) as opened:
            return pyarrow.parquet.read_metadata(opened).num_rows
    except (pyarrow.ArrowException, OSError) as error:
        raise DataError(f"{file.address} is cut short or damaged ({first_line(error)}).") from error


def _key(entry: DatasetConfig) -> str:
    return " ".join(filter(None, [entry.path, entry.subset, entry.split]))


def _read_stored(path: Path | None) -> dict[str, list[ListedFile]]:
    if path is None or not path.exists():
        return {}
    try:
        lists = read_json(path)
        return {key: [ListedFile.from_json(file) for file in lists[key]] for key in lists}
    except (OSError, ValueError, TypeError) as error:
        raise DataError(f"Cannot read {path}: {first_line(error)}. {_way_on(path)}") from error


def _as_stored(stored: list[ListedFile], now: list[ListedFile], path: Path) -> list[ListedFile]:
    """Return the files that the run began with, or raise if one of them has changed."""
    digests = {file.address: file.digest for file in now}
    addresses = {file.address for file in stored}
    # On the hub, a later revision changes every address, and no file of the stored one.
    suspects = stored if addresses & digests.keys() else stored[:1]
    try:
        for file in suspects:
            if digests.get(file.address) != file.digest:
                check_listed(file)
    except NetworkError:
        raise
    except JobError as error:
        raise DataError(f"{error} {_way_on(path)}") from error
    if added := [address for address in digests if address not in addresses]:
        said = f"{counted(len(added), 'file')} that came after its start, such as {added[0]}"
        log.warning("This run goes on without %s. %s", said, _way_on(path))
    return stored


def _way_on(path: Path) -> str:
    return f"To go on with the files as they are now, which may change the order, delete {path}."
