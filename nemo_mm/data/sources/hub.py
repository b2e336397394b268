"""Read datasets of the `datasets` library: from the hub, or written by `save_to_disk`."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from nemo_mm.config.data_schema import DatasetConfig
from nemo_mm.data.sources.arrow_files import RECORDS_AT_ONCE, records_of
from nemo_mm.data.sources.base import DataShard, DataSource, RawRecord
from nemo_mm.errors import DataError, first_line
from nemo_mm.utils.files import file_digest, fingerprint

_PREFIX = "hf://"


class HubSource(DataSource):
    def claims(self, location: str) -> bool:
        folder = Path(location).expanduser()
        is_saved = any((folder / name).exists() for name in ("dataset_dict.json", "state.json"))
        return location.startswith(_PREFIX) or is_saved

    def shards(self, path: str, dataset: DatasetConfig, split: str, cache: Path) -> list[DataShard]:
        if path.startswith(_PREFIX):
            name, home = path.removeprefix(_PREFIX), Path()
            table = load_split(name, split, dataset.subset)
        else:
            home = Path(path).expanduser()
            name, table = str(home), load_split(str(home), split, from_disk=True)
        digest = fingerprint(
            [file_digest(Path(part["filename"]), cache) for part in table.cache_files]
        )
        return [DataShard(f"{name}[{split}]", home, digest, partial(read_table, table, name))]


def read_table(table: Any, name: str) -> Iterator[RawRecord]:
    """Yield the records of a `datasets.Dataset`. Its media are not decoded."""
    return records_of(table.with_format("arrow").iter(RECORDS_AT_ONCE), name)


def load_split(name: str, split: str, subset: str | None = None, from_disk: bool = False) -> Any:
    """Load one split of a dataset on the hub, or of one written by `save_to_disk`."""
    import datasets

    try:
        loaded = datasets.load_from_disk(name) if from_disk else datasets.load_dataset(name, subset)
    except Exception as error:  # its own errors, the hub client's and Arrow's
        raise DataError(f"Cannot load the dataset {name}: {first_line(error)}") from error
    if not isinstance(loaded, datasets.DatasetDict):
        return loaded
    spellings = ("validation", "valid", "val") if split.startswith("val") else ()
    for spelling in (split, *spellings):
        if spelling in loaded:
            return loaded[spelling]
    raise DataError(f"The dataset {name} has no split {split!r}, only {', '.join(loaded)}.")
