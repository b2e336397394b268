"""Turn plain values into dataclasses, with errors that name the key."""

import dataclasses
import math
import os
from collections.abc import Callable, Iterable, Iterator
from difflib import get_close_matches
from functools import cache
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    Literal,
    TypeVar,
    Union,
    cast,
    get_args,
    get_origin,
    get_type_hints,
)

from nemo_mm.errors import ConfigError

T = TypeVar("T")
_MISSING = dataclasses.MISSING


@dataclasses.dataclass(frozen=True)
class Rule:
    """A constraint on a setting's value, with its wording for errors and the manual."""

    wording: str
    holds: Callable[[Any], bool]


PositiveInt = Annotated[int, Rule("a whole number from 1", lambda value: value >= 1)]
NonNegativeInt = Annotated[int, Rule("a whole number from 0", lambda value: value >= 0)]
NonNegativeFloat = Annotated[float, Rule("a number from 0", lambda value: value >= 0)]
PositiveFloat = Annotated[float, Rule("a number above 0", lambda value: value > 0)]
Probability = Annotated[float, Rule("a number from 0 to 1", lambda value: 0 <= value <= 1)]
ProbabilityBelowOne = Annotated[
    float, Rule("a number from 0 to below 1", lambda value: 0 <= value < 1)
]
Text = Annotated[str, Rule("text", lambda value: True)]
"""A string that may be empty. Elsewhere "" means null, as NeVA's files leave paths empty."""

_WORDING = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class _MismatchError(Exception):
    """A value is not of the type that was tried."""


def build(kind: type[T], values: object, key: str = "") -> T:
    """Build the dataclass `kind` from plain values. `key` is its place in the configuration."""
    if not isinstance(values, dict):
        raise ConfigError(f"{key} is a group of settings, but was given {values!r}.")
    hints, arguments = type_hints(cast(type, kind)), {}
    for name, value in values.items():
        path = f"{key}.{name}" if key else str(name)
        if name not in hints:
            raise ConfigError(f"Unknown key {path}.{nearest_key(path, all_keys(kind, key))}")
        if value is None and dataclasses.is_dataclass(hints[name]):
            continue  # an empty section
        try:
            arguments[name] = _convert(hints[name], value, path)
        except _MismatchError:
            raise ConfigError(f"{path} must be {describe(hints[name])}, not {value!r}.") from None
    for option in dataclasses.fields(cast(Any, kind)):
        has_default = option.default is not _MISSING or option.default_factory is not _MISSING
        if option.init and not has_default and option.name not in arguments:
            raise ConfigError(
                f"{key}.{option.name} is missing: give {describe(hints[option.name])}."
            )
    return kind(**arguments)


def check_attributes(settings: Any, key: str = "") -> None:
    """Refuse an attribute that a script has set on a group of settings but that is no setting."""
    names = type_hints(cast(type, type(settings)))
    for name in getattr(settings, "__dict__", names):
        path = f"{key}.{name}" if key else name
        if name not in names:
            raise ConfigError(
                f"Unknown key {path}.{nearest_key(path, all_keys(type(settings), key))}"
            )
        if dataclasses.is_dataclass(value := getattr(settings, name)):
            check_attributes(value, path)


def all_keys(kind: Any, prefix: str = "") -> Iterator[str]:
    """Yield the dotted name of every setting in a dataclass."""
    for name, hint in type_hints(kind).items():
        path = f"{prefix}.{name}" if prefix else name
        yield from all_keys(hint, path) if dataclasses.is_dataclass(hint) else [path]


def namesakes(key: str, known: Iterator[str] | list[str]) -> list[str]:
    """List the known keys that have the same name as `key`, in whichever section."""
    name = key.lower().rpartition(".")[2]
    return [other for other in known if other.lower().rpartition(".")[2] == name]


def nearest_key(key: str, known: Iterator[str] | list[str]) -> str:
    """Return a sentence that offers the same name in another section, else the nearest spelling."""
    keys = list(known)
    same_name = namesakes(key, keys)
    if same_name and "." not in key:  # without a section, none of them is nearer than another
        return f" Did you mean {' or '.join(same_name)}?"
    nearest = get_close_matches(key.lower(), same_name or keys, n=1, cutoff=0)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def describe(hint: Any) -> str:
    """Describe a type hint in words."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return str(arguments[1].wording)
    if origin is Literal:
        return " or ".join(map(str, arguments))
    if origin in (Union, UnionType):
        return " or ".join(map(describe, arguments))
    if origin is list:
        return f"a list (each {describe(arguments[0])})"
    return "null" if hint is NoneType else _WORDING.get(hint, "a group of settings")


@cache
def type_hints(kind: type) -> dict[str, Any]:
    return get_type_hints(kind, include_extras=True)


def _convert(hint: Any, value: Any, key: str) -> Any:
    origin, arguments = get_origin(hint), get_args(hint)
    if hint is Any:
        return value
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if origin in (Union, UnionType):
        return _convert_union(arguments, value, key)
    if origin is Annotated and arguments[1].holds(converted := _convert(arguments[0], value, key)):
        return converted
    if origin is Literal:
        for choice in arguments:
            if str(choice).lower() == str(value).strip().lower():
                return choice
    if origin is list and isinstance(value, list):
        return [_convert(arguments[0], item, f"{key}[{at}]") for at, item in enumerate(value)]
    if origin is dict and isinstance(value, dict):
        return value
    if origin is not None:
        raise _MismatchError
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return build(hint, value, key)
    return _convert_scalar(hint, value)


def _convert_union(options: tuple[Any, ...], value: Any, key: str) -> Any:
    if NoneType in options and (value is None or (value == "" and Text not in options)):
        return None
    if isinstance(value, float) and get_origin(options[0]) is Annotated:
        # 1.0 is a share where 1 is a count, so a float goes to the option made for it.
        options = tuple(sorted(options, key=lambda option: float not in get_args(option)))
    for option in options:
        if dataclasses.is_dataclass(option) and not isinstance(value, dict):
            continue
        try:
            return _convert(option, value, key)
        except _MismatchError:
            continue
    raise _MismatchError


def _convert_scalar(hint: Any, value: Any) -> Any:
    if hint is bool and str(value).lower() in _BOOLEANS:
        return _BOOLEANS[str(value).lower()]
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise _MismatchError
    if hint is str:
        return str(value)
    if hint is int and isinstance(value, int):
        return value
    try:
        number = float(value)  # YAML 1.1 reads 2e-5 as text
    except ValueError:
        raise _MismatchError from None
    if math.isfinite(number) and (hint is float or (hint is int and number.is_integer())):
        return hint(number)
    raise _MismatchError


def check_agreement(key: str, settings: Any, found: Any, names: Iterable[str], origin: str) -> None:
    """Check that each setting in `names` is null or has the pretrained model's value.

    `found` holds the model's values, and `origin` names the model in the error.
    """
    if wrong := [
        name for name in names if getattr(settings, name) not in (None, getattr(found, name))
    ]:
        conflicts = "\n".join(
            f"{key}.{name}={getattr(settings, name)} conflicts with {origin}, which has "
            f"{getattr(found, name)}."
            for name in wrong
        )
        nulls = " ".join(f"{key}.{name}=null" for name in wrong)
        raise ConfigError(f"{conflicts}\nSuch keys follow from that model, so set {nulls}")


def flatten(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield dotted keys with their values. A dataset's group, or an empty one, stays one value."""
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, dict) and value and not key.endswith(("data_path", "val_dataset")):
            yield from flatten(value, f"{key}.")
        else:
            yield key, value


def nest(flat: dict[str, Any]) -> dict[str, Any]:
    """Turn dotted keys into nested dictionaries."""
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        node = tree
        for section in sections:
            node = node.setdefault(section, {})
            if not isinstance(node, dict):
                raise ConfigError(f"{key} is set, but {section} is also given as one value.")
        node[name] = value
    return tree
