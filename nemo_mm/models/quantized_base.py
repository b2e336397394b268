"""Decide which of a frozen language model's weights are quantised, and give them their memory."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from nemo_mm.config.model_spec import ModelSpec, Vocabulary, part_of
from nemo_mm.engine.quantized_weight import QuantizedWeight
from nemo_mm.engine.shards import Placement
from nemo_mm.models.family import PLAIN, family_of
from nemo_mm.models.weight_list import list_weights, split_axis


def quantized_weights(spec: ModelSpec) -> dict[str, bool]:
    """Map the name of each quantised weight to whether it is [inputs, outputs].

    They are the matrices of the language model's layers, experts included. Embeddings, the output
    layer, routers and the encoders are small or sensitive, and stay as they are.
    """
    if not spec.quantization_bit:
        return {}
    listed = list_weights(spec, Vocabulary(size=spec.decoder.vocab_size))
    if spec.family != PLAIN:
        return {
            key: False
            for layer in listed.layers
            for key, shape in layer.items()
            if part_of(key) == "llm" and len(shape) == 2 and split_axis(key) is not None
        }
    family = family_of(spec)
    layers = [name for name in family.linear_layers(spec) if part_of(name) == "llm"]
    fused_experts = [
        key
        for key, shape in listed.all().items()
        if part_of(key) == "llm" and len(shape) == 3 and ".experts." in key
    ]
    linear = {f"{name}.weight": family.is_transposed(spec, name) for name in layers}
    return linear | dict.fromkeys(fused_experts, False)


def allocate_deferred(
    spec: ModelSpec, placements: Mapping[Tensor, Placement], device: torch.device
) -> None:
    """Give memory to what was built under `deferred_matrices`: codes, or else zeros."""
    if not spec.quantization_bit:
        return
    quantized = quantized_weights(spec)
    for parameter, placement in placements.items():
        if not (parameter.is_meta and isinstance(parameter, nn.Parameter)):
            continue
        if placement.key in quantized:
            values: Tensor = QuantizedWeight.empty(
                parameter, placement, spec.quantization_bit, quantized[placement.key], device
            )
        else:
            values = torch.zeros_like(parameter, device=device)
        allocated = nn.Parameter(values, parameter.requires_grad)
        vars(allocated).update(vars(parameter))
        # The parameter stays the same object, so tied weights and `placements` still know it.
        torch.utils.swap_tensors(parameter, allocated)
