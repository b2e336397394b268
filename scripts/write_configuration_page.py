"""Write docs/configuration.md from the dataclasses and their docstrings."""

import ast
import dataclasses
import inspect
import json
import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, get_type_hints

from nemo_mm.config import Config, foreign_keys
from nemo_mm.config.compose import RECIPES, recipe_names
from nemo_mm.config.data_schema import DatasetConfig
from nemo_mm.config.typed import describe

PAGE = Path(__file__).parents[1] / "docs/configuration.md"
INTRODUCTION = """# Configuration

<!-- Written by scripts/write_configuration_page.py. Edit the docstrings, not this file. -->

This page lists every recipe and setting. A command takes one [recipe](#recipes) as `+conf=NAME`,
and then any settings as `key=value`:

```sh
nemo-mm train +conf=demo trainer.max_steps=20 model.optim.lr=1e-3
```

A key's full name is its section's heading and its name, such as `model.optim.lr`. The defaults
below hold where the recipe sets nothing, and a run writes all its values to `RUN/config.yaml`.
`~key` restores a default, and a misspelt key is an error that names the nearest one. In recipes
that join separate parts, `llm=`, `vision_encoder=` and `stage=` replace the language model, the
vision encoder and the stage of training.

| To set | See |
|---|---|
| Steps, epochs, devices and how often to validate | [`trainer`](#trainer) |
| The run's folder, checkpoints and loggers | [`exp_manager`](#exp_manager) |
| The model, the objective, the batch size and parallelism | [`model`](#model) |
| The data, its columns, the template and image sizes | [`model.data`](#modeldata) |
| The learning rate | [`model.optim`](#modeloptim) |
| LoRA | [`model.peft`](#modelpeft) |

`+conf=` also takes your own YAML file, of up to 1 MiB, which may extend a recipe:

```yaml
defaults: [llava_7b_finetune, _self_]
model:
  data:
    data_path: mix.json
```
"""


def docstrings(kind: type) -> dict[str, str]:
    found = {}
    for base in filter(dataclasses.is_dataclass, reversed(kind.__mro__)):
        for item, after in pairwise(ast.parse(inspect.getsource(base)).body[0].body):
            if isinstance(item, ast.AnnAssign) and isinstance(after, ast.Expr):
                found[item.target.id] = " ".join(after.value.value.split())
    return found


def section(kind: Any, prefix: str, title: str = "", only: Any = None) -> Iterator[str]:
    hints = get_type_hints(kind, include_extras=True)
    texts = docstrings(kind)
    defaults = kind()
    groups = {name: hint for name, hint in hints.items() if dataclasses.is_dataclass(hint)}
    if names := only or [name for name in hints if name not in groups]:
        yield f"\n## {title or f'`{prefix[:-1]}`'}\n"
        yield "| Key | Default | Values | Meaning |\n|---|---|---|---|"
    for name in names:
        values = describe(hints[name]).removesuffix(" or null")
        values = re.sub(r"\b(.+) or a list \(each \1\)", r"\1, or a list of these", values)
        yield f"| `{name}` | `{json.dumps(getattr(defaults, name))}` | {values} | {texts[name]} |"
    for name, hint in groups.items():
        yield from section(hint, f"{prefix}{name}.")


def page() -> str:
    lines = [INTRODUCTION, "## Recipes\n\n| Name | What it is |\n|---|---|"]
    for name in recipe_names():
        head = (RECIPES / f"{name}.yaml").read_text().splitlines()
        comment = " ".join(line.removeprefix("# ") for line in head if line.startswith("#"))
        lines.append(f"| `{name}` | {comment.replace('<', '&lt;')} |")
    lines += section(Config, "")
    lines += section(
        DatasetConfig, "", "A group in `data_path` or `val_dataset`", DatasetConfig.__annotations__
    )
    lines.append("\nA group may also set each key from `formatting` to `encoding` for itself.")
    lines.append(
        "\n## Keys that are refused\n\nThese keys of NeVA and TRL ask for features that nemo_mm "
        "lacks. Each may only be null or have the value below.\n\n"
        "| Key | Allowed value | Reason |\n|---|---|---|"
    )
    lines += (
        f"| `{key}` | `{json.dumps(value)}` | {why} |"
        for key, (value, why) in foreign_keys.FIXED.items()
    )
    lines.append(
        "\n## Keys without effect\n\nThese keys tune other tools' machinery, or ask for what "
        "nemo_mm always does. A run accepts them, and lists them in one notice:"
    )
    return "\n".join([*lines, ", ".join(f"`{key}`" for key in foreign_keys.WITHOUT_EFFECT) + ".\n"])


if __name__ == "__main__":
    PAGE.write_text(page())
