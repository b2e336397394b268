"""Read JSON and JSON Lines record by record, in constant memory. The content tells which it is."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from nemo_mm.config.data_schema import DatasetConfig
from nemo_mm.data.sources.base import DataShard, DataSource, RawRecord
from nemo_mm.data.sources.extents import TextContainer, with_places
from nemo_mm.data.sources.json_wrappers import Wrappers, resembles_a_wrapper
from nemo_mm.data.sources.splits import TRAIN
from nemo_mm.data.sources.text_files import (
    LINE_TOO_LARGE,
    MAX_RECORD_CHARACTERS,
    TOO_LARGE,
    encoding_problem,
    numbered_lines,
    open_text,
    opening_text,
)
from nemo_mm.errors import DataError

MAX_NESTING = 100
_TOO_DEEP = f"the record is nested deeper than the limit of {MAX_NESTING} levels"
_BLOCK = 1 << 20
_FILLER = " \t\n,\ufeff\x1a"  # with byte order marks of joined files, and the end mark of DOS
_NEXT_VALUE = re.compile(f"[^{_FILLER}]")
KEPT_WHOLE = "a record with a list named like `data` or `annotations` is one record"


class JsonSource(DataSource):
    suffixes = (".json", ".jsonl", ".ndjson")
    priority = 2

    def matches(self, path: Path, head: bytes) -> bool:
        return super().matches(path, head) or bool(re.match(r'(\[\s*)?\{\s*"', opening_text(head)))

    def shards(self, path: str, dataset: DatasetConfig, split: str, cache: Path) -> list[DataShard]:
        if split == (dataset.split or TRAIN):
            return super().shards(path, dataset, split, cache)
        # One document may hold several splits, so the wanted one must reach the index's key.
        dataset = replace(dataset, split=split)
        return [
            replace(one, dataset=dataset) for one in super().shards(path, dataset, split, cache)
        ]

    def _container(self, path: Path) -> TextContainer:
        return TextContainer([path])

    def records(self, path: Path, dataset: DatasetConfig) -> Iterator[RawRecord]:
        wrappers = Wrappers(path, dataset)
        with open_text(path, dataset.encoding) as file:
            by_line = _has_a_record_per_line(file)
            file.seek(0)
            found = _read_lines(file) if by_line else _Stream(file, path).values()
            values = with_places(found, file)
            first = list(islice(values, 2))
            if len(first) == 1 and not _is_an_array(file):
                yield from _unwrapped(first[0], wrappers.of_document(first[0].value))
                return
            for raw in chain(first, values):
                yield from _unwrapped(raw, wrappers.of_page(raw.value))


def _is_an_array(file: TextIO) -> bool:
    file.seek(0)
    return file.read(_BLOCK).lstrip(_FILLER).startswith("[")


def _unwrapped(raw: RawRecord, records: list[Any] | None) -> list[RawRecord]:
    """Return the records that were found inside a value, or else the value as one record."""
    if records is not None:
        return [raw._replace(value=record, size=raw.size // len(records)) for record in records]
    return [raw._replace(corrections=(KEPT_WHOLE,)) if resembles_a_wrapper(raw.value) else raw]


class _Decoder:
    def __init__(self) -> None:
        self._repeated: str | None = None
        self._json = json.JSONDecoder(strict=False, object_pairs_hook=self._object)

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        built = dict(pairs)
        if len(built) < len(pairs):
            self._repeated = next((k for k, v in pairs if built[k] != v), self._repeated)
        return built

    def value(self, text: str, start: int, line: int) -> tuple[RawRecord, int]:
        """Return the value at `start`, and where it ends."""
        self._repeated = None
        value, end = self._json.raw_decode(text, start)
        source = text[start:end]
        error = encoding_problem(source)
        if self._repeated is not None:
            error = f"the key {self._repeated!r} appears twice, with different values"
        if source.count("[") + source.count("{") > MAX_NESTING and _is_too_deep(value):
            return RawRecord(line, None, _TOO_DEEP), end
        return RawRecord(line, value, error, len(source)), end


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        inner = (
            item.values() if isinstance(item, dict) else item
            for item in level
            if isinstance(item, dict | list)
        )
        level = [
            child for children in inner for child in children if isinstance(child, dict | list)
        ]
    return bool(level)


def _has_a_record_per_line(file: TextIO) -> bool:
    lines = (
        line.rstrip(_FILLER).lstrip("\ufeff") for line in iter(lambda: file.readline(_BLOCK), "")
    )
    head = list(islice(filter(None, lines), 5))
    if not head or head[0].lstrip().startswith("["):
        return False
    return any(
        line.startswith("{") and (line.endswith("}") or len(line) > _BLOCK // 2) for line in head
    )


def _read_lines(file: TextIO) -> Iterator[RawRecord]:
    decoder = _Decoder()
    for number, line in numbered_lines(file):
        if line is None:
            yield RawRecord(number, None, LINE_TOO_LARGE)
            continue
        position = 0
        try:
            while start := _NEXT_VALUE.search(line, position):
                raw, position = decoder.value(line, start.start(), number)
                yield raw
        except RecursionError:
            yield RawRecord(number, None, _TOO_DEEP)
        except ValueError as error:
            yield RawRecord(number, None, f"line {number} is not valid JSON ({_cause(error)})")


def _cause(error: ValueError) -> str:
    return error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else str(error)


class _Stream:
    """Reads records in an array, or one after another. A syntax error ends the whole file."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file, self._path, self._decoder = file, path, _Decoder()
        self._text, self._position, self._line = "", 0, 1

    def values(self) -> Iterator[RawRecord]:
        in_array = False
        while letter := self._peek():
            if letter == ("]" if in_array else "["):
                in_array = not in_array
                self._move_to(self._position + 1)
            else:
                yield self._value()
        if in_array:
            raise self._refusal("the file is cut short: its array is never closed")

    def _peek(self) -> str:
        while not (match := _NEXT_VALUE.search(self._text, self._position)):
            self._move_to(len(self._text))
            if not self._read_more():
                return ""
        self._move_to(match.start())
        return match[0]

    def _value(self) -> RawRecord:
        while True:
            try:
                raw, end = self._decoder.value(self._text, self._position, self._line)
            except RecursionError:
                raise self._refusal(_TOO_DEEP) from None
            except ValueError as error:
                self._go_on_after(error)
            else:
                if raw.size > MAX_RECORD_CHARACTERS:
                    raise self._refusal(TOO_LARGE)
                self._move_to(end)
                return raw

    def _go_on_after(self, error: ValueError) -> None:
        """Read more if the record merely runs past the buffer; else raise."""
        at = getattr(error, "pos", self._position)
        ran_out = "Unterminated" in str(error) or len(self._text) - at < 16
        if ran_out and len(self._text) - self._position > MAX_RECORD_CHARACTERS:
            raise self._refusal(TOO_LARGE)
        if not ran_out or not self._read_more():
            self._move_to(at)
            hint = "; is it cut short?" if ran_out else ""
            raise self._refusal(f"the file is not valid JSON ({_cause(error)}){hint}")

    def _read_more(self) -> bool:
        pending = len(self._text) - self._position
        more = self._file.read(max(_BLOCK, min(pending, MAX_RECORD_CHARACTERS + 1 - pending)))
        if more:
            self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _refusal(self, cause: str) -> DataError:
        return DataError(f"{self._path}, line {self._line}: {cause}")
