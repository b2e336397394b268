"""Find the media that Parquet and Arrow files embed."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from nemo_mm.data.sources.extents import Extent, FileContainer, base64_spellings
from nemo_mm.data.sources.parquet_pages import SMALLEST_VALUE, Value, values_in
from nemo_mm.utils.files import checksum

PARQUET_MARK = b"PAR1"
Group = tuple[int, Callable[[], Iterator[Value]]]
"""A number of rows that are stored together, and what lists their values."""


class TableContainer(FileContainer):
    """Looks media up by content, in the row group of their record. A place is a row's number."""

    _groups: Iterator[tuple[int, Group]] | None = None
    _end = 0
    _extents: dict[str, Extent]

    def find(self, place: Any, content: bytes) -> Extent | None:
        import pyarrow

        if place is None:
            return None
        if self._groups is None:
            self._groups = ((at, g) for at, file in enumerate(self.files) for g in _groups(file))
        # What is laid out in a way that is not known here is copied instead.
        with suppress(StopIteration, ValueError, LookupError, OSError, pyarrow.ArrowException):
            while place >= self._end:
                self._extents = {}
                file, (rows, values) = next(self._groups)
                self._end += rows
                for value, extent in values() if place < self._end else ():
                    self._note(value, extent._replace(file=file))
        if extent_found := self._extents.get(checksum(content)):
            return extent_found
        texts = map(self._extents.get, map(checksum, base64_spellings(content)))
        return next((text._replace(is_base64=True) for text in texts if text), None)

    def _note(self, value: memoryview, extent: Extent) -> None:
        self._extents[checksum(value)] = extent
        # Base64 is looked up without its padding, and without the opening of a data URI.
        head, tail = bytes(value[:100]), bytes(value[-4:])
        skip = head.find(b",") + 1 if head.startswith(b"data:") else 0
        size = len(value) - skip - len(tail) + len(tail.rstrip(b"=\n"))
        if size == len(value):
            return
        if extent.codec:
            extent = extent._replace(inner=(extent.inner[0], extent.inner[1] + skip, size))
        else:
            extent = extent._replace(offset=extent.offset + skip, size=size)
        self._extents[checksum(value[skip : skip + size])] = extent

    def release(self) -> None:
        self._groups, self._end, self._extents = None, 0, {}


def arrow_batches(file: Any) -> Iterator[Any]:
    """Yield the record batches of an Arrow file or stream."""
    import pyarrow

    has_footer = file.read(6) == b"ARROW1"
    file.seek(0)
    if not has_footer:
        return iter(pyarrow.ipc.open_stream(file))
    reader = pyarrow.ipc.open_file(file)
    return map(reader.get_batch, range(reader.num_record_batches))


def _groups(path: Path) -> Iterator[Group]:
    import pyarrow.parquet

    with path.open("rb") as file:
        is_parquet = file.read(4) == PARQUET_MARK
    if is_parquet:
        metadata = pyarrow.parquet.read_metadata(path)
        for group in map(metadata.row_group, range(metadata.num_row_groups)):
            yield group.num_rows, partial(_parquet_values, path, group, metadata.schema)
        return
    with pyarrow.memory_map(str(path)) as mapped:
        whole = mapped.read_buffer()
    for batch in arrow_batches(pyarrow.BufferReader(whole)):
        yield len(batch), partial(_arrow_values, batch.columns, whole)


def _parquet_values(path: Path, group: Any, schema: Any) -> Iterator[Value]:
    with path.open("rb") as file:
        for at in range(group.num_columns):
            if (chunk := group.column(at)).physical_type == "BYTE_ARRAY":
                yield from values_in(file, chunk, schema.column(at))


def _arrow_values(columns: list[Any], whole: Any) -> Iterator[Value]:
    """Yield the values that lie in the mapped file itself, as those of a compressed one do not."""
    for array in chain.from_iterable(map(_binary_arrays, columns)):
        _, offsets, data = array.buffers()
        if not data or not 0 <= (base := data.address - whole.address) < whole.size:
            continue
        kind = np.int64 if str(array.type).startswith("large") else np.int32
        bounds = np.frombuffer(offsets, kind, array.offset + len(array) + 1)[array.offset :]
        for start, stop in pairwise(bounds.tolist()):
            if stop - start >= SMALLEST_VALUE:
                yield memoryview(data).cast("B")[start:stop], Extent(base + start, stop - start)


def _binary_arrays(array: Any) -> Iterator[Any]:
    from pyarrow import types

    if str(array.type).removeprefix("large_") in ("binary", "string"):
        yield array
    elif types.is_struct(array.type):
        for at in range(array.type.num_fields):
            yield from _binary_arrays(array.field(at))
    elif hasattr(array, "values"):  # a list
        yield from _binary_arrays(array.values)
