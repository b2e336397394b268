"""Arithmetic of a model, from its shapes: for balancing ranks and for reporting FLOP/s."""

from dataclasses import dataclass
from typing import NamedTuple

from nemo_mm.config.architecture import Architecture
from nemo_mm.config.layout import Layout
from nemo_mm.config.model_schema import ModelConfig


class Work(NamedTuple):
    """Sums over some samples, or their means."""

    tokens: float
    squared_lengths: float
    frames: float
    targets: float
    windows: float = 0.0
    """Of sound."""


@dataclass(frozen=True, kw_only=True)
class Costs:
    """Floating-point operations of one training step, forward and backward, recomputation aside."""

    layers: int
    per_token_and_layer: float
    per_squared_length_and_layer: float
    per_frame: float
    per_window: float
    per_target: float

    @classmethod
    def of(cls, architecture: Architecture, model: ModelConfig, vocabulary: int) -> "Costs":
        decoder = architecture.decoder
        trained = architecture.trained_parts(model)
        # A product costs 2 per weight; as much again for its input's gradient, and for its own.
        passes = 3 if "llm" in trained else 2
        queries = decoder.num_attention_heads * decoder.kv_channels
        keys = decoder.num_query_groups * decoder.kv_channels
        mlps = decoder.moe_router_topk if decoder.num_moe_experts else 1
        inner = 2 * (queries + keys) + mlps * (2 + decoder.gated) * decoder.ffn_hidden_size
        return cls(
            layers=decoder.num_layers,
            per_token_and_layer=2.0 * passes * decoder.hidden_size * inner,
            per_squared_length_and_layer=6.0 * queries,  # causal: half of 3 passes x 2 products
            per_frame=_per_frame(architecture, trained="tower" in trained),
            per_window=_per_window(architecture, trained="audio_tower" in trained),
            per_target=2.0 * passes * decoder.hidden_size * (architecture.scores or vocabulary),
        )

    def of_one_layer(self, work: Work) -> float:
        attention = self.per_squared_length_and_layer * work.squared_lengths
        return self.per_token_and_layer * work.tokens + attention

    def total(self, work: Work) -> float:
        ends = self.of_encoders(work) + self.per_target * work.targets
        return self.layers * self.of_one_layer(work) + ends

    def of_encoders(self, work: Work, tensor_ranks: int = 1) -> float:
        """Tensor ranks share the images and video frames, but each encodes all the audio."""
        return self.per_frame * work.frames + self.per_window * work.windows * tensor_ranks

    def balance(self, layout: Layout, work: Work) -> list[int]:
        """The layers of each pipeline chunk."""
        layer = self.of_one_layer(work)
        tower = self.of_encoders(work, layout.tensor)
        return layout.split_layers(
            self.layers, tower / layer, self.per_target * work.targets / layer
        )


def _per_frame(architecture: Architecture, trained: bool) -> float:
    tower = architecture.tower
    projector = architecture.projector
    width = architecture.decoder.hidden_size
    if tower is None:
        return 0.0
    patches = (tower.image_size // tower.patch_dim) ** 2
    layer = tower.hidden_size * (4 * tower.hidden_size + 2 * tower.ffn_hidden_size + 2 * patches)
    embedding = 3 * tower.patch_dim**2 * tower.hidden_size
    later_layers = max(projector.linear_layers - 1, 0) * width / projector.merged_side**2
    projection = width * (tower.hidden_size + later_layers) * bool(projector.linear_layers)
    return (
        2.0
        * patches
        * ((3 if trained else 1) * (tower.used_layers * layer + embedding) + 3 * projection)
    )


def _per_window(architecture: Architecture, trained: bool) -> float:
    if (audio := architecture.audio) is None:
        return 0.0
    layer = audio.hidden_size * (
        4 * audio.hidden_size + 2 * audio.ffn_hidden_size + 2 * audio.positions
    )
    return 2.0 * (3 if trained else 1) * audio.positions * audio.num_layers * layer
