"""Store arrays in a folder that is appended to, renamed when complete, and then memory-mapped."""

import math
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nemo_mm.errors import DataError
from nemo_mm.utils.files import read_json, sync, write_json

FORMAT = 1
_MANIFEST = "manifest.json"


class StoredColumns(NamedTuple):
    columns: dict[str, NDArray[Any]]
    metadata: dict[str, Any]


def open_columns(folder: Path) -> StoredColumns | None:
    """Memory-map a folder's columns. Return None unless all are there, at their recorded sizes."""
    try:
        manifest = read_json(folder / _MANIFEST)
        if manifest["format"] != FORMAT:
            return None
        columns = {name: _map(folder, column) for name, column in manifest["columns"].items()}
        return StoredColumns(columns, manifest["notes"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _byte_size(column: dict[str, Any]) -> int:
    return int(math.prod(column["shape"]) * np.dtype(column["dtype"]).itemsize)


def _map(folder: Path, column: dict[str, Any]) -> NDArray[Any]:
    path, shape = folder / column["file"], tuple(column["shape"])
    if path.stat().st_size != _byte_size(column):
        raise ValueError(f"{path} has the wrong size")
    if not math.prod(shape):
        return np.empty(shape, column["dtype"])
    return np.asarray(np.memmap(path, column["dtype"], "r", shape=shape))


class ColumnWriter:
    """Appends to the columns of a folder, whose lock the caller holds.

    After a crash, `metadata` is that of the last `commit`.
    """

    def __init__(self, folder: Path, resume: bool = False) -> None:
        self._folder = folder
        self._partial = folder.with_name(f"{folder.name}.partial")
        self._columns: dict[str, dict[str, Any]] = {}
        self.metadata: dict[str, Any] = {}
        if not (resume and self._resume()):
            shutil.rmtree(self._partial, ignore_errors=True)
            self._partial.mkdir(parents=True)

    def _resume(self) -> bool:
        try:
            manifest = read_json(self._partial / _MANIFEST)
            for column in manifest["columns"].values():
                path = self._partial / column["file"]
                if path.stat().st_size < _byte_size(column):
                    return False
                os.truncate(path, _byte_size(column))
        except (OSError, ValueError, KeyError):
            return False
        self._columns, self.metadata = manifest["columns"], manifest["notes"]
        return True

    def rows(self, name: str) -> int:
        return self._columns[name]["shape"][0] if name in self._columns else 0

    def append(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        for name, array in arrays.items():
            new = {
                "file": f"{len(self._columns)}.bin",
                "dtype": array.dtype.str,
                "shape": [0, *array.shape[1:]],
            }
            column = self._columns.setdefault(name, new)
            if (column["dtype"], column["shape"][1:]) != (new["dtype"], list(array.shape[1:])):
                raise DataError(f"The rows of the column {name!r} differ in type or length.")
            try:
                with (self._partial / column["file"]).open("ab") as file:
                    file.write(array.tobytes())
            except OSError as error:
                raise DataError(
                    f"Cannot write to the cache in {self._partial}: {error.strerror}. Make room, "
                    "or set model.data.cache_dir; the work done so far is kept."
                ) from error
            column["shape"][0] += len(array)

    def commit(self) -> None:
        for column in self._columns.values():
            sync(self._partial / column["file"])
        manifest = {"format": FORMAT, "columns": self._columns, "notes": self.metadata}
        write_json(self._partial / _MANIFEST, manifest)

    def finish(self) -> StoredColumns:
        self.commit()
        shutil.rmtree(self._folder, ignore_errors=True)
        self._partial.rename(self._folder)
        stored = open_columns(self._folder)
        assert stored is not None
        return stored
