"""Tables of named things, such as objectives, to which users' code can add."""

import importlib
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Generic, TypeVar

from nemo_mm.errors import ConfigError, suggest
from nemo_mm.utils import plugins
from nemo_mm.utils.console import quoted

T = TypeVar("T")


class Registry(Mapping[str, T], Generic[T]):
    """Holds the built-in entries and users' own. A user's entry replaces any of the same name.

    A script's entries last. A plugin's count only in the calls whose settings name that plugin.
    """

    def __init__(self, kind: str, built_in: Callable[[], Mapping[str, T]]) -> None:
        """`kind` names this table among the others, such as `objective`."""
        self._find_built_in = built_in
        self._kind = kind

    @cached_property
    def built_in(self) -> Mapping[str, T]:
        return self._find_built_in()

    @property
    def registered(self) -> dict[str, T]:
        """Return users' entries that are in force, the latest last."""
        entries: dict[str, T] = {}
        for kind, name, value in plugins.registrations_in_force():
            if kind == self._kind:
                entries.pop(name, None)
                entries[name] = value
        return entries

    def register(self, name: str, value: T) -> None:
        plugins.record_registration(self._kind, name, value)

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
        registered = self.registered
        return registered[name] if name in registered else self.built_in[name]

    def __iter__(self) -> Iterator[str]:
        return iter({**self.built_in, **self.registered})

    def __len__(self) -> int:
        return len({**self.built_in, **self.registered})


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
            f"{function} takes a subclass of nemo_mm.{base.__name__}, not {quoted(value)}. Pass "
            "the class itself, without calling it."
        )
