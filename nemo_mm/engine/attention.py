"""Attention over the segments of a packed sequence, with the causal mask aligned bottom right.

In shapes, T counts the queries, K the keys, H the heads and G the key heads. D is a head's width.
"""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from nemo_mm.data.sample import Ids
from nemo_mm.engine.context_parallel import gather_keys
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.engine.key_value_cache import KeyValueCache
from nemo_mm.engine.rotation import Rotation


@dataclass
class Segments(PackedSeqParams):
    """This describes the segments of a packed sequence to every attention layer.

    `qkv_format` stays unset: with `thd`, Megatron would derive positions of its own.
    """

    query_lengths: list[int] = field(default_factory=list)
    key_lengths: list[int] = field(default_factory=list)
    kv_indices: Tensor | None = None
    rotation: Tensor | None = None
    """Cosines and sines [2, T, 1, half the rotating width]. Megatron makes them in each layer."""
    sliding_rotation: Tensor | None = None
    """The same for layers with a window, if they have frequencies of their own."""
    deepstack: list[Tensor] = field(default_factory=list)
    """What each of the first layers adds to its output."""
    cache: KeyValueCache | None = None
    batch: DeviceBatch | None = None
    """The micro-batch. It is passed on here so that it also reaches a recomputed layer."""
    _runs: dict[int | None, "ImageRuns"] = field(default_factory=dict)

    @classmethod
    def of(cls, batch: DeviceBatch, rotation: Tensor | None = None) -> "Segments":
        host = batch.host
        queries = np.diff(host.cu_seqlens_q).tolist()
        keys = np.diff(host.cu_seqlens_kv).tolist()
        cu_seqlens_q = batch.put(host.cu_seqlens_q)
        return cls(
            cu_seqlens_q=cu_seqlens_q,
            # Equal `cu_seqlens` need only one copy to the device.
            cu_seqlens_kv=cu_seqlens_q if queries == keys else batch.put(host.cu_seqlens_kv),
            max_seqlen_q=max(queries),
            max_seqlen_kv=max(keys),
            query_lengths=queries,
            key_lengths=keys,
            kv_indices=None if host.kv_indices is None else batch.put(host.kv_indices),
            rotation=rotation,
            cache=batch.cache,
            batch=batch,
        )

    @property
    def _batch(self) -> DeviceBatch:
        assert self.batch is not None
        return self.batch

    @cached_property
    def key_places(self) -> Tensor:
        """Return each key's place in its segment [K]."""
        return self._batch.put(np.concatenate([np.arange(n) for n in self.key_lengths]))

    @cached_property
    def own_keys(self) -> Tensor:
        """Return each query's index among the keys [T]: a segment's own tokens are its last."""
        ends = self._batch.host.cu_seqlens_kv[1:]
        return self._batch.put(_ranges(ends - self.query_lengths, ends))

    def of_runs(self, window: int | None) -> "ImageRuns | None":
        """Return a segment for each run of an image's features, whose keys end with the run."""
        if len(self._batch.host.image_runs) and window not in self._runs:
            self._runs[window] = _image_runs(self._batch, window)
        return self._runs.get(window)


class ImageRuns(NamedTuple):
    segments: Segments
    queries: Tensor
    """The index of each query of these segments."""
    kept: Tensor
    """Which of those queries are this rank's own. The others only keep the mask aligned."""


def _image_runs(batch: DeviceBatch, window: int | None) -> ImageRuns:
    host, put = batch.host, batch.put
    starts, lengths = host.image_runs.T
    segment = host.cu_seqlens_q.searchsorted(starts, "right") - 1
    shift = host.cu_seqlens_kv[segment + 1] - host.cu_seqlens_q[segment + 1]
    firsts, ends = host.cu_seqlens_kv[segment], starts + shift + lengths
    if window:
        firsts = np.maximum(firsts, starts + shift - window + 1)
    kv_indices = np.arange(len(host.tokens)) if host.kv_indices is None else host.kv_indices
    # A run may go on at another context-parallel rank. A stand-in query goes with each key there.
    tails = batch.part.run_tails if batch.part else [np.arange(0)] * len(starts)
    keys, queries = [], []
    for start, length, first, end, tail in zip(starts, lengths, firsts, ends, tails, strict=True):
        keys.append(np.append(kv_indices[first:end], tail))
        queries.append(np.append(start + np.arange(length), np.full_like(tail, -1)))
    query_lengths, key_lengths = (list(map(len, of_runs)) for of_runs in (queries, keys))
    segments = Segments(
        cu_seqlens_q=put(np.cumsum([0, *query_lengths], dtype=np.int32)),
        cu_seqlens_kv=put(np.cumsum([0, *key_lengths], dtype=np.int32)),
        max_seqlen_q=max(query_lengths),
        max_seqlen_kv=max(key_lengths),
        query_lengths=query_lengths,
        key_lengths=key_lengths,
        kv_indices=put(np.concatenate(keys)),
    )
    joined = np.concatenate(queries)
    return ImageRuns(segments, put(joined.clip(0)), put(np.flatnonzero(joined >= 0)))


def _ranges(starts: Ids, ends: Ids) -> Ids:
    pairs = zip(starts, ends, strict=True)
    return np.concatenate([np.arange(start, end, dtype=np.int64) for start, end in pairs])


@dataclass(frozen=True, kw_only=True)
class AttentionSettings:
    kernel: str
    scale: float
    window: int | None = None
    """A query sees this many keys at most, its own included."""
    two_way_images: bool = False
    ahead: int = 0
    """A query also sees this many keys after its own. Only the call for images' runs sets it."""

    @property
    def window_size(self) -> tuple[int, int]:
        if self.window:
            return self.window - 1, self.ahead
        return -1, (-1 if self.ahead else 0)


class PackedAttention(torch.nn.Module):
    """This serves as Megatron's `core_attention`, with and without Transformer Engine."""

    def __init__(self, settings: AttentionSettings, config: Any, layer_number: int, **_: Any):
        super().__init__()
        self.settings, self.layer_number = settings, layer_number
        self._dropout: float = config.attention_dropout
        # Without sequence parallelism the default generator is the same on all tensor ranks.
        self._forks_generator = bool(self._dropout) and not config.sequence_parallel
        self.te = _te_attention(settings, config, layer_number) if settings.kernel == "te" else None

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: None,
        *,
        packed_seq_params: Segments,
        **_: Any,
    ) -> Tensor:
        segments = packed_seq_params
        query, key, value = query.squeeze(1), key.squeeze(1), value.squeeze(1)  # [T, H or G, D]
        has_own = self.settings.window and segments.sliding_rotation is not None
        if (rotation := segments.sliding_rotation if has_own else segments.rotation) is not None:
            query, key = Rotation.apply(query, key, rotation)
        if (cache := segments.cache) is not None:
            if cache.entering is None:
                groups = key.shape[1]
                query, key, value = (x.unflatten(1, (groups, -1)) for x in (query, key, value))
                scale, window = self.settings.scale, self.settings.window
                output = cache.attend(self.layer_number, query, key, value, scale, window)
                return output.reshape(len(query), 1, -1)
            cache.store_prompts(self.layer_number, key, value)
        value = value.contiguous()  # as a view it would keep the unrotated queries and keys alive
        if segments.batch and segments.batch.part:
            key, value = gather_keys(key, value)
        output = self._attend(query, key, value, segments, self.settings)
        if self.settings.two_way_images and (runs := segments.of_runs(self.settings.window)):
            again = self._attend_in_runs(query, key, value, runs).index_select(0, runs.kept)
            output = output.index_copy(0, runs.queries.index_select(0, runs.kept), again)
        return output.reshape(len(query), 1, -1)

    def _attend_in_runs(self, query: Tensor, key: Tensor, value: Tensor, runs: ImageRuns) -> Tensor:
        """Attend again for the images' tokens, each of which now sees up to the end of its run."""
        kernel, width = self.settings.kernel, query.shape[2]
        if kernel == "te":  # its masks cannot look ahead and keep a window aligned bottom right
            fits = query.is_cuda and width <= 256 and width % 8 == 0 and not self._dropout
            kernel = "flash" if fits else "sdpa"
        settings = replace(self.settings, kernel=kernel, ahead=runs.segments.max_seqlen_q - 1)
        query = query.index_select(0, runs.queries)
        return self._attend(query, key, value, runs.segments, settings)

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        segments: Segments,
        settings: AttentionSettings,
    ) -> Tensor:
        if segments.kv_indices is not None:
            key, value = (x.index_select(0, segments.kv_indices) for x in (key, value))  # [K, G, D]
        if self.te is not None and settings.kernel == "te":
            return self.te(
                *(tensor.contiguous() for tensor in (query, key, value)),
                cu_seqlens_q=segments.cu_seqlens_q,
                cu_seqlens_kv=segments.cu_seqlens_kv,
                max_seqlen_q=segments.max_seqlen_q,
                max_seqlen_kv=segments.max_seqlen_kv,
            ).reshape(query.shape)
        if settings.kernel == "flash":
            return flash_attention(query, key, value, segments, settings)
        with (
            tensor_parallel.get_cuda_rng_tracker().fork()
            if self._forks_generator and self.training
            else nullcontext()
        ):
            return plain_attention(
                query, key, value, segments, settings, self._dropout if self.training else 0.0
            )


def plain_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    settings: AttentionSettings,
    dropout: float = 0.0,
) -> Tensor:
    """Run SDPA one segment at a time. It is the CPU's kernel, and the reference for the others."""
    lengths = (segments.query_lengths, segments.key_lengths, segments.key_lengths)
    parts = (
        x.transpose(0, 1)[None].split(n, 2)
        for x, n in zip((query, key, value), lengths, strict=True)
    )
    outputs = []
    for q, k, v in zip(*parts, strict=True):  # [1, H or G, length, D]
        mask = _visible(q.shape[2], k.shape[2], settings, q.device)
        output = F.scaled_dot_product_attention(
            q, k, v, mask, dropout, is_causal=mask is None, scale=settings.scale, enable_gqa=True
        )
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


def _visible(
    queries: int, keys: int, settings: AttentionSettings, device: torch.device
) -> Tensor | None:
    """Return the mask [queries, keys], or None where SDPA's top-left causal mask will do."""
    window, ahead = settings.window, settings.ahead
    if queries == keys <= (window or keys) and not ahead:
        return None
    mask = torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries + ahead)
    return mask.triu(keys - queries - window + 1) if window else mask


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, settings: AttentionSettings
) -> Tensor:
    kernel, knows_groups = _varlen_kernel()
    if not knows_groups:  # torch 2.11 neither checks nor documents grouped queries
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    return kernel(
        *(tensor.contiguous() for tensor in (query, key, value)),
        *(segments.cu_seqlens_q, segments.cu_seqlens_kv),
        *(segments.max_seqlen_q, segments.max_seqlen_kv),
        scale=settings.scale,
        window_size=settings.window_size,
        **({"enable_gqa": True} if knows_groups else {}),
    )


@lru_cache
def _varlen_kernel() -> tuple[Callable[..., Any], bool]:
    from torch.nn.attention.varlen import varlen_attn

    return varlen_attn, "enable_gqa" in inspect.signature(varlen_attn).parameters


def _te_attention(settings: AttentionSettings, config: Any, layer_number: int) -> Any:
    """Build TE's attention directly: Megatron's wrapper cannot ask for the bottom-right mask."""
    from transformer_engine.pytorch import DotProductAttention

    return DotProductAttention(
        config.num_attention_heads,
        config.kv_channels,
        num_gqa_groups=config.num_query_groups,
        attention_dropout=config.attention_dropout,
        qkv_format="thd",
        attention_type="cross",  # else its unfused kernel takes a segment's keys for its queries
        attn_mask_type="padding_causal_bottom_right",
        window_size=settings.window_size,
        sequence_parallel=config.sequence_parallel,
        tp_size=config.tensor_model_parallel_size,
        tp_group=parallel_state.get_tensor_model_parallel_group(),
        get_rng_state_tracker=tensor_parallel.get_cuda_rng_tracker,
        layer_number=layer_number,
        softmax_scale=settings.scale,
    )
