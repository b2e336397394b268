"""Tokenise a file in parallel, into columns. An interrupted build goes on where it stopped."""

import json
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nemo_mm.config.data_schema import DataConfig
from nemo_mm.data.formats.unread import UnreadField
from nemo_mm.data.index import codec
from nemo_mm.data.index.columns import ColumnWriter, StoredColumns
from nemo_mm.data.read_stats import ReadStats
from nemo_mm.data.records import Problem, RecordReader
from nemo_mm.data.sources.base import RawRecord
from nemo_mm.errors import DataError
from nemo_mm.utils.progress import counting
from nemo_mm.utils.workers import Prefetcher, usable_cpus

SAMPLE_COLUMNS = ("record", "line", "length", "targets", "frames", "was_cut", "is_pair")
"""Columns with one number per sample."""
_COMMIT_SECONDS = 5.0
_MOST_WORKERS = 16
_CHUNK_BYTES = 16 << 20
_MOST_NAMES = 200

NumberedRecords = list[tuple[int, RawRecord]]


class _Chunk(NamedTuple):
    records: int
    arrays: dict[str, NDArray[Any]]
    counters: dict[str, Counter[str]]


def modified(path: Path | str) -> int | None:
    """Return a path's modification time in nanoseconds, or None if it cannot be read."""
    try:
        return Path(path).stat().st_mtime_ns
    except (OSError, ValueError):
        return None


def build_index(reader: RecordReader, folder: Path, data: DataConfig) -> StoredColumns:
    writer = ColumnWriter(folder, resume=not data.overwrite_cache)
    writer.append(_tokenise(reader, []).arrays)  # an empty file has all columns too
    metadata = writer.metadata
    metadata.setdefault("total", 0)
    chunks = _chunks(
        islice(reader.records(), metadata["total"], None), data.preprocessing_batch_size
    )
    first = list(islice(chunks, 2))
    workers = data.preprocessing_num_workers or min(usable_cpus(), _MOST_WORKERS)
    _ = reader.processor.tokenizer.backend  # made once, before the workers fork
    work = Prefetcher(
        partial(_tokenise, reader),
        chain(first, chunks),
        workers if workers > 1 and first[1:] else 0,
    )
    with work, counting(f"Indexing {reader.file.name}", "records", metadata["total"]) as advance:
        committed = time.monotonic()
        for chunk in work:
            _append(writer, chunk)
            advance(chunk.records)
            if time.monotonic() - committed >= _COMMIT_SECONDS:
                writer.commit()
                committed = time.monotonic()
    _check_named_columns(reader, metadata)
    metadata["built"] = time.time()
    return writer.finish()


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
            encoded.append(codec.encode(sample))
    table = np.array(columns, np.int64).reshape(-1, len(SAMPLE_COLUMNS))
    arrays: dict[str, NDArray[Any]] = {
        name: table[:, at].astype(np.int32) for at, name in enumerate(SAMPLE_COLUMNS)
    }
    for name, kind in zip(codec.STREAMS, (np.int32, np.int32, np.uint8), strict=True):
        arrays[name] = np.concatenate([np.empty(0, kind), *(item[name] for item in encoded)])
        arrays[f"{name}_end"] = np.cumsum([len(item[name]) for item in encoded], dtype=np.int64)
    arrays["problems"] = _json_lines(problems)
    arrays["watched"] = _json_lines([str(path), modified(path)] for path in stats.watched if path)
    return _Chunk(len(records), arrays, stats.counters())


def _json_lines(items: Iterable[object]) -> NDArray[np.uint8]:
    return np.frombuffer("".join(json.dumps(item) + "\n" for item in items).encode(), np.uint8)


def _append(writer: ColumnWriter, chunk: _Chunk) -> None:
    ends = {
        f"{name}_end": chunk.arrays[f"{name}_end"] + writer.rows(name) for name in codec.STREAMS
    }
    writer.append(chunk.arrays | ends)
    writer.metadata["total"] += chunk.records
    for name, counts in chunk.counters.items():
        writer.metadata[name] = Counter(writer.metadata.get(name, {})) + counts
    writer.metadata["unread"] = _commonest(writer.metadata["unread"])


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
