"""What users may rely on. A line of `public.txt` is a promise, so lines are only ever added."""

import argparse
import importlib
import inspect
import json
import re
from dataclasses import asdict

from nemo_mm.cli import build_parser
from nemo_mm.config import Config, foreign_keys
from nemo_mm.config.compose import RECIPES
from nemo_mm.config.typed import flatten
from nemo_mm.data.text.templates import TEMPLATES
from tests.support.commands import ROOT
from tests.support.samples import GOLDEN

MODULES = ("", ".cli", ".config", ".data", ".errors", ".objectives")
# Classes to derive from, or that a call returns. Their methods are promised too.
WITH_METHODS = ("Callback", "DataSource", "Model", "ModelFamily", "Objective")


def python_names():
    for module in (importlib.import_module(f"nemo_mm{name}") for name in MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            yield path
            yield from [] if name.endswith("Error") else parameters_of(value, path)
            for method, function in vars(value).items() if name in WITH_METHODS else []:
                if not method.startswith("_"):
                    yield f"{path}.{method}"
                if not method.startswith("_") and inspect.isfunction(function):
                    yield from parameters_of(function, f"{path}.{method}")


def parameters_of(function, path):
    for at, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = f"{at}: " if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else ""
        shown = str(parameter.replace(annotation=parameter.empty))
        yield f"{path}({place}{re.sub('<.*>', '...', shown)})"


def command_lines(parser, words):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield from command_lines(inner, f"{words} {name}")
        else:
            yield from (f"{words} {option}" for option in action.option_strings or [action.metavar])


def public_surface():
    yield from python_names()
    yield from command_lines(build_parser(), "nemo-mm")
    yield from (f"{key}={json.dumps(value)}" for key, value in flatten(asdict(Config())))
    yield from (
        f"accepted {key}"
        for key in (*foreign_keys.WITHOUT_EFFECT, *foreign_keys.FIXED, *foreign_keys.COPIES)
    )
    yield from (f"conf/{path.relative_to(RECIPES)}" for path in sorted(RECIPES.rglob("*.yaml")))
    yield from (f"template {name}" for name in TEMPLATES)


def test_the_public_surface_is_the_listed_one():
    surface, listed = set(public_surface()), set((GOLDEN / "public.txt").read_text().splitlines())
    assert surface - listed == set()
    # A key that was only accepted may become a real one, and a pinned default may become `auto`.
    keys = dict(flatten(asdict(Config())))
    kept = {f"accepted {key}" for key in keys}
    kept |= {line for line in listed if keys.get(line.partition("=")[0]) == "auto"}
    assert listed - surface - kept == set()


def test_every_public_name_is_in_the_manual():
    page = "".join((ROOT / f"docs/{name}.md").read_text() for name in ("api", "plugins"))
    assert [
        name for name in python_names() if "(" not in name and name.rpartition(".")[2] not in page
    ] == []
