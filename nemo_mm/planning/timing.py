"""Estimate a step's time, from rates like an H100 cluster's. The estimate only ranks layouts."""

from collections.abc import Sequence
from dataclasses import dataclass

from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.model_spec import DecoderSpec
from nemo_mm.data.batches.stats import BatchStats
from nemo_mm.engine.parallel_dims import ParallelDims
from nemo_mm.models.flops import FlopsModel
from nemo_mm.planning.memory import Memory

_FLOPS = 500e12
# Bytes a second: in a GPU's memory, between the GPUs of a node, and through one GPU's network card.
_MEMORY, _IN_NODE, _NETWORK_CARD = 2.6e12, 300e9, 45e9
_HOST_SECONDS_PER_LAYER = 2e-3  # for Python to launch a layer's forward and backward pass


@dataclass(frozen=True, kw_only=True)
class StepTimer:
    model: ModelConfig
    dims: ParallelDims
    layers: Sequence[int]
    """The number of decoder layers in each pipeline chunk."""
    decoder: DecoderSpec
    flops: FlopsModel
    sample: BatchStats
    value_bytes: int
    gpus_per_node: int

    def operations(self, stage: int, frame_ranks: int = 1) -> float:
        """Count a stage's FLOPs for one sample, including those that `frame_ranks` ranks repeat."""
        flops, sample = self.flops, self.sample
        total = self._layers_of(stage) * flops.of_one_layer(sample)
        if self.dims.spreads_tower:
            total += flops.per_frame * sample.frames / self.dims.pp
            sample = sample._replace(frames=0)
        if stage == 0:
            total += flops.of_encoders(sample, frame_ranks)
        if stage == self.dims.pp - 1:
            total += flops.per_target * sample.targets
        return total

    def step_seconds(self, memory: Sequence[Memory], samples: int, micro_batches: int) -> float:
        """Estimate the seconds of one step.

        `memory` has an entry for each stage. The counts are those of one data-parallel rank.
        """
        dims = self.dims
        slowest = max(
            self._micro_batch_seconds(stage, held, samples / micro_batches)
            for stage, held in enumerate(memory)
        )
        bubble = (dims.pp - 1) / dims.vpp
        # Overlapped reduction hides behind the last backward pass.
        hidden = 2 / 3 * slowest if self.model.optim.overlaps_reduction(dims.replicas) else 0
        reducing = max(map(self._reducing_seconds, memory))
        gathering = reducing * self.value_bytes / 4
        return slowest * (micro_batches + bubble) + max(reducing - hidden, 0) + gathering

    def _layers_of(self, stage: int) -> int:
        return sum(self.layers[stage :: self.dims.pp])

    def _micro_batch_seconds(self, stage: int, memory: Memory, samples: float) -> float:
        ranks = self.dims.frame_ranks
        computing = self.operations(stage, ranks) / (ranks * _FLOPS)
        # However few tokens a micro-batch has, it goes through all the weights and gradients.
        fixed = (memory.weights + memory.gradients) / _MEMORY
        device = samples * (computing + self._exchanging_seconds(stage)) + fixed
        host = self._layers_of(stage) * _HOST_SECONDS_PER_LAYER
        recomputes = self.model.activations_checkpoint_granularity == "full"
        return max(device, host) * (4 / 3 if recomputes else 1)

    def _exchanging_seconds(self, stage: int) -> float:
        """Estimate the traffic of tensor, context and expert parallelism for one sample."""
        dims, decoder = self.dims, self.decoder
        moved = self.sample.tokens * decoder.hidden_size * self.value_bytes * self._layers_of(stage)
        routed = 4 * decoder.moe_router_topk * (1 - 1 / dims.ep) / dims.tp
        is_local = dims.tp * dims.ep <= self.gpus_per_node
        splitting = 8 * (1 - 1 / dims.tp) / _IN_NODE
        # Keys and values are all-gathered, and their gradients reduce-scattered.
        keys = decoder.num_query_groups * decoder.kv_channels / decoder.hidden_size / dims.tp
        link = _IN_NODE if dims.frame_ranks <= self.gpus_per_node else _NETWORK_CARD
        gathering = 4 * keys * (dims.cp - 1) / link
        routing = routed / (_IN_NODE if is_local else _NETWORK_CARD)
        return moved / dims.cp * (splitting + routing + gathering)

    def _reducing_seconds(self, memory: Memory) -> float:
        dims = self.dims
        # A rank sends the gradients of all parameters but those that it updates itself.
        sent = max(memory.gradients - memory.saving / 3, 0)
        if dims.tp * dims.replicas <= self.gpus_per_node:
            return sent / _IN_NODE
        # A ring leaves a node through the cards of all the ranks that it has there.
        cards = max(self.gpus_per_node // dims.tp, 1)
        return sent / min(cards * _NETWORK_CARD, _IN_NODE)
