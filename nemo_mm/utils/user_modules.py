"""Find the files of a user's code: a module's own, and all that it imports from the user's."""

import inspect
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from nemo_mm.utils.source_code import statements

SOURCE_ATTRIBUTE = "_nemo_mm_source"
"""On the module of a plugin and on those that came with it, the bytes that it was made from."""
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), "/site-packages/", "/dist-packages/")
_LIBRARIES = ("nemo_mm", "megatron", "torch", "transformers")  # even in a checkout


class UserCode(NamedTuple):
    files: dict[str, tuple[Path, bytes]]
    """The file and the source of each module, by its name."""
    libraries: set[str]
    """The other packages that these import."""


def package_of(module: str) -> str:
    return module.partition(".")[0]


def is_users(name: str, path: str | None, root: str) -> bool:
    """Return whether a module is the user's. An installed plugin's own package is."""
    if not path or not path.endswith(".py") or package_of(name) in _LIBRARIES:
        return False
    is_installed = any(folder in path for folder in _LIBRARY_FOLDERS)
    return not is_installed or package_of(name) == package_of(root)


def user_code(root: ModuleType) -> UserCode:
    """Follow a module's imports, also those in functions that have not run yet."""
    code, seen, pending = UserCode({}, set()), set(), [root.__name__]
    while pending:
        if (name := pending.pop()) in seen:
            continue
        seen.add(name)
        path = _file_of(name)
        if name != root.__name__ and not is_users(name, path, root.__name__):
            if not is_users(package_of(name), _file_of(package_of(name)), root.__name__):
                code.libraries.add(package_of(name))
        elif path and Path(path).is_file():  # a notebook has no file
            held = vars(sys.modules[name]) if name in sys.modules else {}
            source = held.get(SOURCE_ATTRIBUTE) or Path(path).read_bytes()
            code.files[name] = (Path(path), source)
            pending += _imported(name, Path(path), source)
            pending += _modules_among(list(held.values()))
    return code


def _imported(name: str, path: Path, source: bytes) -> Iterator[str]:
    package = name if path.stem == "__init__" else name.rpartition(".")[0]
    with suppress(SyntaxError, ValueError):  # importing it will name the fault
        for module, member, _ in (one for s in statements(source) for one in s.imports):
            with suppress(ImportError):
                parts = resolve_name(module, package).split(".") + ([member] if member else [])
                yield from (".".join(parts[: at + 1]) for at in range(len(parts)))


def _modules_among(values: list[object]) -> Iterator[str]:
    """Yield the modules behind a module's values, which need not come from an import statement."""
    for value in values:
        if isinstance(value, ModuleType):
            yield value.__name__
        elif (inspect.isfunction(value) or isinstance(value, type)) and value.__module__:
            yield value.__module__


def _file_of(name: str) -> str | None:
    """Return a module's file without importing it."""
    if module := sys.modules.get(name):
        return vars(module).get("__file__")
    folders, spec = None, None
    for part in name.split("."):
        if (spec := PathFinder.find_spec(part, folders)) is None:
            return None
        folders = list(spec.submodule_search_locations or ())
    return spec.origin if spec else None
