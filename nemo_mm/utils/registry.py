"""Tables of named things, such as objectives, to which users' code can add."""

import importlib
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

from nemo_mm.errors import ConfigError, suggest
from nemo_mm.utils.plugins import plugin_being_imported

T = TypeVar("T")


class Registration(NamedTuple):
    value: Any
    plugin: str | None
    """The plugin that made it while it was imported, or None for a script or a notebook."""


class Registry(Mapping[str, T], Generic[T]):
    """Holds the built-in entries and users' own. A user's entry replaces any of the same name."""

    def __init__(self, address: str, built_in: Callable[[], Mapping[str, T]]) -> None:
        """`address` is `module:name` of this object, by which another process finds its own."""
        self._find_built_in = built_in
        self.registered: dict[str, Registration] = {}
        _REGISTRIES[address] = self

    @cached_property
    def built_in(self) -> Mapping[str, T]:
        return self._find_built_in()

    def register(self, name: str, value: T) -> None:
        self.registered.pop(name, None)  # so that the order is that of the latest registrations
        self.registered[name] = Registration(value, plugin_being_imported())

    def look_up(self, name: str, key: str) -> T:
        """Return the entry that the setting `key` names."""
        if name not in self:
            raise ConfigError(
                f"{key}={name} is unknown.{suggest(name, self)} Choices: "
                f"{', '.join(sorted(self))}. For one of your own, name the file that registers it "
                "in model.data.plugins."
            )
        return self[name]

    def __getitem__(self, name: str) -> T:
        return self.registered[name].value if name in self.registered else self.built_in[name]

    def __iter__(self) -> Iterator[str]:
        return iter({**self.built_in, **self.registered})

    def __len__(self) -> int:
        return len({**self.built_in, **self.registered})


_REGISTRIES: dict[str, Registry[Any]] = {}


def subclasses_in(package: str, base: type[T]) -> Iterator[type[T]]:
    """Yield the subclasses that a package's modules define, so that a new file needs no listing."""
    for entry in pkgutil.iter_modules(importlib.import_module(package).__path__):
        module = importlib.import_module(f"{package}.{entry.name}")
        for value in vars(module).values():
            is_defined_here = isinstance(value, type) and value.__module__ == module.__name__
            if is_defined_here and issubclass(value, base) and value is not base:
                yield value


def check_subclass(value: object, base: type, function: str) -> None:
    if not (isinstance(value, type) and issubclass(value, base)):
        raise ConfigError(
            f"{function} takes a subclass of nemo_mm.{base.__name__}, not {value!r:.80}. Pass the "
            "class itself, without calling it."
        )


def script_registrations() -> list[tuple[str, str, Any]]:
    """List what this process has registered outside plugins, to hand it to the ranks it starts."""
    return [
        (address, name, entry.value)
        for address, registry in _REGISTRIES.items()
        for name, entry in registry.registered.items()
        if entry.plugin is None
    ]


def repeat_registrations(registrations: list[tuple[str, str, Any]]) -> None:
    for address, name, value in registrations:
        pkgutil.resolve_name(address).register(name, value)
