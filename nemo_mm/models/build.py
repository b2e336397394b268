"""Build this rank's chunks of the model, and decide what trains."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.model_spec import ModelSpec, Vocabulary, part_of
from nemo_mm.data.media.processor import MediaProcessor
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.engine.layers import megatron_config
from nemo_mm.engine.lora import LoraAdapter
from nemo_mm.engine.mesh import MeshPosition
from nemo_mm.engine.shards import Placement, Shape, Shard
from nemo_mm.errors import ConfigError
from nemo_mm.models.family import PLAIN
from nemo_mm.models.lora_targets import adapter_rows
from nemo_mm.models.media_encoder import MediaEncoder
from nemo_mm.models.parameter_names import place_parameters
from nemo_mm.models.plain.stage import PlainStage
from nemo_mm.models.quantized_base import allocate_deferred
from nemo_mm.models.spread_tower import copy_of_tower, encode_on_all_stages
from nemo_mm.models.vlm import VlmStage
from nemo_mm.models.weight_list import list_weights


@dataclass(frozen=True)
class LocalModel:
    """This is one rank's share of the model. `build_model` leaves its weights unfilled."""

    spec: ModelSpec
    vocabulary: Vocabulary
    chunks: list[Any]
    """A `VlmStage` for each pipeline chunk, or one `PlainStage`."""
    placements: dict[Tensor, Placement]
    owned: set[Tensor]
    """The parameters that this rank counts and saves, on behalf of all ranks that hold them."""
    spread_encoder: MediaEncoder | None = None
    """This stage's encoder, if the tower is spread over all stages."""

    def encode_ahead(self, batches: Sequence[DeviceBatch]) -> None:
        """Run a spread tower on a step's micro-batches. All ranks call this."""
        if self.spread_encoder is not None:
            encode_on_all_stages(self.spread_encoder, batches)

    def shards(self) -> list[Shard]:
        return [
            shard
            for tensor, placement in self.placements.items()
            for shard in placement.shards(tensor)
        ]

    def count_parameters(self) -> Counter[tuple[str, bool]]:
        """Count the parameters by part and by whether they train, without padding and copies."""
        counts: Counter[tuple[str, bool]] = Counter()
        for parameter in (tensor for tensor in self.owned if isinstance(tensor, nn.Parameter)):
            placement = self.placements[parameter]
            size = sum(one.rows for one in placement.row_ranges) * math.prod(parameter.shape[1:])
            counts[part_of(placement.key), parameter.requires_grad] += size
        return counts

    def check_loaded(self) -> None:
        """Make the checks that need the model's weights."""
        if isinstance(self.chunks[0], PlainStage):
            self.chunks[0].try_out()


def build_model(
    spec: ModelSpec,
    vocabulary: Vocabulary,
    settings: ModelConfig,
    layers: Sequence[int],
    runtime: MeshPosition,
    media: MediaProcessor | None = None,
) -> LocalModel:
    """Build the chunks. The plain route needs `media`, to join a sample's pixels."""
    dims, machine = runtime.dims, runtime.machine
    if spec.family == PLAIN:
        stage = PlainStage(spec, vocabulary.size, settings, machine, media)
        whole = stage.place_weights(spec.trained_parts(settings))
        allocate_deferred(spec, whole, machine.device)
        return LocalModel(
            spec, vocabulary, [stage], whole, {t for t in whole if runtime.owns(whole[t])}
        )
    config = megatron_config(spec.decoder, settings, dims, layers, machine)
    numbers = range(dims.vpp) if dims.vpp > 1 else [None]
    chunks = [VlmStage(spec, vocabulary, settings, config, machine, number) for number in numbers]
    placements: dict[Tensor, Placement] = {}
    for chunk in chunks:
        for parameter in chunk.parameters():
            parameter.detach().zero_()  # padding rows are never filled
        placements |= place_parameters(chunk, vocabulary.size, runtime.tp_rank)
    _check_names(placements.values(), list_weights(spec, vocabulary).all())
    trained, owned = spec.trained_parts(settings) | {"new_rows"}, set()
    for parameter, placement in placements.items():
        parameter.requires_grad = part_of(placement.key) in trained
        if runtime.owns(placement):
            owned.add(parameter)
    allocate_deferred(spec, placements, machine.device)
    for chunk in chunks:
        _mark_copies(chunk)
        _separate_adapters(chunk, spec, placements)
    encoder = chunks[0].media if dims.spreads_tower else None
    if dims.spreads_tower and encoder is None:
        encoder, copies = copy_of_tower(spec, machine)
        placements |= copies
    return LocalModel(spec, vocabulary, chunks, placements, owned, encoder)


def _check_names(placements: Iterable[Placement], listed: dict[str, Shape]) -> None:
    """Refuse a weight under an unknown name, which would be drawn, split and saved wrongly."""
    for placement in placements:
        for key in (row_range.key for row_range in placement.row_ranges):
            if listed.get(key) != placement.whole_shape:
                raise ConfigError(
                    f"Megatron has built a weight that nemo_mm does not know: {key}, of the shape "
                    f"{placement.whole_shape}. Set model.transformer_engine=false, or install the "
                    "version of megatron-core that nemo_mm asks for."
                )


def _mark_copies(chunk: VlmStage) -> None:
    """Tell Megatron which gradients to share, so that copies of a weight stay equal."""
    if chunk.media:
        # A tower's gradient on each tensor rank is that of its own frames, times the number of
        # ranks. The other parts' gradients are whole everywhere, but GPUs round them differently.
        for parameter in chunk.media.parameters():
            vars(parameter)["average_gradients_across_tp_domain"] = True
    shared = chunk.shared_embedding_or_output_weight()
    is_split = chunk.pre_process != chunk.post_process
    if chunk.share_embeddings_and_output_weights and shared is not None and is_split:
        # It gets its own bucket, so that both stages split it alike.
        vars(shared)["shared_embedding"] = True


def _separate_adapters(
    chunk: VlmStage, spec: ModelSpec, placements: dict[Tensor, Placement]
) -> None:
    """Tell each split adapter which of its members this rank's outputs belong to."""
    for adapter in (module for module in chunk.modules() if isinstance(module, LoraAdapter)):
        placement = placements[adapter.up]
        module, outputs = placement.key.removesuffix(".lora.up"), placement.whole_shape[0]
        if (takes := adapter_rows(spec, module, outputs)) is not None:
            ranges = sorted(placement.row_ranges, key=lambda rows: rows.first_row)
            own = torch.cat([takes.narrow(0, rows.offsets[0], rows.rows) for rows in ranges])
            adapter.takes = own.to(adapter.up.device)
