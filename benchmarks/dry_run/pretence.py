"""Make this process take the `meta` device for a GPU, and itself for one rank of a large job.

Only what needs a driver or other ranks is replaced, and what a GPU runs as one kernel is counted
as one. The changes last as long as the process.
"""

import os
import pickle
import sys
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.dry_run.meter import Meter
from nemo_mm.engine import attention, compiling, cpu_stand_in, fused_gradients, runtime, workarounds
from nemo_mm.engine.machine import Machine
from nemo_mm.utils.patching import Patches

DEVICE = torch.device("meta")


class PretendedGpu(Machine):
    def memory_gib(self, ranks: Any) -> float:
        return 80


class LoneRendezvous:
    """Every other rank is taken to say what this one does."""

    def __init__(self, size: int) -> None:
        self.store, self._size = FakeStore(), size

    def all_gather(self, topic: str, value: Any) -> list[Any]:
        return [value] * self._size

    def choose_gloo_interface(self) -> None:
        pass


def pretend(meter: Meter) -> Counter[str]:
    """Return the graphs that Dynamo has made so far, by function. It goes on counting."""
    _pretend_device(meter)
    _pretend_ranks(meter)
    _count_fused_kernels(meter)
    return count_graphs(meter)


def _pretend_device(meter: Meter) -> None:
    cpu_stand_in.DEVICE = DEVICE
    cpu_stand_in.install(Patches())
    workarounds.install(Patches())
    fused_gradients.install(Patches())
    torch.compiler.set_stance("force_eager")
    runtime.set_up_device = lambda *_: None
    names = {torch.bfloat16: "BFloat16", torch.float16: "Half", torch.float32: "Float"}
    cpu_stand_in._for_callers_in(
        Patches(), "megatron.core.optimizer", "type", lambda t: f"torch.cuda.{names[t.dtype]}Tensor"
    )
    # torch has no fused AdamW for this device, but the call is all that we need.
    sys.modules["torch.optim.adam"]._device_dtype_check_for_fused = lambda *_, **__: None
    megatrons = sys.modules["megatron.core.utils"].torch
    megatrons.cuda.synchronize = torch.cuda.synchronize = lambda *_: meter.note_wait()


def _pretend_ranks(meter: Meter) -> None:
    init_process_group, new_group = dist.init_process_group, dist.new_group
    dist.init_process_group = lambda backend, **options: init_process_group("fake", **options)

    def new_fake_group(*arguments: Any, backend: str | None = None, **options: Any) -> Any:
        return new_group(*arguments, **options | {"group_desc": backend or "nccl"})

    def all_gather_object(values: list[Any], own: Any, **_: Any) -> None:
        meter.host_collectives.append(("all_gather_object", len(pickle.dumps(own)) * len(values)))
        values[:] = [own] * len(values)

    dist.new_group, dist.all_gather_object = new_fake_group, all_gather_object


class _OneKernel(torch.autograd.Function):
    """A kernel that keeps its inputs, and makes an output like `shape` or their gradients."""

    @staticmethod
    def forward(
        ctx: Any, meter: Meter, kind: str, flops: float, shape: Any, *inputs: Tensor
    ) -> Tensor:
        with meter.fused(kind, inputs, flops) as outputs:
            outputs.append(inputs[0].new_empty(shape))
        ctx.call = meter, kind, flops
        ctx.save_for_backward(*inputs, *(outputs if kind == "attention" else ()))
        return outputs[0]

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        meter, kind, flops = ctx.call
        inputs = ctx.saved_tensors[: len(ctx.needs_input_grad) - 4]
        with meter.fused(kind, [inputs, upstream], 2 * flops) as gradients:
            gradients += map(torch.empty_like, inputs)
        return None, None, None, None, *gradients


def _count_fused_kernels(meter: Meter) -> None:
    def rms_norm(hidden: Tensor, shape: Any, weight: Tensor, epsilon: float) -> Tensor:
        return _OneKernel.apply(meter, "fused", 0, hidden.shape, hidden, weight)

    def swiglu(hidden: Tensor, *_: Any, **__: Any) -> Tensor:
        return _OneKernel.apply(
            meter, "fused", 0, (*hidden.shape[:-1], hidden.shape[-1] // 2), hidden
        )

    def tower_attention(query: Tensor, key: Tensor, value: Tensor, **_: Any) -> Tensor:
        flops = 4 * query.numel() * key.shape[2]
        return _OneKernel.apply(meter, "attention", flops, query.shape, query, key, value)

    def flash_attention(query: Tensor, key: Tensor, value: Tensor, segments: Any, _: Any) -> Tensor:
        lengths = zip(segments.query_lengths, segments.key_lengths, strict=True)
        visible = sum(queries * (keys - queries / 2) for queries, keys in lengths)
        flops = 4 * query.shape[1:].numel() * visible
        with meter.fused("attention", []):  # the real call checks its arguments
            real_flash_attention(query.detach(), key.detach(), value.detach(), segments, _)
        return _OneKernel.apply(meter, "attention", flops, query.shape, query, key, value)

    real_flash_attention, attention.flash_attention = attention.flash_attention, flash_attention
    F.rms_norm, F.scaled_dot_product_attention = rms_norm, tower_attention
    sys.modules["megatron.core.transformer.mlp"].bias_swiglu_impl = swiglu


def count_graphs(meter: Meter) -> Counter[str]:
    """Let Dynamo trace our compiled functions, with its real guards, and compile nothing."""
    graphs: Counter[str] = Counter()
    os.environ.pop("TORCHDYNAMO_DISABLE", None)

    @cache
    def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
        def backend(graph: Any, inputs: Any) -> Any:
            graphs[function.__name__] += 1
            return graph.forward

        traced = torch.compile(function, dynamic=False, fullgraph=True, backend=backend)

        def run(*arguments: Any) -> Any:
            with meter.fused("fused", arguments) as outputs, torch.compiler.set_stance("default"):
                outputs.append(traced(*arguments))
            return outputs[0]

        return run

    compiling._compiled = compiled
    return graphs
