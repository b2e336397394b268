"""Write docs/configuration.md from the dataclasses and their docstrings."""

import ast
import dataclasses
import inspect
import json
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

`+conf=` takes a recipe's name or your own YAML file, and `key=value` overrides any setting.
`~key` restores a default. `llm=`, `vision_encoder=` and `stage=` replace one group of a recipe.
A misspelt key is an error that names the nearest one. Your file (up to 1 MiB) may extend a recipe:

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
    lines.append("\n## Keys that are refused\n\n| Key | Unless it is | Reason |\n|---|---|---|")
    lines += (
        f"| `{key}` | `{json.dumps(value)}` | {why} |"
        for key, (value, why) in foreign_keys.FIXED.items()
    )
    lines.append("\n## Keys without effect\n\nThese are accepted with one notice:")
    return "\n".join([*lines, ", ".join(f"`{key}`" for key in foreign_keys.WITHOUT_EFFECT) + ".\n"])


if __name__ == "__main__":
    PAGE.write_text(page())
