"""Before step 1, compare the GPU's kernels with plain torch."""

from collections.abc import Callable, Iterable, Iterator
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_mm.config.model_spec import DeltaNetSpec
from nemo_mm.data.batches.micro_batch import collate
from nemo_mm.data.sample import MediaItem, PlaceholderSpan, Sample
from nemo_mm.engine.attention import AttentionSettings, PackedAttention, Segments
from nemo_mm.engine.delta_rule import DeltaInputs, fused_delta_rule, plain_delta_rule
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.engine.fused_gradients import add_weight_gradient
from nemo_mm.engine.grouped_experts import grouped_linear
from nemo_mm.engine.head import VocabularyShard, logit_gradients, summarise_logits
from nemo_mm.engine.quantization import Quantized, quantizer_for
from nemo_mm.engine.rotation import rotate
from nemo_mm.engine.tower_attention import Spans, TowerAttention, plain_attention
from nemo_mm.errors import ConfigError, first_line

_TOLERANCE = 0.03  # bf16 rounding gives about 0.005, and a misaligned mask about 1

Call = tuple[Any, ...]
"""A compiled function, followed by its arguments."""
_TOKENS = 500  # Inductor tunes a kernel for the size of its first call, so this is realistic


def rotation_calls(
    config: Any, rotation: Callable[[Tensor], Tensor], device: torch.device
) -> Iterator[Call]:
    """Yield the forward and backward calls of `rotate`, with the strides that training has."""
    groups, width = config.num_query_groups // config.tensor_model_parallel_size, config.kv_channels
    queries = config.num_attention_heads // config.num_query_groups * width
    # Megatron cuts the heads out of one product, and Dynamo compiles for their strides.
    joined = _noise((_TOKENS, groups, queries + 2 * width), device, config.params_dtype)
    query, key, _ = joined.split([queries, width, width], 2)
    heads = [query.reshape(_TOKENS, -1, width), key]
    dense = [tensor.contiguous() for tensor in heads]
    cos, sin = rotation(torch.arange(_TOKENS, device=device))
    yield rotate, *(dense if config.qk_layernorm else heads), cos, sin, 1
    yield rotate, *dense, cos, sin, -1


def head_calls(weight: Tensor, shard: VocabularyShard) -> Iterator[Call]:
    """Yield calls of the LM head's compiled functions, for this rank's vocab rows."""
    logits = _noise((_TOKENS, len(weight)), weight.device, weight.dtype)
    upstream = _noise((_TOKENS,), weight.device, torch.float32)
    targets = torch.arange(_TOKENS, device=weight.device)
    yield summarise_logits, logits, shard.real_rows, False
    yield summarise_logits, logits, shard.real_rows, True
    yield logit_gradients, logits, shard.real_rows, upstream.exp() + 3, targets, upstream


def check_compiled(calls: Iterable[Call]) -> None:
    """Raise `ConfigError` unless each compiled function agrees with its eager version."""
    for function, *arguments in calls:
        try:
            _assert_close(function(*arguments), function.__wrapped__(*arguments))
        except (RuntimeError, AssertionError) as failure:
            raise ConfigError(
                f"The compiled {function.__name__} fails here ({first_line(failure)}). Install gcc "
                "and Python's headers, or set model.compile_kernels=false."
            ) from failure


def check_grouped_products(device: torch.device, dtype: torch.dtype) -> None:
    """Raise `ConfigError` unless the grouped GEMM agrees with one product per expert."""
    counts = [5, 0, 1, 19]  # odd numbers of tokens, and an expert with none
    hidden = _noise((sum(counts), 24), device, dtype).requires_grad_()
    weight = _noise((len(counts) * 40, 24), device, dtype) / 8
    ends = torch.tensor(counts, device=device).cumsum(0, dtype=torch.int32)
    pairs = zip(hidden.split(counts), weight.chunk(len(counts)), strict=True)
    expected = torch.cat([tokens @ matrix.T for tokens, matrix in pairs])
    try:
        actual = grouped_linear(hidden, weight, counts, ends, is_fused=False)
        _assert_close(actual, expected)
        _assert_close(*(torch.autograd.grad(y, hidden, expected) for y in (actual, expected)))
    except (RuntimeError, AssertionError) as failure:
        raise ConfigError(
            f"The experts' grouped product fails here ({first_line(failure)}). Set "
            "model.moe_grouped_gemm=false."
        ) from failure


def check_dequantization(bits: int, device: torch.device, dtype: torch.dtype) -> None:
    """Raise `ConfigError` unless the device dequantises as the host does."""
    quantizer, columns = quantizer_for(bits, 192), slice(32, 192)
    quantized = quantizer.quantize(_noise((24, 192), torch.device("cpu"), dtype), columns)
    try:
        moved = Quantized(*(tensor.to(device) for tensor in quantized))
        actual = quantizer.dequantize(moved, columns, dtype).cpu()
        _assert_close(actual, quantizer.dequantize(quantized, columns, dtype))
    except (RuntimeError, AssertionError) as failure:
        raise ConfigError(
            f"Dequantising {bits}-bit weights fails here ({first_line(failure)}). Install a "
            "bitsandbytes that was built for this GPU, or change model.peft.quantization_bit."
        ) from failure


def _noise(shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)


def _assert_close(actual: Any, expected: Any) -> None:
    torch.testing.assert_close(actual, expected, rtol=_TOLERANCE, atol=_TOLERANCE)


def check_gradient_sums(device: torch.device, dtype: torch.dtype) -> None:
    """Raise `ConfigError` unless fused gradient accumulation agrees with a plain sum."""
    values = _noise((3, 16, 16), device, dtype)
    total, inputs, upstream = values.float().clone()
    expected = total + upstream.T @ inputs
    try:
        add_weight_gradient(values[1], values[2], total)
        _assert_close(total, expected)
    except (RuntimeError, TypeError, AssertionError) as failure:
        raise ConfigError(
            f"Adding up gradients inside the matrix product fails here ({first_line(failure)}). "
            "Set model.gradient_accumulation_fusion=false."
        ) from failure


def check_tower(attention: TowerAttention, device: torch.device, dtype: torch.dtype) -> None:
    """Raise `ConfigError` unless a packed tower's rotation and attention agree with plain torch."""
    joined = _noise((_TOKENS, 3, attention.heads, attention.head_width), device, dtype)
    heads = [tensor.contiguous().requires_grad_() for tensor in joined.unbind(1)]
    angles = _noise((_TOKENS, 1, attention.head_width // 2), device, torch.float32)
    cos, sin = torch.stack([angles.cos(), angles.sin()])
    check_compiled(
        [(rotate, *joined.unbind(1)[:2], cos, sin, 1), (rotate, *heads[:2], cos, sin, -1)]
    )
    spans = Spans.of([4, 64, 64, _TOKENS - 132], lambda array: torch.from_numpy(array).to(device))
    expected = plain_attention(heads[0].float(), heads[1].float(), heads[2].float(), spans)
    try:
        actual, upstream = attention(*heads, spans).float(), expected.detach()
        _assert_close(actual, expected)
        gradients = (torch.autograd.grad(y, heads, upstream) for y in (actual, expected))
        for found, right in zip(*gradients, strict=True):
            assert (found - right).norm() < _TOLERANCE * right.norm(), "its gradients differ"
    except (RuntimeError, ValueError, TypeError, AssertionError) as failure:
        raise ConfigError(
            f"The tower's attention kernel fails here ({first_line(failure)}). Set "
            "model.use_flash_attention=false."
        ) from failure


def check_delta_rule(
    sizes: DeltaNetSpec, heads: int, device: torch.device, dtype: torch.dtype
) -> None:
    """Raise `ConfigError` unless flash-linear-attention's kernel agrees with plain torch."""
    lengths, widths = [70, 1, _TOKENS - 71], [sizes.key_width] * 2 + [sizes.value_width] * 2
    noise = _noise((_TOKENS, heads, sum(widths) + 2), device, dtype)
    query, key, value, upstream, decay, beta = noise.split([*widths, 1, 1], 2)
    # A slow decay lets a state that leaks into the next segment show.
    given = (query, key, value, -0.01 * decay[..., 0].float().abs(), beta[..., 0].sigmoid())
    inputs = DeltaInputs(*(tensor.contiguous().requires_grad_() for tensor in given))
    bounds = torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32, device=device)
    try:
        found, expected = (
            [output.detach(), *torch.autograd.grad(output, inputs, upstream)]
            for output in (fused_delta_rule(inputs, bounds), plain_delta_rule(inputs, lengths)[0])
        )
        for ours, right in zip(found, expected, strict=True):
            error = (ours.float() - right).norm() / right.float().norm()
            assert error < _TOLERANCE, f"it differs from plain torch by {error:.1%}"
    except Exception as failure:  # Triton's compiler raises kinds of its own
        raise ConfigError(
            f"The delta rule of flash-linear-attention fails here ({first_line(failure)}). "
            "Upgrade or remove that package, or set model.use_flash_attention=false."
        ) from failure


def check_attention(settings: AttentionSettings, config: Any, device: torch.device) -> None:
    """Raise `ConfigError` unless the chosen attention kernel agrees with plain SDPA."""
    way_out = (
        "model.transformer_engine=false"
        if settings.kernel == "te"
        else "model.use_flash_attention=false"
    )
    try:
        error = attention_error(settings, config, device)
    except (RuntimeError, ValueError, TypeError, AssertionError) as failure:
        raise ConfigError(
            f"The {settings.kernel} attention kernel fails here ({first_line(failure)}). Set "
            f"{way_out}."
        ) from failure
    if not error < _TOLERANCE:
        raise ConfigError(
            f"The {settings.kernel} attention kernel differs from plain SDPA by {error:.1%} on a "
            f"test pack, so it would train wrongly. Set {way_out}."
        )


def attention_error(settings: AttentionSettings, config: Any, device: torch.device) -> float:
    """Return the largest relative error of the output and the gradients against SDPA.

    The test input is a packed sequence with a shared prefix, and images longer than the window.
    """
    settings = replace(settings, window=settings.window and 16)
    config = copy(config)
    # With dropout Transformer Engine takes another kernel. This rate selects it, and drops nothing.
    config.attention_dropout = min(config.attention_dropout, 1e-12)
    ids = np.arange(70)
    images = [MediaItem("image", name, 1) for name in "ab"]
    spans = [PlaceholderSpan(0, 2, 18), PlaceholderSpan(1, 22, 5)]
    pair = Sample(ids, ids, images, spans, answer_starts=(30, 49))
    pack = collate([(0, Sample(ids[:38], ids[:38])), (1, pair)])
    heads = (config.num_attention_heads, config.num_query_groups, config.num_query_groups)
    generator = torch.Generator().manual_seed(0)
    inputs = [
        torch.randn(
            len(pack.tokens),
            1,
            count // config.tensor_model_parallel_size,
            config.kv_channels,
            generator=generator,
        ).to(device, config.params_dtype)
        for count in (*heads, heads[0])
    ]
    batch = DeviceBatch(pack, device)
    actual = _run(PackedAttention(settings, config, 1), inputs, batch)
    reference = PackedAttention(replace(settings, kernel="sdpa"), config, 1).eval()
    expected = _run(reference, [tensor.float() for tensor in inputs], batch)
    errors = [(a.float() - b).norm() / b.norm() for a, b in zip(actual, expected, strict=True)]
    return torch.stack(errors).max().item()


def _run(attention: PackedAttention, inputs: list[Tensor], batch: DeviceBatch) -> list[Tensor]:
    leaves = [tensor.clone().requires_grad_() for tensor in inputs[:3]]
    output = attention(*leaves, None, packed_seq_params=Segments.of(batch))
    return [output.detach(), *torch.autograd.grad(output, leaves, inputs[3].flatten(2))]
