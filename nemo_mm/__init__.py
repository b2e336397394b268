"""Train vision-language models on Megatron-Core."""

import importlib
from typing import TYPE_CHECKING, Any

from nemo_mm import errors as errors

__version__ = "0.1.0"

# Each name is imported at its first use, so that importing the package imports no torch.
_HOMES = {
    "api": ("train", "load", "Run", "Model"),
    "training.callback": ("Callback", "register_callback"),
    "rewards.names": ("register_reward",),
    "objectives.base": ("Objective", "ReferenceOptions", "register_objective"),
    "models.family": ("ModelFamily", "register_family"),
    "models.families.llava": ("LlavaFamily",),
    "data.sources.base": ("DataSource", "DataShard", "register_source"),
}
__all__ = [
    "Callback",
    "DataShard",
    "DataSource",
    "LlavaFamily",
    "Model",
    "ModelFamily",
    "Objective",
    "ReferenceOptions",
    "Run",
    "load",
    "register_callback",
    "register_family",
    "register_objective",
    "register_reward",
    "register_source",
    "train",
]

if TYPE_CHECKING:
    from nemo_mm.api import Model, Run, load, train
    from nemo_mm.data.sources.base import DataShard, DataSource, register_source
    from nemo_mm.models.families.llava import LlavaFamily
    from nemo_mm.models.family import ModelFamily, register_family
    from nemo_mm.objectives.base import Objective, ReferenceOptions, register_objective
    from nemo_mm.rewards.names import register_reward
    from nemo_mm.training.callback import Callback, register_callback


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *__all__]
