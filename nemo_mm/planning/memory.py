"""Estimate the memory that one rank of each pipeline stage needs."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.model_spec import DeltaNetSpec, ModelSpec, Vocabulary, part_of
from nemo_mm.data.batches.stats import BatchStats
from nemo_mm.engine.parallel_dims import ParallelDims
from nemo_mm.engine.quantization import quantizer_for
from nemo_mm.engine.shards import Shape
from nemo_mm.models.family import PLAIN, family_of
from nemo_mm.models.quantized_base import quantized_weights
from nemo_mm.models.weight_list import EMBEDDING, OUTPUT, ListedWeights, list_weights, split_axis
from nemo_mm.objectives.base import make_objective

_CHUNK_LOGITS = 1 << 26  # as in the engine's head
_WAITING_BYTES = 1 << 30  # as in the spread tower


class Memory(NamedTuple):
    """One rank's memory, in bytes."""

    parameters: int
    """The number of parameters on the rank: a count, unlike the other fields."""
    weights: int
    gradients: int
    optimizer: int
    activations: int
    saving: int
    """The host memory in use while a checkpoint is written in the background."""

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations


@dataclass(frozen=True)
class MemoryEstimator:
    spec: ModelSpec
    vocabulary: Vocabulary
    model: ModelConfig
    value_bytes: int
    on_gpu: bool = True
    """Whether the job runs on GPUs, where norms and the softmax are fused and keep less."""
    _resident: dict[object, Memory] = field(default_factory=dict)

    @cached_property
    def _listed(self) -> ListedWeights:
        return list_weights(self.spec, self.vocabulary)

    @cached_property
    def _trained(self) -> set[str]:
        return self.spec.trained_parts(self.model) | {"new_rows"}

    @cached_property
    def _quantized(self) -> dict[str, Shape]:
        """Return the whole shape of each quantised weight, with its blocks along the last axis."""
        shapes, is_transposed = self._listed.all(), quantized_weights(self.spec)
        return {key: shapes[key][:: -1 if is_transposed[key] else 1] for key in is_transposed}

    def stage(
        self,
        dims: ParallelDims,
        layers: Sequence[int],
        stage: int,
        batch: BatchStats,
        count: int,
        is_recomputed: bool,
    ) -> Memory:
        """Estimate the memory of one rank of a pipeline stage.

        `batch` is the largest micro-batch, and `count` the number of micro-batches in a step.
        """
        key = (dims, tuple(layers), stage)
        if key not in self._resident:
            self._resident[key] = self._without_activations(dims, layers, stage)
        activations = self._activations(dims, layers, stage, batch, count, is_recomputed)
        resident = self._resident[key]
        return resident._replace(activations=resident.activations + int(activations))

    def _without_activations(self, dims: ParallelDims, layers: Sequence[int], stage: int) -> Memory:
        chunks = [self._chunk(dims, layers, at) for at in range(stage, dims.stages, dims.pp)]
        held = sum(size for chunk in chunks for size in chunk.values())
        if dims.spreads_tower and stage:
            tower = (shape for key, shape in self._listed.first.items() if part_of(key) == "tower")
            held += sum(map(math.prod, tower))
        buffer = updated_per_rank = trained = 0
        for number, chunk in enumerate(chunks):
            for of_experts in (False, True):
                sizes = {
                    key: size
                    for key, size in chunk.items()
                    if part_of(key) in self._trained
                    and (".experts." in key and dims.ep > 1) == of_experts
                }
                ranks = dims.replicas // (dims.ep if of_experts else 1)
                padded, shares = self._buffer(sizes, ranks, dims, has_buckets=stage == number == 0)
                buffer, trained = buffer + padded, trained + sum(sizes.values())
                updated_per_rank = updated_per_rank + np.tile(shares, dims.replicas // ranks)
        most_updated, reference, fp8_copies = int(np.max(updated_per_rank)), 0, 0
        options = make_objective(self.model).reference
        if options and options.stays_in_memory(self.spec):
            # A separate reference model is taken to be as large as the policy.
            reference = held if options.model else trained
        if self.model.fp8:  # Transformer Engine keeps each matrix in FP8, and its transpose too
            matrices = (n for chunk in chunks for key, n in chunk.items() if ".linear_" in key)
            fp8_copies = 2 * sum(matrices)
        quantized = {k: n for chunk in chunks for k, n in chunk.items() if k in self._quantized}
        codes = sum(self._quantized_bytes(key, size, dims) for key, size in quantized.items())
        dense = held - sum(quantized.values())
        return Memory(
            parameters=held,
            weights=(dense + reference) * self.value_bytes + codes + fp8_copies,
            gradients=4 * buffer,
            # Two moments, and master weights.
            optimizer=(8 if self.value_bytes == 4 else 12) * most_updated,
            # A product dequantises its weight, and drops the values again.
            activations=max(quantized.values(), default=0) * self.value_bytes,
            saving=12 * most_updated,
        )

    def _chunk(self, dims: ParallelDims, layers: Sequence[int], number: int) -> dict[str, int]:
        """Count the elements that one rank holds of each weight in a pipeline chunk."""
        first, listed = sum(layers[:number]), self._listed
        groups = [listed.first] if number == 0 else []
        groups += listed.layers[first : first + layers[number]]
        if number == dims.stages - 1:
            groups.append(listed.last)
        decoder = self.spec.decoder
        experts = (decoder.num_moe_experts or 0) // dims.ep
        is_stacked = self.model.moe_grouped_gemm and dims.can_group_experts(decoder)
        sizes: Counter[str] = Counter()
        for key, shape in (item for group in groups for item in group.items()):
            parts = key.split(".")  # decoder.layers.N.mlp.experts.E.linear_fc1.weight
            if experts and ".experts." in key and int(parts[5]) >= experts:
                continue
            if ".experts." in key and is_stacked:
                parts[5] = "0"
            sizes[".".join(parts)] += self._local_size(key, shape, dims)
        return sizes

    def _local_size(self, key: str, shape: Shape, dims: ParallelDims) -> int:
        if key in (EMBEDDING, OUTPUT):
            return self.vocabulary.rows_per_rank(dims.tp) * shape[1]
        return math.prod(shape) // (1 if split_axis(key) is None else dims.tp)

    def _quantized_bytes(self, key: str, size: int, dims: ParallelDims) -> int:
        """Count the codes and scales for `size` values, on the tensor rank that has the most."""
        width = self._quantized[key][-1]
        quantizer = quantizer_for(self.spec.quantization_bit, width)
        own = width // dims.tp if split_axis(key) == 1 else width
        row = max(quantizer.row_bytes(slice(at, at + own)) for at in range(0, width, own))
        return size // own * row

    def _buffer(
        self, sizes: dict[str, int], ranks: int, dims: ParallelDims, has_buckets: bool
    ) -> tuple[int, np.ndarray]:
        """Return the length of Megatron's padded buffer, and the parameters each rank updates."""
        optim = self.model.optim
        is_tied = self.spec.decoder.share_embeddings_and_output_weights
        limit = (
            optim.bucket_cap_mb * 2**18 if optim.bucket_cap_mb else max(40e6, 1e6 * dims.replicas)
        )
        buckets: list[list[int]] = [[]]
        for key, size in reversed(sizes.items()):
            is_alone = is_tied and dims.pp > 1 and key.startswith("embedding.")
            if is_alone:
                buckets += [[size], []]
                continue
            buckets[-1].append(size)
            if (
                optim.overlaps_reduction(dims.replicas)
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
        dims: ParallelDims,
        layers: Sequence[int],
        stage: int,
        batch: BatchStats,
        count: int,
        is_recomputed: bool,
    ) -> float:
        """Estimate the bytes kept for the backward pass, plus the largest temporary allocation."""
        decoder, size = self.spec.decoder, self.value_bytes
        tokens = batch.tokens / dims.cp
        layer = self._layer_values(dims) * tokens * size
        if dims.cp > 1:  # a rank's two blocks attend to about as many keys as there are tokens
            keys = 2 * decoder.num_query_groups * decoder.kv_channels / dims.tp
            layer += keys * batch.tokens * size
        boundary = decoder.hidden_size * tokens * size / (dims.tp if dims.sequence_parallel else 1)
        later = dims.pp - stage - 1
        waiting = 2 * later + (dims.vpp - 1) * dims.pp if dims.vpp > 1 else later
        waiting = min(waiting + 1, count * dims.vpp)
        depth, group = max(layers[stage :: dims.pp]), 0
        recomputed = depth if is_recomputed else 0
        if is_recomputed:  # `group` layers are computed again at once
            group = min(self.model.activations_checkpoint_num_layers or 1, depth)
            if self.model.activations_checkpoint_method == "block":
                recomputed, group = group, 0  # by their turn, the later layers have made room
        kept = waiting * (recomputed * boundary + (depth - recomputed) * layer)
        transient = [layer * (1 + group)]
        if sizes := decoder.delta_net:  # torch's scan makes about ten float32 copies of its inputs
            widths = sizes.value_heads * (sizes.key_width + sizes.value_width)
            transient.append(layer * group + 40 * widths * batch.tokens / dims.tp)
        if stage == 0 and self.spec.tower:
            tower_kept, tower_transient = self._tower_values(batch.frames, is_recomputed, dims)
            kept += min(waiting, 2 * dims.pp) * tower_kept * size
            kept += min(waiting, 2 * dims.pp) * decoder.deepstack_layers * boundary
            if dims.spreads_tower:  # the step's features wait here
                per_frame = family_of(self.spec).encoder_cost(self.spec, False).layer_inputs * size
                kept += min(count * batch.frames / dims.frame_ranks * per_frame, _WAITING_BYTES)
            transient.append(tower_transient * size - kept / waiting)
        if later == 0 and not self.spec.scores:
            vocab_rows = self.vocabulary.rows_per_rank(dims.tp)
            logits = min(batch.targets * vocab_rows, _CHUNK_LOGITS) * (
                2 * size if self.on_gpu else 11
            )
            transient.append(logits)
            if self.spec.family == PLAIN:  # its module makes all logits at once, and may cap them
                kept += 3 * batch.targets * vocab_rows * size
        return kept + max(transient)

    def _layer_values(self, dims: ParallelDims) -> float:
        """Count the values that an average layer keeps per token for the backward pass.

        A linear layer keeps its input only for a weight that trains.
        """
        decoder = self.spec.decoder
        trains = bool(self._trained & {"llm", "adapter"})
        queries, keys = (
            n * decoder.kv_channels for n in (decoder.num_attention_heads, decoder.num_query_groups)
        )
        # A CPU's norm also keeps its normalised input, for its own weight's gradient.
        keeps_normalised = "llm" in self._trained and not self.on_gpu
        norms = 2 * decoder.hidden_size * (1 + int(trains) + int(keeps_normalised))
        if decoder.post_norms:  # their outputs go only into sums, which keep nothing
            norms += 2 * decoder.hidden_size * (1 + int(keeps_normalised))
        if decoder.normalization == "rmsnorm1p" and "llm" in self._trained and self.on_gpu:
            norms += (4 if decoder.post_norms else 2) * decoder.hidden_size
        # Prefix sharing gathers some keys and values twice, which the third `keys` allows for.
        attention: float = 2 * queries + 3 * keys + (queries if trains and not self.on_gpu else 0)
        if decoder.qk_norm:  # their input is a view, which keeps the whole projection
            attention += queries + 2 * keys
        if decoder.attention_gate:  # the gate, its float32 sigmoid, and the gated output
            attention += 4 * queries
        if sizes := decoder.delta_net:
            attention += decoder.share_of("linear_attention") * (_delta_values(sizes) - attention)
        mlp = decoder.ffn_hidden_size * (3 if trains else 2)
        if decoder.num_moe_experts:
            mlp = decoder.moe_router_topk * (mlp + 2 * decoder.hidden_size * dims.tp)
        if decoder.shared_expert_size:  # its gate keeps its output
            mlp += decoder.shared_expert_size * (3 if trains else 2) + decoder.hidden_size
        return norms / (dims.tp if dims.sequence_parallel else 1) + (attention + mlp) / dims.tp

    def _tower_values(
        self, frames: float, is_recomputed: bool, dims: ParallelDims
    ) -> tuple[float, float]:
        """Count the tower's kept and transient values for one micro-batch's frames."""
        trains = self.spec.tower_changes(self.model)
        cost = family_of(self.spec).encoder_cost(self.spec, trains)
        local_frames = math.ceil(frames / dims.frame_ranks)
        kept = frames * cost.projector_activations
        if trains:
            per_layer = cost.layer_inputs if is_recomputed else cost.layer_activations
            kept += local_frames * cost.num_layers * per_layer
        return kept, local_frames * cost.layer_activations


def _delta_values(sizes: DeltaNetSpec) -> int:
    """Count what a delta net keeps per token, with flash-linear-attention's kernel or without."""
    scanned = sizes.value_heads * (2 * sizes.key_width + sizes.value_width)
    # The scan's output, and the steps of the gated norm.
    return sizes.projected_width + scanned + 4 * sizes.value_heads * sizes.value_width


def _aligned(sizes: list[int]) -> int:
    """Sum the sizes, each rounded up to 64: Megatron starts each parameter at such a multiple."""
    return sum(-(-size // 64) * 64 for size in sizes)
