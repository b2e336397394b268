"""Build this rank's chunks of the model, and decide what trains."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from nemo_mm.config.architecture import Architecture, part_of
from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.vocabulary import Vocabulary
from nemo_mm.engine.layers import megatron_config
from nemo_mm.engine.runtime import Runtime
from nemo_mm.engine.shards import Placement, Shard
from nemo_mm.models.parameter_names import place_parameters
from nemo_mm.models.stage import Stage


@dataclass(frozen=True)
class Model:
    """One rank's share. Its weights are not filled yet."""

    architecture: Architecture
    vocabulary: Vocabulary
    chunks: list[Stage]
    placements: dict[Tensor, Placement]
    own: set[Tensor]
    """Of all ranks that hold one of these parameters, this is the one to count and save it."""

    def shards(self) -> list[Shard]:
        return [
            shard
            for tensor, placement in self.placements.items()
            for shard in placement.shards(tensor)
        ]

    def count_parameters(self) -> Counter[tuple[str, bool]]:
        """By part, and by whether they train. Padding and copies do not count."""
        counts: Counter[tuple[str, bool]] = Counter()
        for parameter in self.own:
            placement = self.placements[parameter]
            size = sum(shard.data.numel() for shard in placement.shards(parameter))
            counts[part_of(placement.key), parameter.requires_grad] += size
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
    chunks = [
        Stage(architecture, vocabulary, settings, config, machine, number) for number in numbers
    ]
    placements: dict[Tensor, Placement] = {}
    for chunk in chunks:
        for parameter in chunk.parameters():
            parameter.detach().zero_()  # padding rows are never filled
        placements |= place_parameters(chunk, vocabulary.size, runtime.tensor_rank)
    trained, own = architecture.trained_parts(settings) | {"new_rows"}, set()
    for parameter, placement in placements.items():
        parameter.requires_grad = part_of(placement.key) in trained
        replica = runtime.expert_data_rank if ".experts." in placement.key else runtime.data_rank
        if not replica and not placement.is_copy:
            own.add(parameter)
    for chunk in chunks:
        _mark_copies(chunk)
    return Model(architecture, vocabulary, chunks, placements, own)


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
