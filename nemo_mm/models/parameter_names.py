"""How each parameter is split, and its name, which is the same on every layout and layer spec."""

import re
from dataclasses import replace

from torch import Tensor

from nemo_mm.config.weight_list import EMBEDDING, OUTPUT, split_axis
from nemo_mm.engine import workarounds
from nemo_mm.engine.shards import Placement, place
from nemo_mm.models.stage import Stage

# Transformer Engine fuses each norm into the next linear layer. Megatron saves under its names.
_RENAMED = {
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
    "media.": "",
}
_TIED = {OUTPUT: EMBEDDING, "output_layer.row_changes": "embedding.row_changes"}


def place_parameters(
    stage: Stage, vocabulary_size: int, tensor_rank: int
) -> dict[Tensor, Placement]:
    config, placements = stage.config, {}
    for name, parameter in stage.named_parameters():
        key = _lasting_name(name, stage)
        is_tied_copy = stage.share_embeddings_and_output_weights and key in _TIED
        key = _TIED[key] if is_tied_copy else key
        axis = split_axis(key)
        if axis is not None:
            workarounds.mark_as_split(parameter, axis)
        is_gated = axis == 0 and ".linear_fc1." in key and config.gated_linear_unit
        placement = place(
            *(key, tuple(parameter.shape), axis, tensor_rank, config.tensor_model_parallel_size),
            stacked=2 if is_gated else 1,
            limit=vocabulary_size if key in (EMBEDDING, OUTPUT) else None,
        )
        placements[parameter] = replace(placement, is_copy=placement.is_copy or is_tied_copy)
    return placements


def _lasting_name(name: str, stage: Stage) -> str:
    if local := re.match(r"decoder\.layers\.(\d+)\.", name):
        layer = stage.decoder.layers[int(local[1])]
        name = f"decoder.layers.{layer.layer_number - 1}.{name[local.end() :]}"
        if expert := re.search(r"local_experts\.(\d+)", name):
            name = name.replace(expert[0], str(layer.mlp.local_expert_indices[int(expert[1])]))
    for ours, lasting in _RENAMED.items():
        name = name.replace(ours, lasting)
    return name
