"""The README of a run or an export."""

from importlib.metadata import version
from pathlib import Path

import yaml

from nemo_mm import __version__
from nemo_mm.config.architecture import Architecture
from nemo_mm.config.schema import Config

TRACKER_LINK = "tracker_link.txt"
_METHODS = {
    "sft": "supervised fine-tuning",
    "dpo": "DPO (Rafailov and others, *Direct Preference Optimization: Your Language Model is "
    "Secretly a Reward Model*, 2023, [arXiv:2305.18290](https://arxiv.org/abs/2305.18290))",
    "reward": "a preference loss, as a reward model",
}


def model_card(
    config: Config, architecture: Architecture, step: int | None, usage: str = ""
) -> str:
    """Local files are given by name only. `step` is None for a model that we did not train."""
    model, manager = config.model, config.exp_manager
    bases = list(
        dict.fromkeys(
            origin.source.name for origin in architecture.origins if origin.source.revision
        )
    )
    datasets = [entry.name or Path(entry.path).name for entry in model.data.training_sets()]
    tags = ["nemo_mm", *[model.objective] * bool(step), *["lora"] * bool(architecture.lora)]
    header = {"tags": tags} | ({"base_model": bases} if bases else {})
    link = manager.run_folder / TRACKER_LINK
    libraries = (f"{name} {version(name)}" for name in ("megatron-core", "torch", "transformers"))
    lines = [
        f"# {_code(manager.name) if step else 'A model converted by nemo_mm'}",
        f"Trained for {step} steps by {_METHODS[model.objective]}, on "
        f"{', '.join(map(_code, datasets))}."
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
