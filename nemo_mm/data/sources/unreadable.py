"""Recognise files that are often given as data but hold no records, and say what to do."""

from pathlib import Path

from nemo_mm.data.sources.base import DataSource
from nemo_mm.errors import DataError

_WORKBOOK = "is a workbook or a zip file. Unpack it, or save it as CSV"
_CAUSES = {
    b"PK\x03\x04": _WORKBOOK,
    b"\xd0\xcf\x11\xe0": _WORKBOOK,
    b"version https://git-lfs": "is only a Git LFS pointer. Run `git lfs pull`",
}


class UnreadableSource(DataSource):
    priority = 3

    def matches(self, path: Path, head: bytes) -> bool:
        for mark, cause in _CAUSES.items():
            if head.startswith(mark):
                raise DataError(f"{path} {cause}.")
        return False
