"""Count a model's FLOPs from its spec, to balance the ranks and to report FLOP/s."""

from dataclasses import dataclass

from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.model_spec import DecoderSpec, ModelSpec
from nemo_mm.data.batches.plan import BatchLimits
from nemo_mm.data.batches.stats import BatchStats
from nemo_mm.engine.parallel_dims import ParallelDims
from nemo_mm.models.encoders.whisper import flops_per_window
from nemo_mm.models.family import family_of


@dataclass(frozen=True, kw_only=True)
class FlopsModel:
    """This counts the FLOPs of a training step, forward and backward, without recomputation."""

    layers: int
    per_token_and_layer: float
    per_squared_length_and_layer: float
    per_frame: float
    per_window: float
    per_target: float
    first_layers: int = 1
    """The least number of layers that the first pipeline chunk can have."""
    sliding_share: float = 0.0
    """The share of attention layers that see only `sliding_window` keys."""
    sliding_window: int = 0

    @classmethod
    def of(cls, spec: ModelSpec, model: ModelConfig, vocabulary: int) -> "FlopsModel":
        decoder = spec.decoder
        trained = spec.trained_parts(model)
        # A product costs 2 per weight; as much again for its input's gradient, and for its own.
        passes = 3 if "llm" in trained else 2
        queries = decoder.num_attention_heads * decoder.kv_channels
        attending = 1 - decoder.share_of("linear_attention")
        return cls(
            layers=decoder.num_layers,
            per_token_and_layer=_per_token_and_layer(decoder, passes),
            # Causal attention costs half of 3 passes x 2 products.
            per_squared_length_and_layer=6.0 * queries * attending,
            first_layers=decoder.deepstack_layers,
            sliding_share=decoder.share_of("sliding_attention"),
            sliding_window=decoder.sliding_window or 0,
            per_frame=family_of(spec).encoder_cost(spec, spec.tower_changes(model)).flops,
            per_window=flops_per_window(spec.audio, "audio_tower" in trained)
            if spec.audio
            else 0.0,
            per_target=2.0 * passes * decoder.hidden_size * (spec.scores or vocabulary),
        )

    def of_one_layer(self, stats: BatchStats) -> float:
        """Count the FLOPs of an average layer."""
        squares = stats.squared_lengths
        if self.sliding_share and squares > self.sliding_window * stats.tokens:
            # The lengths themselves are not known, so all are taken to be the typical one.
            unseen = 1 - self.sliding_window * stats.tokens / squares
            squares *= 1 - self.sliding_share * unseen**2
        attention = self.per_squared_length_and_layer * squares
        return self.per_token_and_layer * stats.tokens + attention

    def total(self, stats: BatchStats) -> float:
        ends = self.of_encoders(stats) + self.per_target * stats.targets
        return self.layers * self.of_one_layer(stats) + ends

    def of_encoders(self, stats: BatchStats, frame_ranks: int = 1) -> float:
        """Count the encoders' FLOPs on ranks that share the frames, but each encode all audio.

        Frames are images and video frames.
        """
        return self.per_frame * stats.frames + self.per_window * stats.windows * frame_ranks

    def balance(self, dims: ParallelDims, stats: BatchStats) -> list[int]:
        """Return the number of layers for each pipeline chunk that balances the stages."""
        layer = self.of_one_layer(stats)
        tower = self.of_encoders(
            stats._replace(frames=0) if dims.spreads_tower else stats, dims.frame_ranks
        )
        return dims.split_layers(
            self.layers, tower / layer, self.per_target * stats.targets / layer, self.first_layers
        )


def _per_token_and_layer(decoder: DecoderSpec, passes: int) -> float:
    """Count the FLOPs of an average layer that do not grow with the sequence's length."""
    queries = decoder.num_attention_heads * decoder.kv_channels
    keys = decoder.num_query_groups * decoder.kv_channels
    mixing, scan = float((2 + decoder.attention_gate) * queries + 2 * keys), 0.0
    if sizes := decoder.delta_net:
        share, values = decoder.share_of("linear_attention"), sizes.value_heads * sizes.value_width
        mixing += share * (sizes.projected_width + values - mixing)
        # A token reads the state twice and writes it once, in each of 3 passes.
        scan = share * 2 * 3 * 3 * sizes.key_width * values
    mlps = decoder.moe_router_topk if decoder.num_moe_experts else 1
    inner = (2 + decoder.gated) * (mlps * decoder.ffn_hidden_size + decoder.shared_expert_size)
    return 2.0 * passes * decoder.hidden_size * (mixing + inner) + scan


def batch_limits(model: ModelConfig, dims: ParallelDims, flops: FlopsModel) -> BatchLimits:
    """Tell the data code how to spread and pack a step, in plain numbers."""
    per_token = flops.per_token_and_layer
    return BatchLimits(
        ranks=dims.dp,
        tokens=model.micro_batch_tokens or model.encoder_seq_length,
        frames=model.micro_batch_frames,
        samples=model.micro_batch_size if model.data.packing is False else None,
        count_multiple=dims.pp if dims.vpp > 1 else 1,
        attention_cost=flops.per_squared_length_and_layer / per_token,
        frame_cost=(flops.per_frame or flops.per_window) / (per_token * flops.layers),
        # The head is on the last stage alone, where it weighs most.
        target_cost=flops.per_target * dims.pp / (per_token * flops.layers),
    )
