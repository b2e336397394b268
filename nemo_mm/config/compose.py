"""Compose a recipe and command-line overrides into a checked `Config`."""

import json
import logging
import math
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from nemo_mm.config import energon_keys, foreign_keys
from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.schema import Config
from nemo_mm.config.spelling import (
    spelt_override,
    takes_only_text,
    with_typed_text,
    yaml_scalars_as_text,
)
from nemo_mm.config.typed import all_keys, build, flatten, nearest_key, nest
from nemo_mm.errors import ConfigError, first_line, suggest

log = logging.getLogger(__name__)

_PACKAGE = Path(__file__).parents[1]
# The wheel carries the folder inside the package; a checkout has it beside.
RECIPES = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
_MAX_FILE_BYTES = 1 << 20
_USER_FILE = "_user_file_"
# Under these keys, users choose the names.
_MAPPINGS = ("model.objective_options", "model.data.chat_template_kwargs")
_KEYS = list(all_keys(Config))
_SECTIONS = {key[:at] for key in _KEYS for at, letter in enumerate(key) if letter == "."}

OmegaConf.register_new_resolver("multiply", lambda *factors: math.prod(factors), replace=True)


def recipe_names() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.yaml"))


def load_config(overrides: Sequence[str], base: Config | None = None) -> Config:
    """Compose `+conf=RECIPE_OR_FILE`, group choices such as `llm=smollm2_135m`, and `key=value`."""
    settings = dict(map(_split, overrides))
    recipe = _name(settings.pop("conf", None))
    groups = {key: _name(settings.pop(key)) for key in list(settings) if (RECIPES / key).is_dir()}
    try:
        given = dict(_recipe(recipe, groups))
        values = _flat(asdict(base or Config())) | given
        for key, text in settings.items():
            if text is None:
                defaults = _defaults_under(key)
                values, given = _without(values, key) | defaults, _without(given, key)
            else:
                given |= _flat({key: _override(key, text)})
                values |= given
        if "${" in str(values) or "???" in values.values():
            resolved = OmegaConf.to_container(
                OmegaConf.create(nest(values)), resolve=True, throw_on_missing=True
            )
            values = _flat(resolved)
    except (HydraException, OmegaConfBaseException) as error:
        place = getattr(error, "full_key", None) or recipe or "the overrides"
        raise ConfigError(f"Cannot compose {place}: {first_line(error)}") from error
    config = build(Config, nest(_resolve_foreign_keys(values)))
    _keep_from_planner(config.model, given)
    return config


def _flat(tree: Any) -> dict[str, Any]:
    """Flatten settings. An empty section sets nothing, but any other `{}` is left to be judged."""
    return {
        key: value
        for key, value in flatten(tree)
        if value != {} or not (key in _SECTIONS or key in _MAPPINGS or foreign_keys.is_known(key))
    }


def _without(flat: dict[str, Any], key: str) -> dict[str, Any]:
    """Drop a key, or all the keys of a section."""
    return {name: value for name, value in flat.items() if not f"{name}.".startswith(f"{key}.")}


def _keep_from_planner(model: ModelConfig, given: Collection[str]) -> None:
    """Keep the planner from changing keys that were given, even those given at their default."""
    planned = model.planned_keys()
    left = [key for key in planned if f"model.{key}" not in given]
    if model.parallel_layout == "auto" and left != planned:
        model.parallel_layout = left


def _split(override: str) -> tuple[str, str | None]:
    """Split an override into key and value. The value is None for `~key`.

    Every key may be set, so `+` and `++` change nothing.
    """
    key, equals, text = override.partition("=")
    if key.startswith("~"):
        return key[1:], None
    if not equals or not key.lstrip("+"):
        raise ConfigError(f"Cannot read the argument {override!r}. Settings look like key=value.")
    return key.lstrip("+"), text


def _name(text: str | None) -> str | None:
    """Return a recipe's or group's name without Hydra's quotes, and never as a number or a list."""
    return str(_parse(text)[0]) if text and text[0] in "'\"" else text


def _defaults_under(key: str) -> dict[str, Any]:
    defaults = {
        name: value for name, value in flatten(asdict(Config())) if f"{name}.".startswith(f"{key}.")
    }
    return defaults if defaults or key.startswith(_MAPPINGS) else {key: None}


def _override(key: str, text: str) -> Any:
    value, spelt = _parse(text)
    # A setting that takes nothing but text may look like a list, as the prompt [INST] does.
    if isinstance(value, list | dict) and takes_only_text(key):
        return text
    return with_typed_text(key, value, spelt)


@lru_cache(maxsize=1024)
def _parse(text: str) -> tuple[Any, Any]:
    """Parse a value by Hydra's grammar, and once more with its numbers and flags as text.

    A path that the grammar would refuse or read as a sweep stays text.
    """
    try:
        override = OverridesParser.create().parse_override(f"key={text}")
    except HydraException:
        if text.startswith("[") and text.endswith("]"):
            return [item.strip(" '\"") for item in text[1:-1].split(",")], None
        return text, None
    if override.is_sweep_override():
        return text, None
    return override.value(), spelt_override(text)


def _recipe(recipe: str | None, groups: dict[str, str | None]) -> dict[str, Any]:
    """Compose a recipe. The built-in ones are cached, as Hydra is slow and they do not change."""
    choices = tuple(groups.items())
    if recipe is None or recipe in recipe_names():
        return _compose(recipe, choices)
    values = _compose.__wrapped__(recipe, choices)
    with yaml_scalars_as_text():
        spelt = _compose.__wrapped__(recipe, choices)
    return {key: with_typed_text(key, value, spelt.get(key)) for key, value in values.items()}


@lru_cache
def _compose(recipe: str | None, groups: tuple[tuple[str, str | None], ...]) -> dict[str, Any]:
    name, search = recipe, []
    if recipe is not None and recipe not in recipe_names():
        path = Path(recipe).expanduser()
        ConfigStore.instance().store(name=_USER_FILE, node=_read_user_file(path))
        name = _USER_FILE
        folder = QuotedString(f"file://{path.resolve().parent}", Quote.single)
        search = [f"hydra.searchpath=[{folder.with_quotes()}]"]
    with _own_hydra(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Defaults list is missing `_self_`")
        chosen = (
            compose(name, search, return_hydra_config=True).hydra.runtime.choices if groups else {}
        )
        choices = [_group_choice(group, choice, group in chosen) for group, choice in groups]
        return _flat(OmegaConf.to_container(compose(name, search + choices)))


@contextmanager
def _own_hydra() -> Iterator[None]:
    """Hydra allows one instance, and the user's script may have started it with `@hydra.main`."""
    earlier = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with initialize_config_dir(str(RECIPES), version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = earlier


def _group_choice(group: str, choice: str | None, replaces: bool) -> str:
    options = sorted(path.stem for path in (RECIPES / group).glob("*.yaml"))
    if choice is None:
        return f"~{group}"
    if choice not in options:
        ours = foreign_keys.RENAMED.get(group)
        hint = f" What other tools call `{group}` is {ours} here." if ours else ""
        raise ConfigError(f"{group}={choice} is unknown. Choices: {', '.join(options)}.{hint}")
    return f"{group}={choice}" if replaces else f"+{group}={choice}"


def _read_user_file(path: Path) -> DictConfig:
    if not path.is_file():
        names = recipe_names()
        raise ConfigError(
            f"+conf={path} is neither a file nor a recipe.{suggest(str(path), names)} "
            f"Recipes: {', '.join(names)}."
        )
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise ConfigError(f"{path} is over 1 MiB, too large for settings. Is it a data file?")
    content = path.read_bytes()
    try:
        tree = OmegaConf.create(content.decode(json.detect_encoding(content)))
    except UnicodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    except (yaml.YAMLError, RecursionError, OSError, AssertionError) as error:
        cause = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise ConfigError(f"{path} is not valid YAML: {cause}") from error
    if not isinstance(tree, DictConfig) or not tree:
        raise ConfigError(f"{path} holds no settings. Expected keys such as `model:`.")
    return OmegaConf.create(_without_empty_sections(tree))


def _without_empty_sections(tree: DictConfig) -> dict[str, Any]:
    flat = flatten(OmegaConf.to_container(tree))
    return nest({key: value for key, value in flat if value is not None or key not in _SECTIONS})


def _resolve_foreign_keys(flat: dict[str, Any]) -> dict[str, Any]:
    """Resolve every key that is not in the schema, and return the keys that are."""
    energon_keys.translate(flat)
    for copy, original in foreign_keys.COPIES.items():
        value = flat.pop(copy, None)
        if flat.get(original) is None:
            flat[original] = value
        elif value is not None and str(value) != str(flat[original]):
            raise ConfigError(
                f"{copy}={value} conflicts with {original}={flat[original]}. Set only the second."
            )
    named = flat
    for mapping in _MAPPINGS:
        if flat.get(mapping) is None:  # it would stand in the way of the keys under it
            flat.pop(mapping, None)
        named = _without(named, mapping)
    foreign = [key for key in named if key not in _KEYS and key not in _SECTIONS]
    if isinstance(flat.get("model"), str):  # our section, but ms-swift's name for the weights
        foreign.insert(0, "model")
    for key in foreign:
        if not foreign_keys.is_ignored(key, flat.pop(key)):
            known = [*_KEYS, *foreign_keys.FIXED, *foreign_keys.WITHOUT_EFFECT]
            raise ConfigError(f"Unknown key {key}.{nearest_key(key, known)}")
    if idle := [key for key in foreign if key not in foreign_keys.FIXED]:
        log.warning("These keys have no effect here: %s.", ", ".join(idle))
    return flat
