"""The GPU's kernels. Without a GPU, their calls are checked on fake tensors."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from nemo_mm.data.batches.micro_batch import collate
from nemo_mm.data.sample import Sample
from nemo_mm.errors import ConfigError
from nemo_mm.training.reports.metrics_file import read_metrics
from tests.support import models
from tests.support.ranks import (
    EXPERTS,
    OVERLAP,
    RECOMPUTE,
    SP,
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
            visible = (distance >= -window_size[1]) & (
                (distance <= window_size[0]) | (window_size[0] < 0)
            )
            q, k, v = (x.transpose(0, 1) for x in (query[a:b], key[c:d], value[c:d]))
            k = k.detach() + 0 * k if fault == "no_gradient" else k
            sdpa = torch.nn.functional.scaled_dot_product_attention
            outputs.append(
                sdpa(q, k, v, visible, scale=scale, enable_gqa=enable_gqa).transpose(0, 1)
            )
        return torch.cat(outputs)

    attention._varlen_kernel = lambda: (kernel, True)
    with models.built(overrides) as (_, runtime, model):
        for window in (None, 64):
            flash = replace(model.chunks[0].attention, kernel="flash", window=window)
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


def _on_fake_tensors(overrides):
    """Fake tensors have no values, so a wait for the device raises."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    from nemo_mm.engine import cpu_stand_in
    from nemo_mm.engine.device_batch import DeviceBatch

    ids = np.arange(70)
    with models.built(overrides) as (job, _, model):
        pictured = job.data.corpus.parts[0].samples(0)[0]
        batch = collate([(0, pictured), (1, Sample(ids, ids, answer_starts=(30, 49)))])
        batch = replace(
            batch, pixels=[job.data.corpus.parts[0].library.load(m) for m in batch.media]
        )
        stage, meta = model.chunks[0], torch.device("meta")
        for layer in stage.decoder.layers:
            core = layer.self_attention.core_attention
            core.settings = replace(core.settings, kernel="flash")
        stage.to(meta)
        for holder in (stage.rotary, stage.media.tower, stage.output_layer):
            vars(holder).update(
                {k: v.to(meta) for k, v in vars(holder).items() if torch.is_tensor(v)}
            )
        cpu_stand_in.DEVICE = meta
        with FakeTensorMode(allow_non_fake_inputs=True):
            log_probs = stage(DeviceBatch(batch, meta))
            gradients = torch.autograd.grad(log_probs.sum(), list(stage.parameters()))
        return (
            log_probs.shape == (len(batch.targets),),
            log_probs.dtype,
            {g.dtype for g in gradients},
        )


def test_a_micro_batch_runs_through_flash_attention_without_waiting_for_the_device(mixed_data):
    overrides = settings("run", mixed_data, "trainer.precision=bf16")
    assert run_ranks(1, _on_fake_tensors, overrides) == [(True, torch.float32, {torch.bfloat16})]


def _train_with_fused_sums(overrides):
    """Only a GPU can add 16-bit products to float32, so this is the float32 case."""
    from nemo_mm.engine import fused_gradients, layers

    calls, add, options = [], fused_gradients.add_weight_gradient, layers._speed_options
    fused_gradients.add_weight_gradient = lambda *tensors: calls.append(add(*tensors))
    fused_gradients.install()
    layers._speed_options = lambda *given: options(*given) | {"gradient_accumulation_fusion": True}
    train_rank(overrides)
    return len(calls)


@pytest.mark.parametrize("layout", [OVERLAP, (TP2, SP, RECOMPUTE)], ids=["dp2", "tp2"])
def test_gradients_summed_inside_the_product_give_the_same_run(layout, mixed_data):
    options = (*EXPERTS, "trainer.max_steps=2")
    calls = run_ranks(2, _train_with_fused_sums, settings("run", mixed_data, *options, *layout))
    expected = curve(train("plain", mixed_data, *options))
    assert min(calls) > 0
    assert curve(read_metrics(Path("run/metrics.jsonl"))) == pytest.approx(expected, rel=1e-4)
