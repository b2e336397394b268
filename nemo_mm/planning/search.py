"""Try the layouts of a job, and rank those that fit by an estimate of a step's time."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, get_args

from nemo_mm.checkpoint.reward_models import check_reward_layout, reward_model_locations
from nemo_mm.config.model_schema import ModelConfig, PlannedKey
from nemo_mm.config.model_spec import ModelSpec, Vocabulary
from nemo_mm.config.schema import Config
from nemo_mm.data.batches.stats import BatchStats
from nemo_mm.data.sample import FrameTimes, MediaItem
from nemo_mm.engine.parallel_dims import ParallelDims
from nemo_mm.errors import ConfigError
from nemo_mm.models.family import family_of
from nemo_mm.models.flops import FlopsModel
from nemo_mm.models.processing import build_processor
from nemo_mm.planning.memory import Memory, MemoryEstimator
from nemo_mm.planning.rollouts import GroupEstimator
from nemo_mm.planning.second_model import SecondModelEstimator
from nemo_mm.planning.spread_tower import with_spread_tower
from nemo_mm.planning.timing import StepTimer

USABLE_SHARE = 0.9  # CUDA, NCCL and fragmentation take the rest
_TEXT_TOKENS, _FRAMES = 256, 8
_PHOTO, _CLIP = (768, 1024), (360, 640)  # heights and widths
# Beyond 8,192 tokens for each tensor and context rank, a longer micro-batch gains next to nothing.
_TOKENS, _MOST_TOKENS_PER_RANK = [1024 << doublings for doublings in range(7)], 8192
_LEAST_TOKENS_PER_CONTEXT_RANK = 8192


@dataclass(frozen=True)
class Cluster:
    gpus: int
    gpus_per_node: int
    memory_gib: float


@dataclass(frozen=True, kw_only=True)
class Plan:
    """One parallel layout of a job, with its estimated memory and step time."""

    model: ModelConfig
    """The settings, with the planner's choices in them."""
    dims: ParallelDims
    layers: list[int]
    memory: list[Memory]
    """The memory of one rank in each pipeline stage."""
    work: list[float]
    """Each pipeline stage's FLOPs per sample."""
    seconds: float
    has_experts: bool

    @property
    def peak_gib(self) -> float:
        return max(stage.total for stage in self.memory) / 2**30

    def __str__(self) -> str:
        model, parts = self.model, [str(self.dims)]
        if model.data.packing is not False:
            parts.append(f"{model.micro_batch_tokens or model.encoder_seq_length:,} tokens a pass")
        if model.activations_checkpoint_granularity == "full":
            parts.append("recomputed")
        return ", ".join(parts)

    def overrides(self) -> list[str]:
        """Return the overrides that give this plan without the planner."""
        keys = (key for key in get_args(PlannedKey) if self.has_experts or "expert" not in key)
        values = ((key, getattr(self.model, key)) for key in keys)
        return [f"model.{key}={'null' if v is None else str(v).lower()}" for key, v in values]


def typical_sample(config: Config, spec: ModelSpec, tokens: int | None) -> BatchStats:
    """Return the stats of an assumed sample, for planning without data.

    It has one image, or one clip if `num_frames` is set, and some text of which half is trained.
    """
    frames, features, count = 0, 0, config.model.data.num_frames
    if tower := spec.tower:
        frames = _FRAMES if count == -1 else count or 1
        height, width = tower.crop_size
        item = MediaItem("video" if count else "image", None, frames, height, width)
        if spec.published:
            media = build_processor(config.model, spec).media
            item = media.encoder_input(_typical_file(item, media.kinds))
        else:
            media = family_of(spec).media_processor(spec, config.model.data)
            if media.needs_size and tower.aspect == "square":  # so it cuts images into tiles
                item = media.encoder_input(_typical_file(item, media.kinds))
        frames, features = math.ceil(item.work), media.layout(item).num_features
    length = min(tokens or features + _TEXT_TOKENS, config.model.encoder_seq_length)
    return BatchStats(length, length**2, frames, max(length - features, 2) / 2)


def _typical_file(item: MediaItem, kinds: Sequence[str]) -> MediaItem:
    """Return a photo or a clip of a usual size, which a published processor then cuts up."""
    if item.kind != "video" or "video" not in kinds:
        return MediaItem("image", None, 1, *_PHOTO)
    times = FrameTimes(tuple(range(item.frames)), item.frames, item.frames / 2)
    return MediaItem("video", None, item.frames, *_CLIP, times=times)


class Planner:
    def __init__(
        self,
        model: ModelConfig,
        spec: ModelSpec,
        vocabulary: Vocabulary,
        cluster: Cluster,
        *,
        typical: BatchStats,
        largest: BatchStats,
        value_bytes: int,
        on_gpu: bool = True,
    ) -> None:
        """Plan with the `typical` sample for time, and with the `largest` for memory."""
        self._model, self._decoder, self._cluster = model, spec.decoder, cluster
        self._groups, self._prompt = GroupEstimator.of(model), typical
        if self._groups:
            typical = self._groups.whole(typical)
            largest = self._groups.smallest_part(largest, model.encoder_seq_length)
        self._typical, self._largest = typical, largest
        self._flops = FlopsModel.of(spec, model, vocabulary.size)
        self._estimator = MemoryEstimator(spec, vocabulary, model, value_bytes, on_gpu)
        self._teacher = SecondModelEstimator.of_teacher(self._estimator, typical)
        self._teacher_decoder = self._teacher.spec.decoder if self._teacher else None
        decoders = filter(None, (spec.decoder, self._teacher_decoder))
        self._experts = math.gcd(*(decoder.num_moe_experts or 0 for decoder in decoders))
        self._reward_models = [
            (location, SecondModelEstimator.of_reward_model(location, self._estimator, typical))
            for location in reward_model_locations(model)
        ]

    @classmethod
    def without_data(
        cls, config: Config, spec: ModelSpec, cluster: Cluster, sample: BatchStats
    ) -> "Planner":
        """Build a planner that assumes samples like `sample`, some at the length limit."""
        model = config.model
        size = max(spec.decoder.vocab_size, model.override_vocab_size or 0)
        return cls(
            model,
            spec,
            Vocabulary(size=size, multiple=model.make_vocab_size_divisible_by),
            cluster,
            typical=sample,
            largest=_stretched(sample, model.encoder_seq_length),
            value_bytes=4 if (config.trainer.precision or "").startswith("32") else 2,
        )

    def as_configured(self) -> Plan:
        """Return what a run would use. If no choice fits, that is the one with the least memory."""
        plans = [self._plan(self._model), *self._plans(self._model)]
        fitting = self._fastest_first(plans[1:])
        return fitting[0] if fitting else min(plans, key=lambda plan: plan.peak_gib)

    def fitting(self) -> list[Plan]:
        """Return the best plan of each layout that fits, the fastest first.

        Under `parallel_layout=manual` all sizes are tried, to show what else there is.
        """
        model = self._model
        if model.parallel_layout == "manual":
            keys = [key for key in get_args(PlannedKey) if key != "micro_batch_tokens"]
            model = replace(
                model,
                parallel_layout=keys,
                virtual_pipeline_model_parallel_size=None,
                pipeline_layers=None,
            )
        best: dict[ParallelDims, Plan] = {}
        for plan in self._fastest_first(list(self._plans(model))):
            best.setdefault(plan.dims, plan)
        return list(best.values())

    def _fastest_first(self, plans: list[Plan]) -> list[Plan]:
        limit = USABLE_SHARE * self._cluster.memory_gib
        fitting = (plan for plan in plans if plan.peak_gib <= limit)
        return sorted(fitting, key=lambda plan: (plan.seconds, plan.peak_gib))

    def _plans(self, model: ModelConfig) -> Iterator[Plan]:
        """Try every combination of values for the keys that are left to the planner."""
        cluster, keys = self._cluster, model.planned_keys()
        choices: dict[str, list[Any]] = {
            "tensor_model_parallel_size": _divisors(math.gcd(cluster.gpus, cluster.gpus_per_node)),
            "context_parallel_size": self._context_sizes(),
            "pipeline_model_parallel_size": _divisors(cluster.gpus),
            "expert_model_parallel_size": _divisors(self._experts or 1),
            "micro_batch_tokens": _TOKENS,
            "activations_checkpoint_granularity": [None, "full"],
        }
        choices = {key: values for key, values in choices.items() if key in keys}
        for values in product(*choices.values()):
            chosen: dict[str, Any] = dict(zip(choices, values, strict=True))
            tp_size = chosen.get("tensor_model_parallel_size", model.tensor_model_parallel_size)
            if "sequence_parallel" in keys:
                chosen["sequence_parallel"] = tp_size > 1
            cp_size = chosen.get("context_parallel_size", model.context_parallel_size) or 1
            if chosen.get("micro_batch_tokens", 0) <= tp_size * cp_size * _MOST_TOKENS_PER_RANK:
                with suppress(ConfigError):  # the layout does not divide the model or the job
                    yield self._plan(replace(model, parallel_layout="manual", **chosen))

    def _context_sizes(self) -> list[int]:
        """List the sizes worth trying. Short samples are better spread over data-parallel ranks."""
        most = max(self._largest.tokens / _LEAST_TOKENS_PER_CONTEXT_RANK, 1)
        return [size for size in _divisors(self._cluster.gpus) if size <= most]

    def _plan(self, model: ModelConfig) -> Plan:
        spec = self._estimator.spec
        model = family_of(spec).fit_settings(model, spec)
        dims = ParallelDims.of(model, self._cluster.gpus).fitted_to(
            self._decoder, model.pipeline_layers, self._teacher_decoder
        )
        dims = with_spread_tower(dims, model, spec, self._flops, self._typical)
        layers = model.pipeline_layers or self._flops.balance(dims, self._typical)
        samples = -(-model.global_batch_size // dims.dp)
        count, fullest = self._micro_batches(model, dims, samples)
        recomputes = model.activations_checkpoint_granularity == "full"
        stages = range(dims.pp)
        memory = [
            self._estimator.stage(dims, layers, stage, fullest, count, recomputes)
            for stage in stages
        ]
        if self._groups:
            sizes = self._prompt, fullest, self._estimator.value_bytes
            memory = self._groups.added_to(memory, dims, layers, self._decoder, *sizes, recomputes)
        if self._teacher:
            memory = self._teacher.added_to(memory, dims, fullest, count)
        for location, reward_model in self._reward_models:
            check_reward_layout(location, reward_model.spec, dims)
            memory = reward_model.added_to(memory, dims, fullest, count)
        timer = StepTimer(
            model=model,
            dims=dims,
            layers=layers,
            decoder=self._decoder,
            flops=self._flops,
            sample=self._typical,
            value_bytes=self._estimator.value_bytes,
            gpus_per_node=self._cluster.gpus_per_node,
        )
        return Plan(
            model=replace(model, pipeline_model_parallel_size=dims.pp),
            dims=dims,
            layers=layers,
            memory=memory,
            work=[timer.operations(stage) for stage in stages],
            seconds=timer.step_seconds(memory, samples, count),
            has_experts=bool(self._experts),
        )

    def _micro_batches(
        self, model: ModelConfig, dims: ParallelDims, samples: int
    ) -> tuple[int, BatchStats]:
        """Return how many micro-batches a rank makes of its samples, and the fullest possible."""
        longest = self._largest.tokens
        if model.data.packing is False:
            at_once, tokens = model.micro_batch_size, model.micro_batch_size * longest
        else:  # a sample over the limit goes alone
            limit = model.micro_batch_tokens or model.encoder_seq_length
            at_once, tokens = max(int(limit // self._typical.tokens), 1), max(limit, longest)
        multiple = dims.pp if dims.vpp > 1 else 1
        count = math.ceil(math.ceil(samples / at_once) / multiple) * multiple
        parts = self._groups.completions if self._groups else 1
        fullest = _stretched(self._largest, min(tokens, samples * parts * longest))
        most_frames = max(model.micro_batch_frames, self._largest.frames)
        return count, fullest._replace(frames=min(fullest.frames, most_frames))


def _stretched(sample: BatchStats, tokens: float) -> BatchStats:
    """Scale a sample's stats to as many such samples as make up `tokens`."""
    return BatchStats(*(value * tokens / sample.tokens for value in sample))


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
