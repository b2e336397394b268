"""Read tables as spreadsheets save them: any usual separator, titles above the header, gaps."""

import csv
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TextIO

from nemo_mm.config.data_schema import DatasetConfig
from nemo_mm.data.formats.fields import column_name
from nemo_mm.data.sources.base import DataSource, RawRecord
from nemo_mm.data.sources.extents import TextContainer, with_places
from nemo_mm.data.sources.known_columns import KnownColumns
from nemo_mm.data.sources.text_files import (
    MAX_RECORD_CHARACTERS,
    bounded_lines,
    encoding_problem,
    open_text,
)
from nemo_mm.errors import DataError

_SEPARATORS = ",;\t|"
_HEADER_WITHIN_LINES = 30


class CsvSource(DataSource):
    """Reads CSV. Spreadsheets are saved under any name, so it takes what no other source does."""

    suffixes = (".csv", ".tsv")

    def matches(self, path: Path, head: bytes) -> bool:
        return True

    def _container(self, path: Path) -> TextContainer:
        return TextContainer([path])

    def records(self, path: Path, dataset: DatasetConfig) -> Iterator[RawRecord]:
        with open_text(path, dataset.encoding) as file:
            yield from with_places(_read_csv(file, path, KnownColumns(dataset)), file)


def _read_csv(file: TextIO, path: Path, known: KnownColumns) -> Iterator[RawRecord]:
    """Yield a table's records. The header is the early line with the most `known` column names."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    skipped, separator, spaced = _find_header(file, path, known)
    file.seek(0)
    lines = islice(bounded_lines(file, path), skipped, None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=True)
    line = skipped + 1
    try:
        header = _check_header(next(reader, []), path)
        line = skipped + reader.line_num + 1
        for cells in reader:
            names = [column_name(cell.lstrip("\ufeff")) for cell in cells]
            if any(name.strip("\x1a") for name in names) and names != header:
                yield _record(line, header, cells, separator)
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"{path}, line {line}: a cell's quotes do not pair up ({error}). Put a cell with "
            'quotes in quotes, and write each inner one as "".'
        ) from error


def _find_header(file: TextIO, path: Path, known: KnownColumns) -> tuple[int, str, bool]:
    """Return the number of lines before the header, the separator, and whether spaces follow it."""

    def likeness(choice: tuple[int, str, str]) -> tuple[int, ...]:
        number, line, separator = choice
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        names = set(map(column_name, cells))
        usual = sum(bool(known.role(name, rare=False)) for name in names)
        # One rare name alone, such as `user`, is as likely to be a value in a row.
        with_rare = sum(bool(known.role(name)) for name in names)
        return usual, not usual and with_rare > 1, -number, len(cells)

    choices = (
        (number, line, separator)
        for number, line in enumerate(islice(bounded_lines(file, path), _HEADER_WITHIN_LINES))
        if line.strip() and not line.lower().lstrip('"').startswith("sep=")  # Excel's own hint
        for separator in _SEPARATORS
    )
    number, line, separator = max(choices, key=likeness, default=(0, "", ","))
    return number, separator, line.count(f"{separator} ") == line.count(separator) > 0


def _check_header(cells: list[str], path: Path) -> list[str]:
    header = [column_name(cell) for cell in cells]
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise DataError(f"{path} has two columns named {repeated[0]!r}. Rename one of them.")
    return header


def _record(line: int, header: list[str], cells: list[str], separator: str) -> RawRecord:
    named = max((at + 1 for at, name in enumerate(header) if name), default=0)
    if any(cell.strip() for cell in cells[named:]):
        cause = f"the row has more cells than the header; put text with {separator!r} in quotes"
        return RawRecord(line, None, cause)
    record = {name: cell for name, cell in zip(header, cells, strict=False) if name}
    return RawRecord(line, record, encoding_problem("".join(cells)), sum(map(len, cells)))
