"""Expand the braces and the wildcards of a path or an address."""

import glob
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path

from braceexpand import UnbalancedBracesError, braceexpand

from nemo_mm.data.remote.paths import AnyPath, RemotePath, as_path
from nemo_mm.errors import DataError

_WILDCARD = re.compile(r"[*?[]")
_MOST_NAMES = 10**6
_FEW = 8  # so many files are asked for by name, since their folder may hold millions


def expand_braces(pattern: str) -> list[str]:
    """Return the names that `x-{000..009}.tar` or `{a,b}.tar` stands for."""
    with suppress(UnbalancedBracesError):
        names = list(islice(braceexpand(pattern, escape=False), _MOST_NAMES + 1))
        if len(names) > _MOST_NAMES:
            raise DataError(f"{pattern} stands for more than {_MOST_NAMES:,} names. Use `*`.")
        return names
    return [pattern]


def is_pattern(path: AnyPath) -> bool:
    """Return whether a path has braces or wildcards, and is not just a local file's odd name."""
    has_marks = "{" in str(path) or bool(_WILDCARD.search(str(path)))
    return has_marks and (isinstance(path, RemotePath) or not path.exists())


def as_folder(location: str) -> AnyPath | None:
    """Return the folder that a dataset's path names, for a source to look into, or else None."""
    path = as_path(location)
    return path if not is_pattern(path) and path.is_dir() else None


def expand(path: AnyPath) -> list[AnyPath]:
    """Return the paths that a pattern stands for: braces in their order, and matches sorted.

    A name or a wildcard that matches nothing is returned as it is, for the caller to report.
    """
    if not is_pattern(path):
        return [path]
    names = expand_braces(str(path))
    if isinstance(path, Path):
        # A folder on the way to the wildcard may have braces in its name.
        return _local_matches(str(path)) or [
            match for name in names for match in _local_matches(name) or [Path(name)]
        ]
    paths = [path / name for name in names]
    list_ahead([one for one in paths if not _WILDCARD.search(str(one))])
    return [match for one in paths for match in _remote_matches(one) or [one]]


def _local_matches(pattern: str) -> list[AnyPath]:
    return sorted(map(Path, glob.glob(pattern)))  # noqa: PTH207


def list_ahead(files: Iterable[AnyPath]) -> None:
    """List the files' folders, which takes a request for a thousand files and not for each."""
    paths = [path for path in files if isinstance(path, RemotePath)]
    if not paths or str(paths[0]).startswith("http"):  # a web server has no listings
        return
    folders = Counter(path.parent for path in paths)
    if len(folders) > _FEW and len({folder.parent for folder in folders}) == 1:
        paths[0].parent.parent.files_below()
        return
    for folder, count in folders.items():
        if count > _FEW:
            folder.iterdir()


def _remote_matches(path: RemotePath) -> list[RemotePath]:
    if not _WILDCARD.search(str(path)) or path.parent == path:
        return [path] if path.exists() else []
    above = path.parent
    folders = [above]
    if _WILDCARD.search(str(above)):
        folders = [folder for folder in _remote_matches(above) if folder.is_dir()]
    return [
        match
        for folder in folders
        for match in folder.iterdir()
        if match.name == path.name or _matches(match.name, path.name)
    ]


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) and (pattern.startswith(".") or not name.startswith("."))
