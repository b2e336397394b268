"""Read Parquet and Arrow files, and saved and hub datasets. Embedded media stay bytes."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from nemo_mm.data.sources.text_files import Row
from nemo_mm.errors import DataError, first_line

_ROWS_AT_ONCE = 64  # rows may hold pictures


def read_parquet(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    def batches() -> Iterator[Any]:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield from file.iter_batches(_ROWS_AT_ONCE, use_threads=False)

    return _rows(batches(), path)


def read_arrow(path: Path) -> Iterator[Row]:
    import pyarrow

    def batches() -> Iterator[Any]:
        with pyarrow.memory_map(str(path)) as file:
            has_footer = file.read(6) == b"ARROW1"
            file.seek(0)
            reader = pyarrow.ipc.open_file(file) if has_footer else pyarrow.ipc.open_stream(file)
            yield from reader.read_all().to_batches(_ROWS_AT_ONCE)

    return _rows(batches(), path)


def _rows(batches: Iterable[Any], origin: Path | str) -> Iterator[Row]:
    import pyarrow

    try:
        for batch in batches:
            size = batch.nbytes // max(len(batch), 1)
            yield from (Row(None, record, size=size) for record in batch.to_pylist())
    except (pyarrow.ArrowException, OSError) as error:
        raise DataError(f"{origin} is cut short or damaged ({first_line(error)}).") from error


def load_split(name: str, split: str, subset: str | None = None, from_disk: bool = False) -> Any:
    """One split of a dataset on the hub, or of one written by `save_to_disk`."""
    import datasets

    try:
        found = datasets.load_from_disk(name) if from_disk else datasets.load_dataset(name, subset)
    except Exception as error:  # its own errors, the hub client's and Arrow's
        raise DataError(f"Cannot load the dataset {name}: {first_line(error)}") from error
    if not isinstance(found, datasets.DatasetDict):
        return found
    spellings = ("validation", "valid", "val") if split.startswith("val") else ()
    for spelling in (split, *spellings):
        if spelling in found:
            return found[spelling]
    raise DataError(f"The dataset {name} has no split {split!r}, only {', '.join(found)}.")


def read_split(dataset: Any, name: str) -> Iterator[Row]:
    return _rows(dataset.with_format("arrow").iter(_ROWS_AT_ONCE), name)
