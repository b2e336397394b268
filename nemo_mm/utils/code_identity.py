"""Identify users' code, so that a cache is not used after the code that filled it has changed."""

import inspect
import logging
import sys
import sysconfig
import uuid
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil

from nemo_mm.errors import first_line
from nemo_mm.utils.files import fingerprint
from nemo_mm.utils.plugins import SOURCE_ATTRIBUTE

log = logging.getLogger(__name__)

_STARTED = psutil.Process().create_time()
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), "/site-packages/", "/dist-packages/")


def code_identity(value: Any) -> list[Any] | None:
    """Hash a callable or a class, with the values that it holds and the files that define it.

    Our own classes give None, as they hold no user's code.
    """
    if value is None or (isinstance(value, type) and _package(value.__module__) == "nemo_mm"):
        return None
    from datasets.fingerprint import Hasher

    function = value.func if isinstance(value, partial) else value
    try:
        state = Hasher.hash([value, _constants(function)])
    except Exception as error:  # pickling raises whatever the held values do
        log.warning(
            "%r holds a value that cannot be hashed (%s), so nothing that it makes is cached.",
            *(function, first_line(error)),
        )
        state = uuid.uuid4().hex
    return [state, sorted(_source_digests(inspect.getmodule(function), set()))]


def _constants(function: Any) -> dict[str, Any]:
    """Return the global numbers and texts that it reads, which its pickle may not hold."""
    if not inspect.isfunction(function):
        return {}
    used = inspect.getclosurevars(function).globals
    return {name: used[name] for name in sorted(used) if isinstance(used[name], str | int | float)}


def _source_digests(module: ModuleType | None, seen: set[str]) -> Iterator[str]:
    """Hash the module's file, and those of the user's modules that it imports, however deeply."""
    if module is None or module.__name__ in seen:
        return
    seen.add(module.__name__)
    path = Path(vars(module).get("__file__") or "")
    if not path.is_file():  # a notebook, whose code is in the pickle
        return
    if source := vars(module).get(SOURCE_ATTRIBUTE):
        yield fingerprint(source)
    else:
        # A file that was edited while this process ran may differ from the code in its memory.
        # What that code makes must not be found later under the file's new content.
        yield fingerprint(
            [path.read_bytes(), _STARTED if path.stat().st_mtime > _STARTED else None]
        )
    for value in list(vars(module).values()):
        other = value if isinstance(value, ModuleType) else None
        if inspect.isfunction(value) or isinstance(value, type):
            other = sys.modules.get(value.__module__)
        if other and _is_users(other):
            yield from _source_digests(other, seen)


def _is_users(module: ModuleType) -> bool:
    path = vars(module).get("__file__")
    is_library = not path or any(folder in path for folder in _LIBRARY_FOLDERS)
    return not is_library and _package(module.__name__) != "nemo_mm"


def _package(module: str) -> str:
    return module.partition(".")[0]
