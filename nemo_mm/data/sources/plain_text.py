"""Read a `.txt` file as one document per line."""

from collections.abc import Iterator
from pathlib import Path

from nemo_mm.config.data_schema import DatasetConfig
from nemo_mm.data.sources.base import DataSource, RawRecord
from nemo_mm.data.sources.text_files import (
    LINE_TOO_LARGE,
    encoding_problem,
    numbered_lines,
    open_text,
    opening_text,
)


class TextSource(DataSource):
    """Reads plain text. It names no suffix, so that a folder's notes and licences are not data."""

    priority = 1

    def matches(self, path: Path, head: bytes) -> bool:
        is_table = "\t" in opening_text(head).partition("\n")[0]
        return path.name.lower().removesuffix(".gz").endswith(".txt") and not is_table

    def records(self, path: Path, dataset: DatasetConfig) -> Iterator[RawRecord]:
        with open_text(path, dataset.encoding) as file:
            for number, line in numbered_lines(file):
                if line is None:
                    yield RawRecord(number, None, LINE_TOO_LARGE)
                elif line.strip():
                    record = {"text": line.rstrip("\n")}
                    yield RawRecord(number, record, encoding_problem(line), len(line))
