"""Import users' own Python: plugins, and the hook before tokenising."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from nemo_mm.errors import ConfigError, UserError
from nemo_mm.utils.files import fingerprint

_KEY = "model.data.plugins"
_being_imported: list[str] = []


def load_plugins(names: Iterable[str] | None) -> None:
    for name in names or ():
        import_plugin(name)


def full_name(plugin: str) -> str:
    """Return a name for the plugin that holds in every working directory."""
    return str(Path(plugin).expanduser().resolve()) if plugin.endswith(".py") else plugin


def plugin_exists(name: str) -> bool:
    if name.endswith(".py"):
        return Path(name).expanduser().is_file()
    return importlib.util.find_spec(name.partition(".")[0]) is not None


def plugin_being_imported() -> str | None:
    return _being_imported[0] if _being_imported else None


def import_plugin(name: str, key: str = _KEY) -> ModuleType:
    """Import a module by its name, or a `.py` file. A file runs again once it has been edited."""
    _being_imported.append(full_name(name))
    try:
        if name.endswith(".py"):
            return _import_file(Path(full_name(name)))
        return importlib.import_module(name)
    except UserError:
        raise
    except Exception as error:  # a user's code
        raise ConfigError(f"{key}: cannot import {name}: {error!r}") from error
    finally:
        _being_imported.pop()


def _import_file(path: Path) -> ModuleType:
    name, source = f"nemo_mm_plugin_{fingerprint(path)}", path.read_bytes()
    if getattr(sys.modules.get(name), "_nemo_mm_source", None) != source:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        # Cached bytecode goes by the second of the last edit, and so could hide a quick one.
        exec(compile(source, path, "exec"), vars(module))
        vars(module)["_nemo_mm_source"] = source
    return sys.modules[name]


def find_function(name: str, key: str) -> Callable[..., Any]:
    module, _, attribute = name.rpartition(":")
    function = getattr(import_plugin(module, key), attribute, None) if module else None
    if not callable(function):
        raise ConfigError(
            f"{key}={name} names no function. Write module:function or file.py:function."
        )
    return function
