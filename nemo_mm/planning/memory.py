"""Bytes on one rank of each pipeline stage."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nemo_mm.config.architecture import Architecture, part_of
from nemo_mm.config.costs import Work
from nemo_mm.config.layout import Layout
from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.vocabulary import Vocabulary
from nemo_mm.config.weight_list import (
    EMBEDDING,
    OUTPUT,
    ListedWeights,
    Shape,
    list_weights,
    split_axis,
)

_CHUNK_LOGITS = 1 << 26  # as in the engine's head


class Memory(NamedTuple):
    parameters: int
    """Their count."""
    weights: int
    gradients: int
    optimizer: int
    activations: int
    saving: int
    """In host memory, while a checkpoint is written in the background."""

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations


@dataclass(frozen=True)
class Sizer:
    architecture: Architecture
    vocabulary: Vocabulary
    model: ModelConfig
    value_bytes: int
    on_gpu: bool = True
    """There, norms and the softmax are fused, and keep less."""
    _resident: dict[object, Memory] = field(default_factory=dict)

    @cached_property
    def _listed(self) -> ListedWeights:
        return list_weights(self.architecture, self.vocabulary)

    @cached_property
    def _trained(self) -> set[str]:
        return self.architecture.trained_parts(self.model) | {"new_rows"}

    def stage(
        self,
        layout: Layout,
        layers: Sequence[int],
        stage: int,
        batch: Work,
        count: int,
        is_recomputed: bool,
    ) -> Memory:
        """`batch` is the largest micro-batch, and `count` how many a step has."""
        key = (layout, tuple(layers), stage)
        if key not in self._resident:
            self._resident[key] = self._without_activations(layout, layers, stage)
        activations = self._activations(layout, layers, stage, batch, count, is_recomputed)
        return self._resident[key]._replace(activations=int(activations))

    def _without_activations(self, layout: Layout, layers: Sequence[int], stage: int) -> Memory:
        chunks = [
            self._chunk(layout, layers, at) for at in range(stage, layout.stages, layout.pipeline)
        ]
        held = sum(size for chunk in chunks for size in chunk.values())
        buffer = own = trained = 0
        for number, chunk in enumerate(chunks):
            for of_experts in (False, True):
                sizes = {
                    key: size
                    for key, size in chunk.items()
                    if part_of(key) in self._trained
                    and (".experts." in key and layout.expert > 1) == of_experts
                }
                ranks = layout.data // (layout.expert if of_experts else 1)
                padded, shares = self._buffer(
                    sizes, ranks, layout, has_buckets=stage == number == 0
                )
                buffer, trained = buffer + padded, trained + sum(sizes.values())
                own = own + np.tile(shares, layout.data // ranks)
        most, reference, fp8_copies = int(np.max(own)), 0, 0
        if self._has_live_reference:  # a model of its own is taken to be as large as the policy
            reference = held if self.model.dpo.ref_model else trained
        if self.model.fp8:  # Transformer Engine keeps each matrix in FP8, and its transpose too
            matrices = (n for chunk in chunks for key, n in chunk.items() if ".linear_" in key)
            fp8_copies = 2 * sum(matrices)
        return Memory(
            parameters=held,
            weights=(held + reference) * self.value_bytes + fp8_copies,
            gradients=4 * buffer,
            optimizer=(8 if self.value_bytes == 4 else 12)
            * most,  # two moments, and master weights
            activations=0,
            saving=12 * most,
        )

    @property
    def _has_live_reference(self) -> bool:
        dpo = self.model.dpo
        is_live = (
            dpo.sync_ref_model or dpo.generate_during_eval or dpo.precompute_ref_log_probs is False
        )
        return (
            self.model.objective == "dpo"
            and not dpo.reference_free
            and bool(is_live or self.architecture.lora)
        )

    def _chunk(self, layout: Layout, layers: Sequence[int], number: int) -> dict[str, int]:
        first, listed = sum(layers[:number]), self._listed
        groups = [listed.first] * (number == 0) + listed.layers[first : first + layers[number]]
        groups += [listed.last] * (number == layout.stages - 1)
        decoder = self.architecture.decoder
        experts = (decoder.num_moe_experts or 0) // layout.expert
        is_stacked = self.model.moe_grouped_gemm and layout.can_group_experts(decoder)
        sizes: Counter[str] = Counter()
        for key, shape in (item for group in groups for item in group.items()):
            parts = key.split(".")  # decoder.layers.N.mlp.experts.E.linear_fc1.weight
            if ".experts." in key and int(parts[5]) >= experts:
                continue
            if ".experts." in key and is_stacked:
                parts[5] = "0"
            sizes[".".join(parts)] += self._local_size(key, shape, layout)
        return sizes

    def _local_size(self, key: str, shape: Shape, layout: Layout) -> int:
        if key in (EMBEDDING, OUTPUT):
            return self.vocabulary.rows_per_rank(layout.tensor) * shape[1]
        return math.prod(shape) // (1 if split_axis(key) is None else layout.tensor)

    def _buffer(
        self, sizes: dict[str, int], ranks: int, layout: Layout, has_buckets: bool
    ) -> tuple[int, np.ndarray]:
        """The length of Megatron's padded buffer, and how many parameters each rank updates."""
        optim = self.model.optim
        is_tied = self.architecture.decoder.share_embeddings_and_output_weights
        limit = optim.bucket_cap_mb * 2**18 if optim.bucket_cap_mb else max(40e6, 1e6 * layout.data)
        buckets: list[list[int]] = [[]]
        for key, size in reversed(sizes.items()):
            is_alone = is_tied and layout.pipeline > 1 and key.startswith("embedding.")
            if is_alone:
                buckets += [[size], []]
                continue
            buckets[-1].append(size)
            if (
                optim.overlaps_reduction(layout.data)
                and has_buckets
                and _aligned(buckets[-1][:-1]) + size >= int(limit)
            ):
                buckets.append([])
        total, shares = 0, np.zeros(ranks, np.int64)
        for bucket in map(np.array, filter(None, buckets)):
            spans = -(-bucket // 64) * 64
            starts, step = spans.cumsum() - spans, math.lcm(ranks, 128)
            padded = int(-(-(starts[-1] + bucket[-1]) // step) * step)
            bounds = np.arange(ranks + 1)[:, None] * (padded // ranks)
            total = total + padded
            shares = shares + np.diff((bounds - starts).clip(0, bucket).sum(1))
        return total, shares

    def _activations(
        self,
        layout: Layout,
        layers: Sequence[int],
        stage: int,
        batch: Work,
        count: int,
        is_recomputed: bool,
    ) -> float:
        """What waits for its backward pass, and the largest thing that comes and goes."""
        shape, size = self.architecture.decoder, self.value_bytes
        layer = self._layer_values(layout) * batch.tokens * size
        boundary = (
            shape.hidden_size
            * batch.tokens
            * size
            / (layout.tensor if layout.sequence_parallel else 1)
        )
        later = layout.pipeline - stage - 1
        waiting = 2 * later + (layout.chunks - 1) * layout.pipeline if layout.chunks > 1 else later
        waiting = min(waiting + 1, count * layout.chunks)
        depth, group = max(layers[stage :: layout.pipeline]), 0
        recomputed = depth if is_recomputed else 0
        if is_recomputed:  # `group` layers are computed again at once
            group = min(self.model.activations_checkpoint_num_layers or 1, depth)
            if self.model.activations_checkpoint_method == "block":
                recomputed, group = group, 0  # by their turn, the later layers have made room
        kept = waiting * (recomputed * boundary + (depth - recomputed) * layer)
        passing = [layer * (1 + group)]
        if stage == 0 and self.architecture.tower:
            tower_kept, tower_passing = self._tower_values(batch.frames, is_recomputed, layout)
            kept += min(waiting, 2 * layout.pipeline) * tower_kept * size
            passing.append(tower_passing * size - kept / waiting)
        if later == 0 and not self.architecture.scores:
            rows = self.vocabulary.rows_per_rank(layout.tensor)
            logits = min(batch.targets * rows, _CHUNK_LOGITS) * (2 * size if self.on_gpu else 11)
            passing.append(logits)
        return kept + max(passing)

    def _layer_values(self, layout: Layout) -> float:
        """Kept per token. A linear layer keeps its input only for a weight that trains."""
        shape = self.architecture.decoder
        trains = bool(self._trained & {"llm", "adapter"})
        queries, keys = (
            n * shape.kv_channels for n in (shape.num_attention_heads, shape.num_query_groups)
        )
        # A CPU's norm also keeps its normalised input, for its own weight's gradient.
        keeps_normalised = "llm" in self._trained and not self.on_gpu
        norms = 2 * shape.hidden_size * (1 + trains + keeps_normalised)
        # Shared starts gather some keys and values twice, which the third `keys` allows for.
        attention = 2 * queries + 3 * keys + trains * queries * (not self.on_gpu)
        mlp = shape.ffn_hidden_size * (2 + trains)
        if shape.num_moe_experts:
            mlp = shape.moe_router_topk * (mlp + 2 * shape.hidden_size * layout.tensor)
        return (
            norms / (layout.tensor if layout.sequence_parallel else 1)
            + (attention + mlp) / layout.tensor
        )

    def _tower_values(
        self, frames: float, is_recomputed: bool, layout: Layout
    ) -> tuple[float, float]:
        """For one micro-batch's frames: kept, and passing."""
        tower, width = self.architecture.tower, self.architecture.decoder.hidden_size
        assert tower is not None
        patches = (tower.image_size // tower.patch_dim) ** 2
        projector = self.architecture.projector
        layer = (
            8 * tower.hidden_size
            + (3 if tower.activation == "quick_gelu" else 2) * tower.ffn_hidden_size
        )
        own_frames = math.ceil(frames / layout.tensor)
        kept = frames * (
            tower.hidden_size
            + width * max(2 * projector.linear_layers - 1, 1) / projector.merged_side**2
        )
        if "tower" in self._trained:
            kept += own_frames * tower.used_layers * (tower.hidden_size if is_recomputed else layer)
        return patches * kept, patches * layer * own_frames


def _aligned(sizes: list[int]) -> int:
    """Megatron starts each parameter at a multiple of 64."""
    return sum(-(-size // 64) * 64 for size in sizes)
