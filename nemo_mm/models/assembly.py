"""Build this rank's chunks of the model, and decide what trains."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor

from nemo_mm.config.architecture import Architecture, part_of
from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.vocabulary import Vocabulary
from nemo_mm.config.weight_list import Shape, list_weights
from nemo_mm.engine.layers import megatron_config
from nemo_mm.engine.runtime import Runtime
from nemo_mm.engine.shards import Placement, Shard
from nemo_mm.errors import ConfigError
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
    _check_names(placements.values(), list_weights(architecture, vocabulary).all())
    trained, own = architecture.trained_parts(settings) | {"new_rows"}, set()
    for parameter, placement in placements.items():
        parameter.requires_grad = part_of(placement.key) in trained
        replica = runtime.expert_data_rank if ".experts." in placement.key else runtime.data_rank
        if not replica and not placement.is_copy:
            own.add(parameter)
    for chunk in chunks:
        _mark_copies(chunk)
    return Model(architecture, vocabulary, chunks, placements, own)


def _check_names(placements: Iterable[Placement], listed: dict[str, Shape]) -> None:
    """A weight under a name that we do not know would be drawn, split and saved wrongly."""
    for placement in placements:
        for key in (band.key for band in placement.bands):
            if listed.get(key) != placement.whole_shape:
                raise ConfigError(
                    f"Megatron has built a weight that nemo_mm does not know: {key}, of the shape "
                    f"{placement.whole_shape}. Set model.transformer_engine=false, or install the "
                    "version of megatron-core that nemo_mm asks for."
                )


def _mark_copies(chunk: Stage) -> None:
    """Tell Megatron which gradients to share, so that copies of a weight stay equal."""
    for parameter in chunk.media.parameters() if chunk.media else ():
        # A tower's gradient on each tensor rank is that of its own frames, times the number of
        # ranks. The others' is whole everywhere, but GPU kernels round it differently.
        vars(parameter)["average_gradients_across_tp_domain"] = True
    shared = chunk.shared_embedding_or_output_weight()
    is_split = chunk.pre_process != chunk.post_process
    if chunk.share_embeddings_and_output_weights and shared is not None and is_split:
        # Its own bucket, so that both stages split it alike.
        vars(shared)["shared_embedding"] = True
