"""How each parameter is split, and its name, which is the same on every layout and layer spec."""

import re
from dataclasses import replace

from torch import Tensor

from nemo_mm.engine import workarounds
from nemo_mm.engine.shards import Placement, place
from nemo_mm.models.stage import Stage

EMBEDDING, OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"
# Transformer Engine fuses each norm into the next linear layer. Megatron saves under its names.
_RENAMED = {
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
    "media.": "",
}
_TIED = {OUTPUT: EMBEDDING, "output_layer.row_changes": "embedding.row_changes"}
# The end of a name -> the axis that is split over the tensor ranks.
_AXES = {
    EMBEDDING: 0,
    OUTPUT: 0,
    "linear_qkv.weight": 0,
    "linear_qkv.bias": 0,
    "linear_fc1.weight": 0,
    "linear_fc1.bias": 0,
    "linear_proj.weight": 1,
    "linear_fc2.weight": 1,
}


def part_of(key: str) -> str:
    """`tower`, `projector` or `llm`."""
    first = key.partition(".")[0]
    return first if first in ("tower", "projector") else "llm"


def place_parameters(
    stage: Stage, vocabulary_size: int, tensor_rank: int
) -> dict[Tensor, Placement]:
    config, placements = stage.config, {}
    for name, parameter in stage.named_parameters():
        key = _lasting_name(name, stage)
        is_tied_copy = stage.share_embeddings_and_output_weights and key in _TIED
        key = _TIED[key] if is_tied_copy else key
        axis = next((axis for end, axis in _AXES.items() if key.endswith(end)), None)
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
        number = stage.decoder.layers[int(local[1])].layer_number - 1
        name = f"decoder.layers.{number}.{name[local.end() :]}"
    for ours, lasting in _RENAMED.items():
        name = name.replace(ours, lasting)
    return name
