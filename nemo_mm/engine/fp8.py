"""Keep the scales of FP8's delayed scaling in step with passes that have no gradients."""

from typing import Any


def has_delayed_scales(config: Any) -> bool:
    return bool(config.fp8) and config.fp8_recipe == "delayed"


def update_delayed_scales() -> None:
    """Derive the scales from the largest values seen so far. All ranks of a stage call this.

    Transformer Engine does it by itself only while gradients are on. Until then every scale is 1,
    and values above 448 are clipped.
    """
    from transformer_engine.pytorch.fp8 import FP8GlobalStateManager

    FP8GlobalStateManager.reduce_and_update_fp8_tensors(forward=True)
