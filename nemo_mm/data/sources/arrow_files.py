"""Read Parquet and Arrow files. Embedded media stay bytes."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import count, filterfalse
from pathlib import Path
from typing import Any

from nemo_mm.config.data_schema import DatasetConfig
from nemo_mm.data.sources.arrow_values import decode_batch, features_of
from nemo_mm.data.sources.base import DataSource, RawRecord
from nemo_mm.data.sources.table_media import PARQUET_MARK, TableContainer, arrow_batches
from nemo_mm.data.sources.text_files import open_binary
from nemo_mm.errors import DataError, first_line

RECORDS_AT_ONCE = 64  # records may hold images
_FAILED_DOWNLOADS = ("failed_to_download", "failed_to_resize")


class ArrowSource(DataSource):
    suffixes = (".parquet", ".arrow")
    priority = 3

    def matches(self, path: Path, head: bytes) -> bool:
        if len(head) < len(PARQUET_MARK) and super().matches(path, head):
            raise DataError(f"{path} is empty or cut short. Fetch it again, or leave it out.")
        return head.startswith((PARQUET_MARK, b"ARROW1", b"\xff\xff\xff\xff"))

    def _container(self, path: Path) -> TableContainer:
        return TableContainer([path])

    def records(self, path: Path, dataset: DatasetConfig) -> Iterator[RawRecord]:
        with open_binary(path) as file:
            is_parquet = file.read(4) == PARQUET_MARK
        return _read_parquet(path) if is_parquet else _read_arrow(path)


def _read_parquet(path: Path) -> Iterator[RawRecord]:
    import pyarrow.parquet

    def batches() -> Iterator[Any]:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield from file.iter_batches(RECORDS_AT_ONCE, use_threads=False)

    return records_of(batches(), path)


def _read_arrow(path: Path) -> Iterator[RawRecord]:
    import pyarrow

    def batches() -> Iterator[Any]:
        # A mapped file that is cut meanwhile would kill the process.
        with pyarrow.OSFile(str(path)) as file:
            for batch in arrow_batches(file):
                starts = range(0, len(batch), RECORDS_AT_ONCE)
                yield from (batch.slice(start, RECORDS_AT_ONCE) for start in starts)

    return records_of(batches(), path)


def records_of(
    batches: Iterable[Any], origin: Path | str, features: Mapping[str, Any] | None = None
) -> Iterator[RawRecord]:
    """Yield the rows of record batches. Without `features`, the first batch's schema has them."""
    import pyarrow

    rows = count()
    try:
        for batch in batches:
            features = features_of(batch.schema) if features is None else features
            placed = (raw._replace(place=next(rows)) for raw in decode_batch(batch, features))
            yield from filterfalse(_is_failed_download, placed)
    except (pyarrow.ArrowException, OSError) as error:
        raise DataError(f"{origin} is cut short or damaged ({first_line(error)}).") from error


def _is_failed_download(raw: RawRecord) -> bool:
    """img2dataset keeps a row without an image for each address that gave none."""
    status = raw.value and raw.value.get("status")
    return status in _FAILED_DOWNLOADS and "error_message" in raw.value
