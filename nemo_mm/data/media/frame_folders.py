"""Choose and order the files of a folder that holds a video's frames."""

import re
from collections.abc import Iterable

_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff"),
    *(".avif", ".heic", ".heif", ".ppm", ".pgm", ".jp2"),
)
_NUMBER = re.compile(r"(\d+)")


def frames_among(folder: str, file_names: Iterable[str]) -> list[str]:
    """Return the paths of the images, with 2.jpg before 10.jpg. Hidden files are left out."""
    images = (n for n in file_names if n.lower().endswith(_SUFFIXES) and not n.startswith("."))
    return [f"{folder.rstrip('/')}/{name}" for name in sorted(images, key=_natural_key)]


def _natural_key(name: str) -> tuple[list[str | int], str]:
    parts = _NUMBER.split(name.rpartition(".")[0].casefold())
    return [int(part) if at % 2 else part for at, part in enumerate(parts)], name
