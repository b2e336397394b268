"""Tokenise a file in parallel, into an index. An interrupted build goes on where it stopped."""

import json
import time
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nemo_mm.config.data_schema import DataConfig
from nemo_mm.data.formats.unread import UnreadField
from nemo_mm.data.index import blocks, codec
from nemo_mm.data.read_stats import ReadStats
from nemo_mm.data.records import Problem, RecordReader
from nemo_mm.data.sources.base import DataShard, RawRecord
from nemo_mm.errors import DataError, JobError
from nemo_mm.utils.entries import report_damage
from nemo_mm.utils.files import writing_to_cache
from nemo_mm.utils.mapped import map_file
from nemo_mm.utils.progress import counting
from nemo_mm.utils.workers import Prefetcher, usable_cpus

SAMPLE_COLUMNS = ("record", "line", "length", "targets", "frames", "was_cut", "is_pair")
"""Columns with one number per sample."""
_MOST_WORKERS = 16
_CHUNK_BYTES = 16 << 20
_MOST_NAMES = 200

NumberedRecords = list[tuple[int, RawRecord]]


class _Chunk(NamedTuple):
    records: int
    arrays: dict[str, NDArray[Any]]
    counters: dict[str, Counter[str]]
    samples: list[tuple[codec.Encoded, Any]]
    """Each with the place of its record."""


def build_index(reader: RecordReader, path: Path, data: DataConfig) -> bool:
    """Build the index at `path`, whose lock the caller holds. Return whether it was continued."""
    draft = path.with_suffix(".partial")
    with writing_to_cache(path.parent), draft.open("ab") as file:
        writer = _Writer(file, path.stem, reader.file)
        was_continued = writer.resume(draft, not data.overwrite_cache)
        try:
            with closing(_tokenised(reader, writer.metadata["total"], data)) as chunks:
                for chunk in chunks:
                    writer.append(chunk)
        finally:
            if reader.file.container:
                reader.file.container.release()
            _discard_if_changed(reader.file, draft)
        _check_named_columns(reader, writer.metadata)
        writer.finish()
        draft.replace(path)
    return was_continued


def _discard_if_changed(shard: DataShard, draft: Path) -> None:
    try:
        shard.check_unchanged()
    except JobError:
        draft.unlink()
        raise


class _Writer:
    """Appends blocks. It need not wait for the disk, since checksums show what a crash has torn."""

    def __init__(self, file: BinaryIO, key: str, shard: DataShard) -> None:
        self._file, self._key, self._shard = file, key, shard
        self._arrays: list[dict[str, NDArray[Any]]] = []
        self.metadata: dict[str, Any] = {"total": 0}

    def resume(self, draft: Path, may_keep: bool) -> bool:
        """Keep the sound blocks of an earlier attempt, and return whether there are any."""
        size, end = self._file.tell(), 0
        for block in blocks.sound_blocks(self._key, map_file(draft)) if size and may_keep else ():
            if "built" not in block.notes:
                self._count({name: one.copy() for name, one in block.arrays.items()}, block.notes)
                end = block.end
        if may_keep and end < size:
            report_damage(draft)
        self._file.truncate(end)
        self._file.seek(end)
        return end > 0

    def append(self, chunk: _Chunk) -> None:
        samples = [codec.finish(encoded, self._shard, place) for encoded, place in chunk.samples]
        # This comes before each block, so that not even a kill leaves a wrong one behind.
        self._shard.check_unchanged()
        sizes = np.array([len(sample) for sample in samples], np.int64)
        arrays = chunk.arrays | {
            "start": self._file.tell() + blocks.HEAD_BYTES + sizes.cumsum() - sizes,
            "size": sizes,
            "checksum": np.array([codec.sample_checksum(one) for one in samples], np.uint64),
        }
        notes = {"records": chunk.records, "counters": chunk.counters}
        self._file.writelines(blocks.pack_block(self._key, arrays, notes, b"".join(samples)))
        self._file.flush()
        self._count(arrays, notes)

    def _count(self, arrays: dict[str, NDArray[Any]], notes: dict[str, Any]) -> None:
        self._arrays.append(arrays)
        self.metadata["total"] += notes["records"]
        for name, counts in notes["counters"].items():
            self.metadata.setdefault(name, Counter()).update(counts)
        self.metadata["unread"] = _commonest(self.metadata["unread"])

    def finish(self) -> None:
        arrays = {
            name: np.concatenate([one[name] for one in self._arrays]) for name in self._arrays[0]
        }
        notes = self.metadata | {"built": time.time(), "directory": str(Path.cwd())}
        offset = blocks.pack_offset(self._file.tell())
        self._file.writelines([*blocks.pack_block(self._key, arrays, notes), offset])
        self._file.flush()


def _tokenised(reader: RecordReader, done: int, data: DataConfig) -> Generator[_Chunk, None, None]:
    chunks = _chunks(islice(reader.records(), done, None), data.preprocessing_batch_size)
    first = list(islice(chunks, 2))
    if len(first) < 2:  # an empty file has all columns too
        yield _tokenise(reader, first[0] if first else [])
        return
    workers = data.preprocessing_num_workers or min(usable_cpus(), _MOST_WORKERS)
    _ = reader.processor.tokenizer.backend  # made once, before the workers fork
    tasks = chain(first, chunks)
    work = Prefetcher(partial(_tokenise, reader), tasks, workers if workers > 1 else 0)
    with work, counting(f"Indexing {reader.file.name}", "records", done) as advance:
        for chunk in work:
            yield chunk
            advance(chunk.records)


def _chunks(records: Iterable[tuple[int, RawRecord]], size: int) -> Iterator[NumberedRecords]:
    """Yield chunks of up to `size` records, bounded in bytes too, since records may hold images."""
    chunk: NumberedRecords = []
    num_bytes = 0
    for index, record in records:
        chunk.append((index, record))
        num_bytes += record.size
        if len(chunk) == size or num_bytes > _CHUNK_BYTES:
            yield chunk
            chunk, num_bytes = [], 0
    if chunk:
        yield chunk


def _tokenise(reader: RecordReader, records: NumberedRecords) -> _Chunk:
    stats, columns, problems, encoded = ReadStats(), [], [], []
    for index, record in records:
        for outcome in reader.read(index, record, stats):
            if isinstance(outcome, Problem):
                problems.append(outcome[1:])  # the file may move; its content is in the key
                continue
            sample = outcome.sample
            sizes = (sample.length, sample.target_count, sample.frames)
            columns.append(
                (index, record.line or 0, *sizes, sample.was_cut, bool(sample.answer_starts))
            )
            encoded.append((codec.encode(sample), record.place))
    table = np.array(columns, np.int64).reshape(-1, len(SAMPLE_COLUMNS))
    arrays: dict[str, NDArray[Any]] = {
        name: table[:, at].astype(np.int32) for at, name in enumerate(SAMPLE_COLUMNS)
    }
    arrays["problems"] = _json_lines(problems)
    arrays["watched"] = _json_lines([str(path), then] for path, then in stats.watched.items())
    return _Chunk(len(records), arrays, stats.counters(), encoded)


def _json_lines(items: Iterable[object]) -> NDArray[np.uint8]:
    return np.frombuffer("".join(json.dumps(item) + "\n" for item in items).encode(), np.uint8)


def _commonest(unread: Counter[str]) -> Counter[str]:
    """Bound the number of unread fields, since records may use ids as their keys."""
    if len(unread) <= _MOST_NAMES:
        return unread
    # A field that stops the run must stay, however rare it is.
    ranked = sorted(unread, key=lambda key: (UnreadField.of_key(key).level != "stop", -unread[key]))
    return Counter({key: unread[key] for key in ranked[:_MOST_NAMES]})


def _check_named_columns(reader: RecordReader, metadata: dict[str, Any]) -> None:
    """Raise if no record has a named column, as a misspelt name would read as always empty."""
    for name, role in reader.named_columns.items():
        if metadata["total"] and name not in metadata["columns"]:
            raise DataError(
                f"No record of {reader.file.name} has the column {name!r}, which model.data.{role} "
                "names. Correct it, or set it only for the datasets that have it."
            )
