"""Users' own Python: converters, templates and the hook before tokenising."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from nemo_mm.errors import ConfigError, UserError
from nemo_mm.files import fingerprint


def import_plugin(name: str, key: str = "model.data.plugins") -> ModuleType:
    """Import a module's name or a `.py` file, once."""
    try:
        if not name.endswith(".py"):
            return importlib.import_module(name)
        path = Path(name).expanduser().resolve()
        module_name = f"nemo_mm_plugin_{fingerprint(path)}"
        if module_name not in sys.modules:
            spec = importlib.util.spec_from_file_location(module_name, path)
            assert spec and spec.loader and path.stat()
            module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        return sys.modules[module_name]
    except UserError:
        raise
    except Exception as error:  # a user's code
        raise ConfigError(f"{key}: cannot import {name}: {error!r}") from error


def find_function(name: str, key: str) -> Callable[..., Any]:
    module, _, attribute = name.rpartition(":")
    function = getattr(import_plugin(module, key), attribute, None) if module else None
    if not callable(function):
        raise ConfigError(
            f"{key}={name} names no function. Write module:function or file.py:function."
        )
    return function


def code_identity(value: Any, depth: int = 0) -> Any:
    """For a cache's key: a callable's code, the file it stands in, and the values it holds."""
    if depth > 6 or value is None or isinstance(value, str | int | float | bytes):
        return value if depth <= 6 else None
    inner = partial(code_identity, depth=depth + 1)
    if isinstance(value, dict):
        return sorted([repr(key), repr(inner(item))] for key, item in value.items())
    if isinstance(value, set | frozenset):
        return sorted(repr(inner(item)) for item in value)
    if isinstance(value, list | tuple):
        return [inner(item) for item in value]
    if isinstance(value, CodeType):
        return [value.co_code.hex(), value.co_names, inner(value.co_consts)]
    if isinstance(value, partial):
        return inner([value.func, value.args, value.keywords])
    if inspect.ismethod(value):
        return inner([value.__func__, value.__self__])
    if inspect.isfunction(value):
        held = inspect.getclosurevars(value)
        plain = {k: v for k, v in held.globals.items() if isinstance(v, str | int | float)}
        return [
            _source_file(value),
            inner([value.__code__, value.__defaults__, held.nonlocals, plain]),
        ]
    if hasattr(value, "backend_tokenizer"):
        return fingerprint(value.backend_tokenizer.to_str())
    if isinstance(value, type | ModuleType) or inspect.isbuiltin(value):
        return [value.__name__, _source_file(value)]
    state = inner(vars(value)) if hasattr(value, "__dict__") else repr(value)
    return [type(value).__qualname__, _source_file(type(value)), state]


def _source_file(value: Any) -> str | None:
    with suppress(TypeError, OSError):
        return fingerprint(Path(inspect.getfile(value)).read_bytes())
    return None
