"""Identify users' code, so that a cache is not used after the code that filled it has changed."""

import inspect
import json
import logging
import sys
import time
import uuid
from contextlib import suppress
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil

from nemo_mm.errors import first_line
from nemo_mm.utils.files import checksum, fingerprint
from nemo_mm.utils.source_code import statements
from nemo_mm.utils.user_modules import SOURCE_ATTRIBUTE, package_of, user_code

log = logging.getLogger(__name__)

_STARTED = psutil.Process().create_time()


def code_identity(value: Any) -> list[Any] | None:
    """Hash a callable or a class, with the values that it holds and the files that define it.

    Our own classes give None, as they hold no user's code.
    """
    if value is None or (isinstance(value, type) and package_of(value.__module__) == "nemo_mm"):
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
    module = inspect.getmodule(function)
    return [state, _module_identity(module) if module else None]


@cache
def installed_version(package: str) -> str | None:
    with suppress(metadata.PackageNotFoundError, ValueError):
        return metadata.version(package)
    return None


def _constants(function: Any) -> dict[str, str]:
    """Return the plain global values that it reads, which may come from a file of settings."""
    used = inspect.getclosurevars(function).globals if inspect.isfunction(function) else {}
    constants = {}
    for name in sorted(used):
        with suppress(TypeError, ValueError):
            constants[name] = json.dumps(used[name])
    return constants


def _module_identity(module: ModuleType) -> list[Any]:
    code = user_code(module)
    sources = [source for _, source in code.files.values()]
    reads_docstrings = any(word in one for one in sources for word in (b"__doc__", b"getdoc"))
    digests = sorted(_source_digest(source, reads_docstrings) for source in sources)
    libraries = code.libraries - sys.stdlib_module_names - {"nemo_mm"}
    versions = {name: found for name in sorted(libraries) if (found := installed_version(name))}
    # What possibly outdated code makes must not be found later under its file's new content.
    is_unsure = any(_may_be_outdated(name, path) for name, (path, _) in code.files.items())
    return [digests, versions, _STARTED if is_unsure else None]


def _source_digest(source: bytes, with_docstrings: bool) -> str:
    with suppress(SyntaxError, ValueError):
        return fingerprint([one.digest for one in statements(source, with_docstrings)])
    return checksum(source)


def _may_be_outdated(name: str, path: Path) -> bool:
    """Return whether the user has imported a module, and its file was edited while we ran."""
    module = sys.modules.get(name)
    if module is None or SOURCE_ATTRIBUTE in vars(module):
        return False
    return _STARTED < path.stat().st_mtime <= time.time()
