"""The settings of LoRA, under `model.peft`."""

from dataclasses import dataclass, field
from typing import Literal

from nemo_mm.config.typed import PositiveFloat, PositiveInt, ProbabilityBelowOne


@dataclass(kw_only=True, slots=True)
class LoraConfig:
    adapter_dim: PositiveInt = 32
    """The LoRA rank."""
    alpha: PositiveFloat | None = None
    """LoRA's alpha: an adapter's output is scaled by `alpha / adapter_dim`. Null is the rank, which
    gives the scale 1."""
    adapter_dropout: ProbabilityBelowOne = 0.0
    """Dropout on an adapter's input."""
    target_modules: list[str] = field(default_factory=lambda: ["attention_qkv"])
    """The linear layers that get an adapter: `all`, `attention`, `mlp`, `attention_qkv`,
    `attention_dense`, `mlp_fc1` or `mlp_fc2`; PEFT's names, such as `q_proj` or `all-linear`; and
    `tower`, `tower.NAME` or `projector`."""
    layer_selection: list[PositiveInt] | None = None
    """The decoder layers that get adapters, counted from 1. Null is all."""
    column_init_method: Literal["xavier", "normal", "zero"] = "xavier"
    """How an adapter's down matrix (LoRA's A) is initialised."""
    row_init_method: Literal["zero", "xavier", "normal"] = "zero"
    """How an adapter's up matrix (LoRA's B) is initialised."""


@dataclass(kw_only=True, slots=True)
class PeftConfig:
    peft_scheme: Literal["lora"] | None = None
    """`lora` freezes the language model and trains LoRA adapters. Null uses no adapters."""
    restore_from_path: str | None = None
    """Adapters and a projector to start from: a run, any PEFT adapter or a `.nemo` file."""
    quantization_bit: Literal[4, 8] | None = None
    """Hold the frozen language model's linear layers in 4 bits (NF4, as in QLoRA; needs the
    `bitsandbytes` extra) or in 8."""
    lora_tuning: LoraConfig = field(default_factory=LoraConfig)
