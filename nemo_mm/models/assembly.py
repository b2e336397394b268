"""Build this rank's chunks of the model, and decide what trains."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from nemo_mm.config.architecture import Architecture
from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.data.text.vocabulary import Vocabulary
from nemo_mm.engine.layers import megatron_config
from nemo_mm.engine.runtime import Runtime
from nemo_mm.engine.shards import Placement, Shard
from nemo_mm.models.parameter_names import part_of, place_parameters
from nemo_mm.models.stage import Stage


@dataclass(frozen=True)
class Model:
    """One rank's share. Its weights are not filled yet."""

    architecture: Architecture
    vocabulary: Vocabulary
    chunks: list[Stage]
    placements: dict[Tensor, Placement]

    def shards(self) -> list[Shard]:
        return [
            shard
            for tensor, placement in self.placements.items()
            for shard in placement.shards(tensor)
        ]

    def count_parameters(self) -> Counter[tuple[str, bool]]:
        """By part, and by whether they train. Padding and copies do not count."""
        counts: Counter[tuple[str, bool]] = Counter()
        for parameter, placement in self.placements.items():
            size = sum(shard.data.numel() for shard in placement.shards(parameter))
            counts[part_of(placement.key), parameter.requires_grad] += size * (
                not placement.is_copy
            )
        return counts


def build_model(
    architecture: Architecture,
    vocabulary: Vocabulary,
    settings: ModelConfig,
    layers: Sequence[int],
    runtime: Runtime,
) -> Model:
    layout, machine = runtime.layout, runtime.machine
    config = megatron_config(architecture.decoder, settings, layout, layers, machine)
    numbers = range(layout.chunks) if layout.chunks > 1 else [None]
    chunks = [Stage(architecture, vocabulary, config, machine, number) for number in numbers]
    placements: dict[Tensor, Placement] = {}
    for chunk in chunks:
        for parameter in chunk.parameters():
            parameter.detach().zero_()  # padding rows are never filled
        placements |= place_parameters(chunk, vocabulary.size, runtime.tensor_rank)
    _freeze(placements, settings)
    for chunk in chunks:
        _mark_copies(chunk)
    return Model(architecture, vocabulary, chunks, placements)


def _freeze(placements: dict[Tensor, Placement], settings: ModelConfig) -> None:
    parts = settings.mm_cfg
    frozen = {
        "tower": parts.vision_encoder.freeze,
        "projector": parts.freeze_mm_mlp_adapter,
        "llm": parts.llm.freeze,
    }
    for parameter, placement in placements.items():
        parameter.requires_grad = (
            placement.key.endswith("row_changes") or not frozen[part_of(placement.key)]
        )


def _mark_copies(chunk: Stage) -> None:
    """Tell Megatron which gradients to share, so that copies of a weight stay equal."""
    for parameter in chunk.media.parameters() if chunk.media else ():
        # Each tensor rank has the whole gradient, but GPU kernels round it differently.
        vars(parameter)["average_gradients_across_tp_domain"] = parameter.is_cuda
    shared = chunk.shared_embedding_or_output_weight()
    if (
        chunk.share_embeddings_and_output_weights
        and shared is not None
        and chunk.pre_process != chunk.post_process
    ):
        # Its own bucket, so that both stages split it alike; and it counts once in the norm.
        vars(shared).update(shared_embedding=True, shared=chunk.post_process)
