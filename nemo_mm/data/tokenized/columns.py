"""Store arrays in a folder that is appended to, renamed when complete, and then memory-mapped."""

import math
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_mm.errors import DataError
from nemo_mm.utils.files import naming_full_disk, new_checksum, read_json, sync, write_json

FORMAT = 1
_MANIFEST = "manifest.json"
_WAY_OUT = "choose a folder on another disk"

Table = dict[str, NDArray[Any]]


def open_columns(folder: Path) -> Table | None:
    """Map a folder's columns. Return None unless all are there, as they were written.

    The first tables that were stored have no checksums, so only their sizes can be checked.
    """
    try:
        manifest = read_json(folder / _MANIFEST)
        if manifest["format"] != FORMAT:
            return None
        columns = {name: _map(folder, column) for name, column in manifest["columns"].items()}
        notes = manifest["notes"]
        return columns if not notes or notes == _checksums(columns) else None
    except (OSError, ValueError, KeyError, TypeError, AttributeError, SyntaxError):
        return None


def _map(folder: Path, column: dict[str, Any]) -> NDArray[Any]:
    path, shape = folder / column["file"], tuple(column["shape"])
    if path.stat().st_size != math.prod(shape) * np.dtype(column["dtype"]).itemsize:
        raise ValueError(f"{path} has the wrong size")
    if not math.prod(shape):
        return np.empty(shape, column["dtype"])
    return np.asarray(np.memmap(path, column["dtype"], "r", shape=shape))


def _checksums(columns: Table) -> dict[str, str]:
    return {
        name: _checksum(new_checksum(one.ravel().view(np.uint8).data), one.dtype.str, one.shape)
        for name, one in columns.items()
    }


def _checksum(content: Any, dtype: str, shape: Any) -> str:
    """Finish the checksum of a column's bytes with what says how to read them."""
    content.update(f"{dtype}{list(shape)}".encode())
    return str(content.hexdigest())


class ColumnWriter:
    """Appends to the columns of a folder, whose lock the caller holds."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._partial = folder.with_name(f"{folder.name}.partial")
        self._columns: dict[str, dict[str, Any]] = {}
        self._sums: dict[str, Any] = {}
        shutil.rmtree(self._partial, ignore_errors=True)
        with naming_full_disk(folder.parent, _WAY_OUT):
            self._partial.mkdir(parents=True)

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
            content, path = array.tobytes(), self._partial / column["file"]
            with naming_full_disk(self._folder.parent, _WAY_OUT), path.open("ab") as file:
                file.write(content)
            self._sums.setdefault(name, new_checksum()).update(content)
            column["shape"][0] += len(array)

    def finish(self) -> Table:
        sums = {
            name: _checksum(self._sums[name], column["dtype"], column["shape"])
            for name, column in self._columns.items()
        }
        with naming_full_disk(self._folder.parent, _WAY_OUT):
            for column in self._columns.values():
                sync(self._partial / column["file"])
            manifest = {"format": FORMAT, "columns": self._columns, "notes": sums}
            write_json(self._partial / _MANIFEST, manifest)
        shutil.rmtree(self._folder, ignore_errors=True)
        self._partial.rename(self._folder)
        return {name: _map(self._folder, column) for name, column in self._columns.items()}
