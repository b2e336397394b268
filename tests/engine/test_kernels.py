"""The GPU's kernels. Without a GPU, their calls and their self-checks are tested."""

import sys
from contextlib import nullcontext
from dataclasses import replace
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from nemo_mm.checkpoint.resolve import resolve_model
from nemo_mm.config import load_config
from nemo_mm.data.batches.micro_batch import collate
from nemo_mm.data.sample import Sample
from nemo_mm.engine.parallel_dims import ParallelDims
from nemo_mm.errors import ConfigError
from nemo_mm.utils.files import read_metrics
from nemo_mm.utils.patching import Patches
from tests.support import models
from tests.support.ranks import (
    EXPERTS,
    OVERLAP,
    RECOMPUTE,
    SP,
    TIED,
    TP2,
    curve,
    run_ranks,
    settings,
    train,
    train_rank,
)


def _check(overrides, fault):
    from nemo_mm.engine import attention
    from nemo_mm.engine.kernel_check import check_attention

    def kernel(query, key, value, cu_q, cu_k, max_q, max_k, *, scale, window_size, enable_gqa):
        """Follows the documentation of torch's kernel, which has no CPU build."""
        assert cu_q.dtype == cu_k.dtype == torch.int32
        assert (max_q, max_k) == (cu_q.diff().max(), cu_k.diff().max())
        outputs = []
        for a, b, c, d in zip(cu_q, cu_q[1:], cu_k, cu_k[1:], strict=False):
            shift = 0 if fault == "top_left" else (d - c) - (b - a)
            distance = torch.arange(b - a)[:, None] + shift - torch.arange(d - c)
            left, right = (side if side >= 0 else max_k for side in window_size)
            visible = (distance >= -right) & (distance <= left)
            q, k, v = (x.transpose(0, 1) for x in (query[a:b], key[c:d], value[c:d]))
            k = k.detach() + 0 * k if fault == "no_gradient" else k
            sdpa = torch.nn.functional.scaled_dot_product_attention
            outputs.append(
                sdpa(q, k, v, visible, scale=scale, enable_gqa=enable_gqa).transpose(0, 1)
            )
        return torch.cat(outputs)

    attention._varlen_kernel = lambda: (kernel, True)
    with models.built(overrides) as (_, runtime, model):
        for window, two_way in product((None, 64), (False, True)):
            flash = replace(
                model.chunks[0].attention, kernel="flash", window=window, two_way_images=two_way
            )
            check_attention(flash, model.chunks[0].config, runtime.machine.device)
    return "passed"


def test_the_self_check_accepts_a_right_kernel_in_bf16(mixed_data):
    assert run_ranks(1, _check, settings("run", mixed_data, "trainer.precision=bf16"), None) == [
        "passed"
    ]


@pytest.mark.parametrize("fault", ["top_left", "no_gradient"])
def test_the_self_check_refuses_a_wrong_kernel(fault, mixed_data):
    with pytest.raises(ConfigError, match=r"differs from plain SDPA.*use_flash_attention=false"):
        run_ranks(1, _check, settings("run", mixed_data), fault)


def _check_grouped(is_broken):
    from nemo_mm.engine.kernel_check import check_grouped_products

    grouped_mm = torch.nn.functional.grouped_mm
    if is_broken:  # it gives each expert's last token to the next
        torch.nn.functional.grouped_mm = lambda a, b, offs: grouped_mm(
            a, b, offs=offs - torch.tensor([1, 1, 1, 0], dtype=offs.dtype)
        )
    check_grouped_products(torch.device("cpu"), torch.bfloat16)
    return "passed"


def test_the_self_check_of_the_grouped_product():
    assert run_ranks(1, _check_grouped, False) == ["passed"]
    with pytest.raises(ConfigError, match=r"moe_grouped_gemm=false"):
        run_ranks(1, _check_grouped, True)


def _with_fused_delta_rule(is_leaking):
    """Stand in for flash-linear-attention, which needs a GPU, with the rule token by token."""

    def kernel(query, key, value, *, g, beta, use_qk_l2norm_in_kernel, cu_seqlens):
        assert use_qk_l2norm_in_kernel and g.dtype == torch.float32
        query, key = (torch.nn.functional.normalize(x[0].float(), dim=2) for x in (query, key))
        starts, outputs = [0] if is_leaking else cu_seqlens.tolist(), []
        for at, (q, k, v) in enumerate(
            zip(query[..., None], key[..., None], value[0], strict=True)
        ):
            if at in starts:
                state = torch.zeros(*k.shape[:2], v.shape[1])
            state = state * g[0, at, :, None, None].exp()
            state = state + beta[0, at, :, None, None] * k * (v[:, None] - k.mT @ state)
            outputs.append((q.mT @ state)[:, 0] * q.shape[1] ** -0.5)
        return torch.stack(outputs)[None].to(value.dtype), None

    from nemo_mm.config.model_spec import DeltaNetSpec
    from nemo_mm.engine.kernel_check import check_delta_rule

    sys.modules["fla.ops.gated_delta_rule"] = SimpleNamespace(chunk_gated_delta_rule=kernel)
    sizes = DeltaNetSpec(key_heads=1, value_heads=2, key_width=16, value_width=8, taps=4)
    check_delta_rule(sizes, 2, torch.device("cpu"), torch.bfloat16)
    return "passed"


def test_the_self_check_refuses_a_delta_rule_whose_state_crosses_samples():
    assert run_ranks(1, _with_fused_delta_rule, False) == ["passed"]
    with pytest.raises(ConfigError, match=r"flash-linear-attention.*differs from plain torch"):
        run_ranks(1, _with_fused_delta_rule, True)


def _as_a_gpu_would(overrides):
    """Set up for a GPU, as far as that needs none."""
    from nemo_mm.engine import device_setup, layers
    from nemo_mm.engine.machine import Machine

    gpu = Machine(device=torch.device("cuda"), dtype=torch.bfloat16, attention="flash")
    torch.cuda.set_device = torch.cuda.device = lambda device: nullcontext()
    device_setup.set_up_device(gpu, Patches())
    config = load_config(overrides)
    shape = resolve_model(config.model).decoder
    built = [
        layers.megatron_config(shape, config.model, ParallelDims(), [4], machine)
        for machine in (gpu, replace(gpu, transformer_engine=True, attention="te"))
    ]
    return (
        torch.backends.cuda.cudnn_sdp_enabled(),
        {found.gradient_accumulation_fusion for found in built},
        {found.recompute_granularity for found in built},
    )


def test_a_gpu_fuses_gradient_sums_and_avoids_cudnn_plans_and_idle_recomputation(mixed_data):
    overrides = settings("run", mixed_data, "model.activations_checkpoint_granularity=selective")
    assert run_ranks(1, _as_a_gpu_would, overrides) == [(False, {True}, {None})]


@pytest.mark.parametrize("tensor", [1, 3, 8, 16])
def test_fp8_gets_its_rows_in_eights_on_every_tensor_rank(tensor):
    multiple = ParallelDims(tp=tensor, sequence_parallel=tensor > 1).token_multiple(fp8=True)
    ids = np.arange(70)
    assert len(collate([(0, Sample(ids, ids))], multiple).tokens) % (8 * tensor) == 0


def _built_under_a_strange_name(overrides):
    from nemo_mm.models import parameter_names

    parameter_names._RENAMED["linear_fc2."] = "linear_fc2.inner."
    train_rank(overrides)


def test_a_weight_with_an_unknown_name_is_refused(mixed_data):
    with pytest.raises(
        ConfigError, match=r"does not know: decoder\.layers\.0\.mlp\.linear_fc2\.in"
    ):
        run_ranks(1, _built_under_a_strange_name, settings("run", mixed_data))


def _train_with_fused_sums(overrides):
    """Only a GPU can add 16-bit products to float32, so this is the float32 case."""
    from nemo_mm.engine import fused_gradients, layers

    calls, add, options = [], fused_gradients.add_weight_gradient, layers._speed_options
    fused_gradients.add_weight_gradient = lambda *tensors: calls.append(add(*tensors))
    fused_gradients.install(Patches())
    layers._speed_options = lambda *given: options(*given) | {"gradient_accumulation_fusion": True}
    train_rank(overrides)
    return len(calls)


@pytest.mark.slow_matrix(every=2)
@pytest.mark.parametrize("layout", [OVERLAP, (TP2, SP, RECOMPUTE)], ids=["dp2", "tp2"])
def test_gradients_summed_inside_the_product_give_the_same_run(layout, mixed_data):
    options = (*EXPERTS, TIED, "trainer.max_steps=2")
    calls = run_ranks(2, _train_with_fused_sums, settings("run", mixed_data, *options, *layout))
    expected = curve(train("plain", mixed_data, *options))
    assert min(calls) > 0
    assert curve(read_metrics(Path("run/metrics.jsonl"))) == pytest.approx(expected, rel=1e-4)


def _train_without_fused_activations(overrides):
    from nemo_mm.engine import layers
    from nemo_mm.engine.machine import Machine

    options, gpu = layers._speed_options, Machine(device=torch.device("cuda"), dtype=torch.float32)
    layers._speed_options = lambda *given: (
        options(*given)
        | {"bias_activation_fusion": options(*given[:-1], gpu)["bias_activation_fusion"]}
    )
    for module in ("megatron.core.transformer.mlp", "nemo_mm.engine.grouped_experts"):
        vars(sys.modules[module]).update(bias_swiglu_impl=None, weighted_bias_swiglu_impl=None)
    train_rank(overrides)


def test_a_gpu_without_a_compiler_calls_no_fused_activation(mixed_data):
    options = (*EXPERTS, "trainer.max_steps=2", "model.compile_kernels=false")
    run_ranks(1, _train_without_fused_activations, settings("run", mixed_data, *options))
    expected = curve(train("plain", mixed_data, *options))
    assert curve(read_metrics(Path("run/metrics.jsonl"))) == pytest.approx(expected, rel=1e-4)
