"""Map one file's samples from the cache. One process builds the index; the others wait for it."""

import io
import json
import logging
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from nemo_mm.config.data_schema import DataConfig
from nemo_mm.data.index import blocks, codec
from nemo_mm.data.index.build import build_index
from nemo_mm.data.index.code_key import code_key
from nemo_mm.data.media.store import NOT_FOUND
from nemo_mm.data.read_stats import ReadStats, modified
from nemo_mm.data.records import Problem, RecordReader, Usable
from nemo_mm.data.sample import Sample
from nemo_mm.errors import JobError
from nemo_mm.utils.entries import read_entry, report_damage, write_entry
from nemo_mm.utils.files import cache_folder, fingerprint, locked, writing_to_cache
from nemo_mm.utils.mapped import map_file

log = logging.getLogger(__name__)


class _DamagedError(Exception):
    """An index is not as it was written."""


class FileIndex:
    """Holds no descriptor, and at most one map.

    A start verifies only the summary, unless the file has been written to. Each sample has a
    checksum of its own, which is verified when it is read.
    """

    def __init__(self, reader: RecordReader, path: Path) -> None:
        self.reader, self.library, self._path = reader, reader.library, path
        self.name, self.digest = reader.file.name, reader.file.digest
        self._stored = map_file(path)
        if (summary := blocks.read_summary(path.stem, self._stored)) is None:
            raise _DamagedError
        self.columns, self.metadata = summary.arrays, summary.notes
        self._remade: dict[int, Sample] = {}
        # A verified file is given this time, which any write would move.
        seal = (int(self.metadata["built"]) - 2) // 2 * 2
        if path.stat().st_mtime != seal:
            if summary.end not in (one.end for one in blocks.sound_blocks(path.stem, self._stored)):
                raise _DamagedError
            with suppress(OSError):  # the cache may be read-only
                os.utime(path, (seal, seal))

    @classmethod
    def open(cls, reader: RecordReader, data: DataConfig, cache: Path | None = None) -> "FileIndex":
        """Open or build a file's index, which lies in the usual cache unless another is named."""
        processor, folder = reader.processor, (cache or cache_folder(data.cache_dir)) / "index"
        code = code_key(reader.file.source or object, type(processor), type(processor.media))
        key = fingerprint([code, reader.identity()])
        path, not_before = folder / f"{key}.index", time.time() if data.overwrite_cache else 0
        with suppress(_DamagedError):
            if (index := cls._current(reader, path, not_before)) is not None:
                return index
        # Files share a few locks, so that there is no second file for each index.
        with locked(
            folder / f"{key[:2]}.lock",
            lambda: log.info("Waiting for the index of %s.", reader.file.name),
        ):
            try:
                if (index := cls._current(reader, path, not_before)) is not None:
                    return index
            except _DamagedError:
                report_damage(path)
            return cls._build(reader, path, data)

    @classmethod
    def _current(cls, reader: RecordReader, path: Path, not_before: float) -> "FileIndex | None":
        try:
            index = cls(reader, path)
        except OSError:
            return None
        is_current = index.metadata["built"] >= not_before and index._media_are_unchanged()
        return index if is_current else None

    @classmethod
    def _build(cls, reader: RecordReader, path: Path, data: DataConfig) -> "FileIndex":
        was_continued = build_index(reader, path, data)
        try:
            with writing_to_cache(path.parent):
                index = cls(reader, path)
        except _DamagedError:
            raise JobError(
                f"{path} was damaged as soon as it was written. Check its disk, or set "
                "model.data.cache_dir."
            ) from None
        if was_continued and not index._media_are_unchanged():
            return cls._build(reader, path, data)
        return index

    def __len__(self) -> int:
        return len(self.columns["length"])

    def samples(self, item: int) -> list[Sample]:
        if (stored := self._verified(item)) is not None:
            return [codec.decode(stored, self.reader.file)]
        if item not in self._remade:
            self._remake_damaged()
        return [self._remade[item]]

    def problem(self, item: int, message: str) -> Problem:
        record, line = (int(self.columns[name][item]) for name in ("record", "line"))
        return Problem(self.name, record, line or None, message)

    def problems(self) -> list[Problem]:
        return [Problem(self.name, *values) for values in self._json_lines("problems")]

    def _verified(self, item: int) -> bytes | None:
        start, size, expected = (int(self.columns[n][item]) for n in ("start", "size", "checksum"))
        stored = self._stored[start : start + size].tobytes()
        return stored if codec.sample_checksum(stored) == expected else None

    def _remake_damaged(self) -> None:
        """Tokenise only the damaged samples again, since a step is waiting for one of them."""
        report_damage(self._path)
        with suppress(OSError):
            os.utime(self._path)  # the next start verifies all of it, and builds it anew
        records, items_of = self.columns["record"], defaultdict(list)
        for item in range(len(self)):
            if self._verified(item) is None:
                items_of[int(records[item])].append(item)
        for index, record in islice(self.reader.records(), max(items_of) + 1):
            if index not in items_of:
                continue
            outcomes = self.reader.read(index, record, ReadStats())
            self.reader.file.check_unchanged()
            usable = [one.sample for one in outcomes if isinstance(one, Usable)]
            made = dict(enumerate(usable, int(records.searchsorted(index))))
            for item in items_of[index]:
                if item not in made or made[item].length != self.columns["length"][item]:
                    raise JobError(
                        f"{self._path} is damaged, and record {index} of {self.name} no longer "
                        "gives the same sample. Start again, which rebuilds the index."
                    )
                self._remade[item] = made[item]

    def _json_lines(self, name: str) -> Iterator[Any]:
        return map(json.loads, io.BytesIO(self.columns[name].tobytes()))

    def _media_are_unchanged(self) -> bool:
        """Return whether the media files are still as they were when the index was built.

        A folder's modification time tells when to look, so a warm start looks at no file.
        """
        if self.metadata["directory"] != str(Path.cwd()) and self._looked_outside():
            return False
        times = ((path, then, modified(path)) for path, then in self._json_lines("watched"))
        if not (changed := {path: now for path, then, now in times if now != then}):
            return True
        memo = self._path.with_suffix(".rechecked")
        state = fingerprint([self.metadata["built"], changed]).encode()
        if read_entry(memo, discard=True) == state:
            return True
        only_folders = all(Path(path).is_dir() for path in changed)
        was_missing = any(not problem.left_out for problem in self.problems())
        if was_missing or not only_folders or not all(map(self._media_exist, range(len(self)))):
            return False
        with suppress(OSError):  # the cache may be read-only
            write_entry(memo, [state])
        return True

    def _looked_outside(self) -> bool:
        """Return whether media were looked for in the current directory, as missing ones are."""
        texts = [*self.metadata["repairs"], *(problem.message for problem in self.problems())]
        return any("current directory" in text or NOT_FOUND in text for text in texts)

    def _media_exist(self, item: int) -> bool:
        return all(map(self.library.exists, self.samples(item)[0].media))
