"""Draw random initial weights from the seed and the name, so that no parallelism changes them."""

import hashlib
import math

import torch
from torch import Tensor

from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.model_spec import ModelSpec, part_of
from nemo_mm.engine.shards import Shape


def normal(key: str, shape: Shape, seed: int) -> Tensor:
    digest = hashlib.sha256(f"{seed} {key}".encode()).digest()
    return torch.randn(shape, generator=torch.Generator().manual_seed(int.from_bytes(digest[:7])))


def initial_value(key: str, shape: Shape, spec: ModelSpec, settings: ModelConfig) -> Tensor:
    """Return the initial value of the whole tensor, not of one rank's shard."""
    part, decoder = part_of(key), spec.decoder
    if key.endswith("bias") or part == "new_rows":
        return torch.zeros(shape)
    if len(shape) == 1 and key.endswith("weight"):  # a norm
        is_centred = part == "llm" and decoder.has_centred_norms and ".out_norm." not in key
        return torch.full(shape, float(not is_centred))
    return normal(key, shape, settings.seed).mul_(_std(key, shape, decoder.num_layers, settings))


def _std(key: str, shape: Shape, layers: int, settings: ModelConfig) -> float:
    part, lora = part_of(key), settings.peft.lora_tuning
    if part == "adapter":
        method = lora.column_init_method if key.endswith("down") else lora.row_init_method
        return {"xavier": math.sqrt(2 / sum(shape)), "normal": 0.2, "zero": 0.0}[method]
    if part == "llm":  # the residual stream adds up all layers' outputs
        is_output = key.endswith(("linear_proj.weight", "linear_fc2.weight"))
        return settings.init_method_std / math.sqrt(2 * layers if is_output else 1)
    if "position" in key:  # as strong as the patches, or positions are learnt very late
        return 1.0
    return 1 / math.sqrt(math.prod(shape[1:] or shape))
