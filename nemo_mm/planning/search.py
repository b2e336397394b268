"""Try the layouts of a job, and rank those that fit by an estimate of a step's time."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from nemo_mm.config.architecture import Architecture
from nemo_mm.config.costs import Costs, Work
from nemo_mm.config.layout import Layout
from nemo_mm.config.schema import Config
from nemo_mm.config.vocabulary import Vocabulary
from nemo_mm.data.media_tokens import feature_count
from nemo_mm.data.sample import Medium
from nemo_mm.errors import ConfigError
from nemo_mm.planning.memory import Memory, Sizer

USABLE_SHARE = 0.9  # CUDA, NCCL and fragmentation take the rest
# Rates like those of an H100 cluster. They only rank the layouts.
_FLOPS, _BYTES_IN_NODE, _BYTES_BETWEEN_NODES = 500e12, 300e9, 40e9
_TEXT_TOKENS, _FRAMES = 256, 8


@dataclass(frozen=True)
class Cluster:
    gpus: int
    gpus_per_node: int
    memory_gib: float


@dataclass(frozen=True)
class Plan:
    layout: Layout
    recomputes: bool
    layers: list[int]
    memory: list[Memory]
    """Of each pipeline stage."""
    work: list[float]
    """Each stage's operations per sample."""
    seconds: float
    has_experts: bool

    @property
    def peak_gib(self) -> float:
        return max(stage.total for stage in self.memory) / 2**30

    def overrides(self) -> list[str]:
        layout = self.layout
        values: dict[str, object] = {
            "tensor_model_parallel_size": layout.tensor,
            "sequence_parallel": str(layout.sequence_parallel).lower(),
            "pipeline_model_parallel_size": layout.pipeline,
            "activations_checkpoint_granularity": "full" if self.recomputes else "null",
        }
        values |= {"expert_model_parallel_size": layout.expert} if self.has_experts else {}
        return [f"model.{key}={value}" for key, value in values.items()]


def typical_sample(config: Config, architecture: Architecture, tokens: int | None) -> Work:
    """One picture, or one clip if `num_frames` is set, and some text of which half is trained."""
    frames, features, count = 0, 0, config.model.data.num_frames
    if tower := architecture.tower:
        frames = _FRAMES if count == -1 else count or 1
        features = feature_count(
            architecture, Medium("video" if count else "image", None, frames, *tower.crop_size)
        )
    length = min(tokens or features + _TEXT_TOKENS, config.model.encoder_seq_length)
    return Work(length, length**2, frames, max(length - features, 2) / 2)


class Planner:
    def __init__(
        self, config: Config, architecture: Architecture, cluster: Cluster, sample: Work
    ) -> None:
        self._model = config.model
        self._architecture = architecture
        self._cluster = cluster
        self._sample = sample
        size = max(architecture.decoder.vocab_size, config.model.override_vocab_size or 0)
        self.vocabulary = Vocabulary(size=size, multiple=config.model.make_vocab_size_divisible_by)
        self._value_bytes = 4 if (config.trainer.precision or "").startswith("32") else 2
        self._costs = Costs.of(architecture, config.model, size)
        self._sizers = {
            recomputes: Sizer(
                architecture,
                self.vocabulary,
                replace(
                    config.model, activations_checkpoint_granularity="full" if recomputes else None
                ),
                self._value_bytes,
            )
            for recomputes in (False, True)
        }

    def as_configured(self) -> Plan:
        model = self._model
        layout = Layout.of(model, self._cluster.gpus).fitted_to(
            self._architecture.decoder, model.pipeline_layers
        )
        return self._plan(
            layout, model.activations_checkpoint_granularity == "full", model.pipeline_layers
        )

    def fitting(self) -> list[Plan]:
        """The fastest first. Recomputation is offered only where it is needed."""
        limit, plans = USABLE_SHARE * self._cluster.memory_gib, []
        for layout in self._layouts():
            tried = (self._plan(layout, recomputes) for recomputes in (False, True))
            plans += (
                [plan] if (plan := next((p for p in tried if p.peak_gib <= limit), None)) else []
            )
        return sorted(plans, key=lambda plan: plan.seconds)

    def _layouts(self) -> Iterator[Layout]:
        gpus, decoder = self._cluster.gpus, self._architecture.decoder
        for tensor in _divisors(math.gcd(gpus, self._cluster.gpus_per_node)):
            for pipeline in _divisors(gpus // tensor):
                data = gpus // (tensor * pipeline)
                for expert in _divisors(math.gcd(data, decoder.num_moe_experts or 1)):
                    layout = Layout(
                        tensor=tensor,
                        pipeline=pipeline,
                        data=data,
                        expert=expert,
                        sequence_parallel=tensor > 1,
                    )
                    with suppress(ConfigError):
                        yield layout.fitted_to(decoder, None)

    def _plan(self, layout: Layout, recomputes: bool, layers: list[int] | None = None) -> Plan:
        model, costs, sample = self._model, self._costs, self._sample
        layers = layers or costs.balance(layout, sample)
        samples = -(-model.global_batch_size // layout.data)
        tokens = model.micro_batch_tokens or model.encoder_seq_length
        count = -(-samples // max(int(tokens // sample.tokens), 1))
        fullest = Work(
            *(value * max(tokens, model.encoder_seq_length) / sample.tokens for value in sample)
        )
        stages = range(layout.pipeline)
        memory = [
            self._sizers[recomputes].stage(layout, layers, stage, fullest, count)
            for stage in stages
        ]
        work = [
            sum(layers[stage :: layout.pipeline]) * costs.of_one_layer(sample) for stage in stages
        ]
        work[0] += costs.of_encoders(sample)
        work[-1] += costs.per_target * sample.targets
        busiest = max(
            self._stage_seconds(layout, layers, stage, work[stage], recomputes) for stage in stages
        )
        bubble = (layout.pipeline - 1) / (layout.chunks * count)
        seconds = busiest * samples * (1 + bubble) + self._reducing_seconds(layout, memory)
        return Plan(
            layout,
            recomputes,
            layers,
            memory,
            work,
            seconds,
            bool(self._architecture.decoder.num_moe_experts),
        )

    def _stage_seconds(
        self, layout: Layout, layers: list[int], stage: int, work: float, recomputes: bool
    ) -> float:
        """For one sample."""
        decoder, costs = self._architecture.decoder, self._costs
        repeated = (
            costs.of_encoders(self._sample)
            * (layout.tensor - 1)
            * costs.replicates_encoders
            * (stage == 0)
        )
        hidden = (
            self._sample.tokens
            * decoder.hidden_size
            * self._value_bytes
            * sum(layers[stage :: layout.pipeline])
        )
        is_local = layout.tensor * layout.expert <= self._cluster.gpus_per_node
        routing = 4 * decoder.moe_router_topk * (1 - 1 / layout.expert) / layout.tensor
        exchanging = hidden * (
            8 * (1 - 1 / layout.tensor) / _BYTES_IN_NODE
            + routing / (_BYTES_IN_NODE if is_local else _BYTES_BETWEEN_NODES)
        )
        return ((work + repeated) / (layout.tensor * _FLOPS) + exchanging) * (
            4 / 3 if recomputes else 1
        )

    def _reducing_seconds(self, layout: Layout, memory: list[Memory]) -> float:
        is_local = layout.tensor * layout.data <= self._cluster.gpus_per_node
        moved = (
            max(stage.gradients for stage in memory)
            * (1 + self._value_bytes / 4)
            * (1 - 1 / layout.data)
        )
        return moved / (_BYTES_IN_NODE if is_local else _BYTES_BETWEEN_NODES)


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
