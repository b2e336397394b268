"""Import users' own Python, and remember what each plugin and the script have registered."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from nemo_mm.errors import ConfigError, UserError
from nemo_mm.utils.files import fingerprint

SOURCE_ATTRIBUTE = "_nemo_mm_source"
"""On the module of a `.py` plugin, the bytes that it was made from."""
_KEY = "model.data.plugins"

Registration = tuple[str, str, Any]
"""The kind of thing, such as `objective`, its name, and the thing itself."""

script_registrations: list[Registration] = []
_of_plugins: dict[str, list[Registration]] = {}
_in_force: list[str] = []
_being_imported: list[str] = []


def load_plugins(names: Iterable[str] | None) -> None:
    for name in names or ():
        import_plugin(name)


@contextmanager
def plugin_scope() -> Iterator[None]:
    """Begin with no plugin in force, and end with those that were before."""
    earlier = _in_force.copy()
    _in_force.clear()
    try:
        yield
    finally:
        _in_force[:] = earlier


def record_registration(kind: str, name: str, value: Any) -> None:
    entries = _of_plugins[_being_imported[-1]] if _being_imported else script_registrations
    entries[:] = [entry for entry in entries if entry[:2] != (kind, name)]
    entries.append((kind, name, value))


def registrations_in_force() -> Iterator[Registration]:
    """Yield the script's, and then those of the plugins, which win over them."""
    yield from script_registrations
    for plugin in _in_force:
        yield from _of_plugins[plugin]


def full_name(plugin: str) -> str:
    """Return a name for the plugin that holds in every working directory."""
    return str(Path(plugin).expanduser().resolve()) if plugin.endswith(".py") else plugin


def plugin_exists(name: str) -> bool:
    if name.endswith(".py"):
        return Path(name).expanduser().is_file()
    return importlib.util.find_spec(name.partition(".")[0]) is not None


def import_plugin(name: str, key: str = _KEY) -> ModuleType:
    """Import a module by its name, or a `.py` file. A file runs again once it has been edited."""
    plugin = full_name(name)
    _of_plugins.setdefault(plugin, [])
    if plugin not in _in_force:
        _in_force.append(plugin)
    _being_imported.append(plugin)
    try:
        if name.endswith(".py"):
            return _import_file(Path(plugin))
        return importlib.import_module(name)
    except UserError:
        raise
    except Exception as error:  # a user's code
        raise ConfigError(f"{key}: cannot import {name}: {error!r}") from error
    finally:
        _being_imported.pop()


def _import_file(path: Path) -> ModuleType:
    name, source = f"nemo_mm_plugin_{fingerprint(path)}", path.read_bytes()
    if getattr(sys.modules.get(name), SOURCE_ATTRIBUTE, None) != source:
        _of_plugins[str(path)].clear()
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        # Cached bytecode goes by the second of the last edit, and so could hide a quick one.
        exec(compile(source, path, "exec"), vars(module))
        vars(module)[SOURCE_ATTRIBUTE] = source
    return sys.modules[name]


def find_function(name: str, key: str) -> Callable[..., Any]:
    module, _, attribute = name.rpartition(":")
    function = getattr(import_plugin(module, key), attribute, None) if module else None
    if not callable(function):
        raise ConfigError(
            f"{key}={name} names no function. Write module:function or file.py:function."
        )
    return function
