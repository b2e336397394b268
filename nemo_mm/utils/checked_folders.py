"""Keep a folder in the cache whose files other code reads, with an entry that lists their sums."""

import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from nemo_mm.utils.entries import content_checksum, read_entry, report_damage, write_entry
from nemo_mm.utils.files import locked, writing_to_cache

_LISTING = ".checksums"


def checked_folder(folder: Path, fill: Callable[[Path], None]) -> Path:
    """Return a folder whose files are sound. If need be, `fill` writes them into an empty one."""
    if not _is_faulty(folder, lambda _: None):
        return folder
    draft = folder.with_name(f"{folder.name}.partial")
    with writing_to_cache(folder.parent), locked(folder.with_name(f"{folder.name}.lock")):
        if not _is_faulty(folder, report_damage):  # another process has filled it meanwhile
            return folder
        shutil.rmtree(draft, ignore_errors=True)
        try:
            draft.mkdir()
            fill(draft)
            _adopt(draft, folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return folder


def _is_faulty(folder: Path, report: Callable[[Path], None]) -> bool:
    if (listing := read_entry(folder / _LISTING, discard=True)) is None:
        return True
    for name, expected in json.loads(bytes(listing)).items():
        if _checksum_of(folder / name) != expected:
            report(folder / name)
            return True
    return False


def _adopt(draft: Path, folder: Path) -> None:
    """Move the files over one by one, so that a job that is reading the folder misses none."""
    names = [str(path.relative_to(draft)) for path in draft.rglob("*") if path.is_file()]
    sums = {name: _checksum_of(draft / name) for name in names}
    write_entry(draft / _LISTING, [json.dumps(sums).encode()])
    for name in [*names, _LISTING]:
        if name == _LISTING or _checksum_of(folder / name) != sums[name]:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).replace(folder / name)


def _checksum_of(path: Path) -> str | None:
    with suppress(OSError), path.open("rb") as file:
        return content_checksum(file)
    return None
