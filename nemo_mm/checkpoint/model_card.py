"""Write the model card, which is the README of a run or an export."""

from importlib.metadata import version
from pathlib import Path

import yaml

from nemo_mm import __version__
from nemo_mm.config.model_spec import ModelSpec
from nemo_mm.config.schema import Config
from nemo_mm.objectives.base import OBJECTIVES

TRACKER_LINK = "tracker_link.txt"


def model_card(config: Config, spec: ModelSpec, step: int | None, usage: str = "") -> str:
    """Return the card's Markdown, in which local files appear by name only.

    `step` is None for a model that we did not train.
    """
    model, manager = config.model, config.exp_manager
    bases = list(
        dict.fromkeys(origin.source.name for origin in spec.origins if origin.source.revision)
    )
    datasets = [entry.name or Path(entry.path).name for entry in model.data.training_sets()]
    tags = ["nemo_mm"]
    if step:
        tags.append(model.objective)
    if spec.lora:
        tags.append("lora")
    header = {"tags": tags} | ({"base_model": bases} if bases else {})
    objective = OBJECTIVES.get(model.objective)  # its plugin may be absent
    method = (objective and objective.description) or _code(model.objective)
    link = manager.run_folder / TRACKER_LINK
    libraries = (f"{name} {version(name)}" for name in ("megatron-core", "torch", "transformers"))
    lines = [
        f"# {_code(manager.name) if step else 'A model converted by nemo_mm'}",
        f"Trained for {step} steps by {method}, on {', '.join(map(_code, datasets))}."
        if step
        else "",
        f"Built from {', '.join(map(_code, bases))}, whose licences apply." if bases else "",
        f"The run's curves: <{link.read_text()}>" if step and link.exists() else "",
        usage,
        f"Made with nemo_mm {__version__}, {', '.join(libraries)}.",
    ]
    return f"---\n{yaml.safe_dump(header)}---\n\n" + "\n\n".join(filter(None, lines)) + "\n"


def _code(name: str) -> str:
    return f"`{' '.join(name.replace('`', ' ').split())}`"
