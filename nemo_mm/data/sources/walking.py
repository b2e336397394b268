"""List all files below a folder, in the same order on a disk and in a store."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from nemo_mm.data.remote.paths import AnyPath, RemotePath
from nemo_mm.errors import DataError


def walk(folder: AnyPath) -> Iterator[str]:
    """Yield the relative paths of all visible files below a folder, in a fixed order."""
    if isinstance(folder, RemotePath):
        yield from sorted(filter(_is_visible, folder.files_below()), key=_walking_order)
        return
    seen = set()
    for parent, folders, files in os.walk(folder, onerror=refuse_folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:  # Links may lead in a circle.
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__")))
        prefix = "".join(f"{part}/" for part in Path(parent).relative_to(folder).parts)
        yield from (prefix + name for name in sorted(files) if not name.startswith("."))


def _is_visible(name: str) -> bool:
    *folders, file = name.split("/")
    return not file.startswith(".") and not any(one.startswith((".", "__")) for one in folders)


def _walking_order(name: str) -> tuple[list[str], str]:
    *folders, file = name.split("/")
    return folders, file


def refuse_folder(error: OSError) -> NoReturn:
    raise DataError(f"Cannot read the folder {error.filename}: {error.strerror}.") from error
