"""Keep the text of settings as it was typed, where YAML or Hydra would read a number or a flag.

A run named 1.10 is not the run 1.1. So settings are parsed twice, as usual and with every scalar
left as text, and each setting's type says which of the two readings it takes.
"""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from types import UnionType
from typing import Annotated, Any, Union, cast, get_args, get_origin

import yaml
from antlr4 import CommonTokenStream, InputStream
from hydra.core.override_parser.overrides_parser import create_functions
from hydra.core.override_parser.overrides_visitor import HydraOverrideVisitor
from hydra.grammar.gen.OverrideLexer import OverrideLexer
from hydra.grammar.gen.OverrideParser import OverrideParser
from omegaconf import _utils as omegaconf_utils

from nemo_mm.config.schema import Config
from nemo_mm.config.typed import Text, type_hints
from nemo_mm.utils.patching import Patches


def with_typed_text(key: str, value: Any, spelt: Any) -> Any:
    """Return the value of a setting, with `spelt` in each place where the setting takes text."""
    return _merge(_hint(key), value, spelt)


def takes_only_text(key: str) -> bool:
    return _hint(key) in (str, str | None, Text, Text | None)


def _hint(key: str) -> Any:
    """Return a setting's type, or None for a key that the schema lacks."""
    hint: Any = Config
    for name in key.split("."):
        hint = _hints_of(hint).get(name)
    return hint


def _hints_of(hint: Any) -> dict[str, Any]:
    return type_hints(cast(type, hint)) if dataclasses.is_dataclass(hint) else {}


def _merge(hint: Any, value: Any, spelt: Any) -> Any:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        for option in arguments:
            value = _merge(option, value, spelt)
        return value
    if isinstance(value, list) and isinstance(spelt, list):
        of_items = arguments[0] if origin is list else None
        return [_merge(of_items, *both) for both in zip(value, spelt, strict=True)]
    if dataclasses.is_dataclass(hint) and isinstance(value, dict) and isinstance(spelt, dict):
        hints = _hints_of(hint)
        return {name: _merge(hints.get(name), value[name], spelt.get(name)) for name in value}
    if not (isinstance(value, int | float) and isinstance(spelt, str)):
        return value
    if spelt.count(":") > 1:  # YAML 1.1 reads a time such as 10:00:00 as a number in base 60
        return spelt
    if origin is Annotated:
        return spelt if arguments[0] is str and arguments[1].holds(spelt) else value
    return spelt if hint is str else value


class _TextVisitor(HydraOverrideVisitor):
    def visitPrimitive(self, ctx: Any) -> Any:
        value = super().visitPrimitive(ctx)
        return ctx.getText().strip() if isinstance(value, int | float) else value

    def visitFunction(self, ctx: Any) -> Any:
        return HydraOverrideVisitor(self.functions).visitFunction(ctx)


def spelt_override(text: str) -> Any:
    """Parse a value that Hydra's grammar accepts, and leave its numbers and flags as text."""
    parser = OverrideParser(CommonTokenStream(OverrideLexer(InputStream(f"key={text}"))))
    return _TextVisitor(create_functions()).visit(parser.override()).value()


@contextmanager
def yaml_scalars_as_text() -> Iterator[None]:
    """Make OmegaConf leave numbers and flags as text, in files that Hydra includes too."""
    loader = omegaconf_utils.get_yaml_loader()
    for kind in ("int", "float", "bool"):
        loader.add_constructor(f"tag:yaml.org,2002:{kind}", yaml.SafeLoader.construct_scalar)
    with Patches() as patches:
        patches.set(omegaconf_utils, "get_yaml_loader", lambda: loader)
        yield
