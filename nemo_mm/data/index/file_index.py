"""Map one file's samples from the cache. One process builds the index; the others wait for it."""

import io
import json
import logging
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from nemo_mm.config.data_schema import DataConfig
from nemo_mm.data.index import codec
from nemo_mm.data.index.build import build_index, modified
from nemo_mm.data.index.columns import StoredColumns, open_columns
from nemo_mm.data.records import Problem, RecordReader
from nemo_mm.data.sample import Sample
from nemo_mm.utils.files import cache_folder, fingerprint, locked, read_json, write_json

log = logging.getLogger(__name__)


@cache
def _code_fingerprint() -> str:
    """Hash the code that makes samples: this package, and the families' media processors."""
    folders = (Path(__file__).parents[2] / name for name in ("data", "models"))
    paths = sorted(path for folder in folders for path in folder.rglob("*.py"))
    return fingerprint([path.read_bytes() for path in paths])


class FileIndex:
    def __init__(self, reader: RecordReader, stored: StoredColumns) -> None:
        self.reader, self.library = reader, reader.library
        self.name, self.digest = reader.file.name, reader.file.digest
        self.columns, self.metadata = stored

    @classmethod
    def open(cls, reader: RecordReader, data: DataConfig) -> "FileIndex":
        folder = (
            cache_folder(data.cache_dir)
            / "index"
            / fingerprint([_code_fingerprint(), reader.identity()])
        )
        not_before = time.time() if data.overwrite_cache else 0

        def current() -> FileIndex | None:
            stored = open_columns(folder)
            if stored is None or stored.metadata["built"] < not_before:
                return None
            index = cls(reader, stored)
            return index if index._media_are_unchanged(folder / "rechecked.json") else None

        if (index := current()) is not None:
            return index
        with locked(
            folder.with_suffix(".lock"),
            lambda: log.info("Waiting for the index of %s.", reader.file.name),
        ):
            index = current()
            return index if index is not None else cls(reader, build_index(reader, folder, data))

    def __len__(self) -> int:
        return len(self.columns["length"])

    def samples(self, item: int) -> list[Sample]:
        return [codec.decode(*(self._slice(name, item) for name in codec.STREAMS))]

    def problem(self, item: int, message: str) -> Problem:
        record, line = (int(self.columns[name][item]) for name in ("record", "line"))
        return Problem(self.name, record, line or None, message)

    def problems(self) -> list[Problem]:
        return [Problem(self.name, *values) for values in self._json_lines("problems")]

    def _slice(self, name: str, item: int) -> NDArray[Any]:
        ends = self.columns[f"{name}_end"]
        return self.columns[name][ends[item - 1] if item else 0 : ends[item]]

    def _json_lines(self, name: str) -> Iterator[Any]:
        return map(json.loads, io.BytesIO(self.columns[name].tobytes()))

    def _media_are_unchanged(self, memo: Path) -> bool:
        """Return whether the media files are still as they were when the index was built.

        A folder's modification time tells when to look, so a warm start looks at no file.
        """
        times = ((path, then, modified(path)) for path, then in self._json_lines("watched"))
        changed = {path: now for path, then, now in times if now != then}
        if not changed or (memo.exists() and read_json(memo) == changed):
            return True
        only_folders = all(Path(path).is_dir() for path in changed)
        was_missing = any(not problem.left_out for problem in self.problems())
        if was_missing or not only_folders or not all(map(self._media_exist, range(len(self)))):
            return False
        with suppress(OSError):  # the cache may be read-only
            write_json(memo, changed)
        return True

    def _media_exist(self, item: int) -> bool:
        return all(map(self.library.exists, self.samples(item)[0].media))
