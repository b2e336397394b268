"""Give each parameter its split, and a name that no parallelism or layer spec changes."""

import re
from dataclasses import replace

from torch import Tensor

from nemo_mm.engine.shards import Placement, place, stack
from nemo_mm.models.vlm import VlmStage
from nemo_mm.models.weight_list import EMBEDDING, OUTPUT, split_axis

# Transformer Engine fuses each norm into the next linear layer. Megatron saves under its names.
_RENAMED = {
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
    "media.vision.": "",
    "media.audio.": "",
}
_TIED = {OUTPUT: EMBEDDING, "output_layer.row_changes": "embedding.row_changes"}


def place_parameters(
    stage: VlmStage, vocabulary_size: int, tp_rank: int
) -> dict[Tensor, Placement]:
    """Return where each of the stage's parameters lies in the whole model's weights."""
    config, placements = stage.config, {}
    for name, parameter in stage.named_parameters():
        key, *more = _stored_names(name, stage)
        is_tied_copy = stage.share_embeddings_and_output_weights and key in _TIED
        key = _TIED[key] if is_tied_copy else key
        axis, shape = split_axis(key), (len(parameter) // (1 + len(more)), *parameter.shape[1:])
        is_gated = axis == 0 and ".linear_fc1." in key and config.gated_linear_unit
        placement = place(
            *(key, shape, axis, tp_rank, config.tensor_model_parallel_size),
            stacked=2 if is_gated else 1,
            limit=vocabulary_size if key in (EMBEDDING, OUTPUT) else None,
        )
        placement = stack(placement, [key, *more])
        placements[parameter] = replace(placement, is_copy=placement.is_copy or is_tied_copy)
    return placements


def _stored_names(name: str, stage: VlmStage) -> list[str]:
    """Return the names of the weights in a parameter. Only stacked experts have several."""
    for ours, stored in _RENAMED.items():
        name = name.replace(ours, stored)
    if not (local := re.fullmatch(r"decoder\.layers\.(\d+)\.(.*)", name)):
        return [name]
    layer = stage.decoder.layers[int(local[1])]
    inner = [local[2]]
    if local[2].startswith("mlp.experts."):
        inner = _expert_names(local[2], layer.mlp.local_expert_indices)
    return [f"decoder.layers.{layer.layer_number - 1}.{name}" for name in inner]


def _expert_names(name: str, experts: list[int]) -> list[str]:
    """Number the experts as the whole model does. `experts` has the numbers of this rank's."""
    name = name.removeprefix("mlp.experts.")
    if sequential := re.fullmatch(r"local_experts\.(\d+)\.(.*)", name):
        return [f"mlp.experts.{experts[int(sequential[1])]}.{sequential[2]}"]
    if grouped_by_te := re.fullmatch(r"(.*\.weight)(\d+)", name):
        return [f"mlp.experts.{experts[int(grouped_by_te[2])]}.{grouped_by_te[1]}"]
    return [f"mlp.experts.{number}.{name.replace('stacked_', '')}" for number in experts]
