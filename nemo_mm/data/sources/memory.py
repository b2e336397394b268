"""Keep records that a script holds in memory as a file in the cache, named by their content.

From there every rank reads them, a resume recognises them, and `evaluate` finds them again.
"""

import base64
import hashlib
import io
import json
import os
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from nemo_mm.config.data_schema import DatasetConfig
from nemo_mm.data.sources.base import DataShard
from nemo_mm.data.sources.hub import read_table
from nemo_mm.data.sources.json_files import JsonSource
from nemo_mm.errors import DataError
from nemo_mm.utils.entries import report_damage
from nemo_mm.utils.files import file_digest, sync, writing_to_cache

_STORED = re.compile(r"(^|/)records/[0-9a-f]{32}/(val_)?data\.jsonl$")


class MemorySource(JsonSource):
    """Reads what `store_records` has written, and checks it against the hash in its path."""

    def claims(self, location: str) -> bool:
        return bool(_STORED.search(location))

    def matches(self, path: Path, head: bytes) -> bool:
        return False

    def shards(self, path: str, dataset: DatasetConfig, split: str, cache: Path) -> list[DataShard]:
        if not _is_sound(Path(path), cache):
            raise DataError(
                f"The records that were passed from Python are damaged or gone: {path}. Pass them "
                "again, or name a file in model.data.data_path or val_dataset."
            )
        return super().shards(path, dataset, split, cache)


def store_records(records: Any, name: str, cache: Path) -> Path:
    """Write a list of records or a `datasets.Dataset` as JSON Lines, and return the file."""
    temporary, digest = cache / f".{uuid.uuid4().hex}.jsonl", hashlib.sha256()
    try:
        with writing_to_cache(cache):
            with temporary.open("wb") as file:
                for index, record in enumerate(_records_of(records, name)):
                    line = _as_line(record, f"{name}, record {index}")
                    digest.update(line)
                    file.write(line)
            path = cache / "records" / digest.hexdigest()[:32] / f"{name}.jsonl"
            if not _is_sound(path, cache):
                if path.exists():
                    report_damage(path)
                path.parent.mkdir(parents=True, exist_ok=True)
                sync(temporary)
                temporary.replace(path)
        return path
    finally:
        temporary.unlink(missing_ok=True)


def _is_sound(path: Path, cache: Path) -> bool:
    return path.is_file() and file_digest(path, cache).startswith(path.parent.name)


def _records_of(records: Any, name: str) -> Iterable[Any]:
    if isinstance(records, str | os.PathLike):
        raise DataError(
            f"`{name}` takes records. Name a file in model.data.data_path or val_dataset."
        )
    if (
        isinstance(records, Mapping)
        or hasattr(records, "columns")
        or not hasattr(records, "__len__")
    ):
        raise DataError(
            f"`{name}` must be a list of records or a datasets.Dataset, not a "
            f"{type(records).__name__}. Of a DatasetDict give one split, and of a DataFrame "
            "`to_dict('records')`."
        )
    # Read as Arrow, images keep their bytes. But only iterating applies `set_transform`.
    if hasattr(records, "with_format") and records.format["type"] != "custom":
        return _rows_of(records, name)
    return records


def _rows_of(table: Any, name: str) -> Iterator[Any]:
    for index, record in enumerate(read_table(table, name)):
        if record.error:
            raise DataError(f"{name}, record {index}: {record.error}. Mend it, or filter it out.")
        yield record.value


def _as_line(record: Any, place: str) -> bytes:
    try:
        return json.dumps(record, default=_as_json).encode() + b"\n"
    except (TypeError, ValueError) as error:
        raise DataError(
            f"{place}: {error}. A record may hold text, numbers, lists, dictionaries, paths, bytes "
            "and PIL images."
        ) from error


def _as_json(value: Any) -> Any:
    value = as_media_reference(value)
    if isinstance(value, bytes):
        return f"data:;base64,{base64.b64encode(value).decode()}"
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, str | date | Decimal):
        return str(value)
    raise TypeError(f"it holds a {type(value).__name__}")


def as_media_reference(value: Any) -> Any:
    """Turn a path into text and a PIL image into lossless bytes, as a data file would hold them."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Image.Image):
        upright = ImageOps.exif_transpose(value)
        # PNG has no place for modes such as CMYK and floats.
        kind = "PNG" if upright.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16") else "TIFF"
        upright.save(file := io.BytesIO(), kind, compress_level=1)
        return file.getvalue()
    return value
