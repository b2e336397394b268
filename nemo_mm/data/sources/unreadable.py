"""Recognise files that are often given as data but hold no records, and say what to do."""

from pathlib import Path

from nemo_mm.data.sources.base import DataSource
from nemo_mm.errors import DataError

_WORKBOOK = "is a workbook or a zip file. Unpack it, or save it as CSV"
_TAR_MARK_AT = 257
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
        if head[_TAR_MARK_AT:].startswith((b"ustar\x00", b"ustar  \x00")):
            raise DataError(
                f"{path} is a tar archive. Unpack it and name the folder; or name a file of "
                "records in model.data.data_path, and the archive in model.data.image_folder."
            )
        return False
