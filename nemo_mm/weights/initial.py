"""Random initial weights. They follow from the seed and the name, so no layout changes them."""

import hashlib
import math

import torch
from torch import Tensor

from nemo_mm.config.decoder_shape import DecoderShape
from nemo_mm.engine.shards import Shape


def normal(key: str, shape: Shape, seed: int) -> Tensor:
    digest = hashlib.sha256(f"{seed} {key}".encode()).digest()
    return torch.randn(shape, generator=torch.Generator().manual_seed(int.from_bytes(digest[:7])))


def initial_value(key: str, shape: Shape, decoder: DecoderShape, std: float, seed: int) -> Tensor:
    """The whole tensor."""
    in_decoder = not key.startswith(("tower.", "projector."))
    if key.endswith(("bias", "row_changes")):
        return torch.zeros(shape)
    if len(shape) == 1 and key.endswith("weight"):  # a norm
        return torch.full(shape, float(not (in_decoder and decoder.normalization == "layernorm1p")))
    if "position_embedding" in key:  # as strong as the patches, or places are learnt very late
        std = 1.0
    elif not in_decoder:
        std = 1 / math.sqrt(math.prod(shape[1:] or shape))
    elif key.endswith(("linear_proj.weight", "linear_fc2.weight")):
        std /= math.sqrt(2 * decoder.num_layers)  # the residual stream adds them all up
    return normal(key, shape, seed).mul_(std)
