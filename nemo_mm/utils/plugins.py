"""Import users' own Python, and remember what each plugin and the script have registered."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from nemo_mm.errors import ConfigError, UserError
from nemo_mm.utils.files import fingerprint
from nemo_mm.utils.user_modules import SOURCE_ATTRIBUTE, is_users, user_code

_KEY = "model.data.plugins"

Registration = tuple[str, str, Any]
"""The kind of thing, such as `objective`, its name, and the thing itself."""

script_registrations: list[Registration] = []
_of_plugins: dict[str, list[Registration]] = {}
_in_force: list[str] = []
_being_imported: list[str] = []
_modules_of: dict[str, list[ModuleType]] = {}
"""Each plugin's module, and those of the user's that came with it or with another plugin."""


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
    """Import a module by its name, or a `.py` file.

    It runs again once it has been edited, or one of the user's modules that it has brought in.
    """
    plugin = full_name(name)
    module_name = f"nemo_mm_plugin_{fingerprint(plugin)}" if name.endswith(".py") else name
    if any(map(_is_edited, _modules_of.get(plugin, ()))):
        _forget(plugin, _modules_of.pop(plugin))
    _of_plugins.setdefault(plugin, [])
    if plugin not in _in_force:
        _in_force.append(plugin)
    if module_name in sys.modules:
        return sys.modules[module_name]
    before = set(sys.modules)
    _being_imported.append(plugin)
    try:
        module = _run(plugin, module_name)
    except BaseException as error:
        # Half a plugin must neither act, nor pass for a whole one the next time.
        _forget(plugin, _new_modules(before, module_name))
        if isinstance(error, UserError) or not isinstance(error, Exception):
            raise
        raise ConfigError(f"{key}: cannot import {name}: {error!r}") from error
    finally:
        _being_imported.pop()
    _remember(plugin, module, _new_modules(before, module_name))
    return module


def _run(plugin: str, name: str) -> ModuleType:
    if not plugin.endswith(".py"):
        return importlib.import_module(name)
    source = Path(plugin).read_bytes()
    module = sys.modules[name] = ModuleType(name)
    vars(module).update({"__file__": plugin, SOURCE_ATTRIBUTE: source})
    # Cached bytecode goes by the second of the last edit, and so could hide a quick one.
    exec(compile(source, plugin, "exec"), vars(module))
    return module


def _new_modules(before: set[str], root: str) -> list[ModuleType]:
    new = ((name, sys.modules[name]) for name in sys.modules.keys() - before)
    return [
        module
        for name, module in new
        if isinstance(module, ModuleType) and is_users(name, vars(module).get("__file__"), root)
    ]


def _remember(plugin: str, module: ModuleType, new: list[ModuleType]) -> None:
    for one in new:
        with suppress(OSError):  # it may lie in a zip file
            vars(one).setdefault(SOURCE_ATTRIBUTE, Path(str(one.__file__)).read_bytes())
    used = [sys.modules[name] for name in user_code(module).files if name in sys.modules]
    _modules_of[plugin] = [one for one in {*new, *used} if SOURCE_ATTRIBUTE in vars(one)]


def _is_edited(module: ModuleType) -> bool:
    with suppress(OSError):
        return bool(Path(str(module.__file__)).read_bytes() != vars(module)[SOURCE_ATTRIBUTE])
    return True


def _forget(plugin: str, modules: list[ModuleType]) -> None:
    _of_plugins[plugin].clear()
    for module in modules:
        if sys.modules.get(module.__name__) is module:
            del sys.modules[module.__name__]
            parent, _, name = module.__name__.rpartition(".")
            if getattr(sys.modules.get(parent), name, None) is module:
                delattr(sys.modules[parent], name)
        if bytecode := vars(module).get("__cached__"):
            with suppress(OSError):
                Path(bytecode).unlink()
    importlib.invalidate_caches()


def find_function(name: str, key: str) -> Callable[..., Any]:
    module, _, attribute = name.rpartition(":")
    function = getattr(import_plugin(module, key), attribute, None) if module else None
    if not callable(function):
        raise ConfigError(
            f"{key}={name} names no function. Write module:function or file.py:function."
        )
    return function
