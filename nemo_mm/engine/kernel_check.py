"""Before step 1, compare the GPU's kernels with plain torch."""

from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_mm.data.batches.micro_batch import collate
from nemo_mm.data.sample import Sample
from nemo_mm.engine.attention import AttentionSettings, PackedAttention, rotate
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.engine.fused_gradients import add_weight_gradient
from nemo_mm.engine.head import logit_gradients, summarise_logits
from nemo_mm.errors import ConfigError, first_line

_TOLERANCE = 0.03  # bf16 rounding gives about 0.005, and a misaligned mask about 1


def check_compiled(device: torch.device, dtype: torch.dtype) -> None:
    generator = torch.Generator().manual_seed(0)
    heads, logits, rows = (
        torch.randn(size, generator=generator).to(device) for size in ((9, 4, 16), (9, 40), (2, 9))
    )
    logits, is_padding = logits.to(dtype), torch.arange(40, device=device) > 35
    calls: list[tuple[Any, ...]] = [
        (
            rotate,
            heads.to(dtype),
            heads[:, :2].to(dtype),
            torch.stack([heads.cos(), heads.sin()])[:, :, :1, :8],
        ),
        (summarise_logits, logits, is_padding, True),
        (
            logit_gradients,
            logits,
            is_padding,
            rows[0].exp() + 3,
            torch.arange(9, device=device),
            rows[1],
        ),
    ]
    for function, *arguments in calls:
        try:
            torch.testing.assert_close(
                function(*arguments),
                function.__wrapped__(*arguments),
                rtol=_TOLERANCE,
                atol=_TOLERANCE,
            )
        except (RuntimeError, AssertionError) as failure:
            raise ConfigError(
                f"The compiled {function.__name__} fails here ({first_line(failure)}). Install gcc "
                "and Python's headers, or set model.compile_kernels=false."
            ) from failure


def check_gradient_sums(device: torch.device, dtype: torch.dtype) -> None:
    values = torch.randn(3, 16, 16, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    total, inputs, upstream = values.float().clone()
    expected = total + upstream.T @ inputs
    try:
        add_weight_gradient(values[1], values[2], total)
        torch.testing.assert_close(total, expected, rtol=_TOLERANCE, atol=_TOLERANCE)
    except (RuntimeError, TypeError, AssertionError) as failure:
        raise ConfigError(
            f"Adding up gradients inside the matrix product fails here ({first_line(failure)}). "
            "Set model.gradient_accumulation_fusion=false."
        ) from failure


def check_attention(settings: AttentionSettings, config: Any, device: torch.device) -> None:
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
    """The largest relative error of output and gradients, on a pack with a shared prompt."""
    settings = replace(settings, window=settings.window and 16)
    config = copy(config)
    config.attention_dropout = 0.0
    ids = np.arange(70)
    pack = collate([(0, Sample(ids[:38], ids[:38])), (1, Sample(ids, ids, answer_starts=(30, 49)))])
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
    found = _run(PackedAttention(settings, config, 1), inputs, batch)
    reference = PackedAttention(replace(settings, kernel="sdpa"), config, 1)
    expected = _run(reference, [tensor.float() for tensor in inputs], batch)
    errors = [(a.float() - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)]
    return torch.stack(errors).max().item()


def _run(attention: PackedAttention, inputs: list[Tensor], batch: DeviceBatch) -> list[Tensor]:
    leaves = [tensor.clone().requires_grad_() for tensor in inputs[:3]]
    output = attention(*leaves, None, packed_seq_params=batch.segments())
    return [output.detach(), *torch.autograd.grad(output, leaves, inputs[3].flatten(2))]
