"""Settings: Hydra composes them, and typed dataclasses check and carry them."""

from nemo_mm.config.compose import load_config
from nemo_mm.config.schema import Config

__all__ = ["Config", "load_config"]
