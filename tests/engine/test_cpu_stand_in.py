"""What the stand-in assumes about Megatron, and that it leaves other code alone."""

import sys

import pytest
import torch

from nemo_mm.engine.machine import Machine
from nemo_mm.utils.patching import Patches
from tests.support.ranks import INTERLEAVED, PP2, SP, TP2, run_ranks, settings, train_rank


def _modules_with_the_real_torch(overrides):
    from nemo_mm.engine import cpu_stand_in

    cpu_stand_in.install(Patches())
    train_rank(overrides)
    return [
        n
        for n, m in list(sys.modules.items())
        if n.startswith("megatron.core") and vars(m).get("torch") is torch
    ]


@pytest.mark.slow
def test_training_imports_no_part_of_megatron_after_the_stand_in(mixed_data):
    overrides = settings("run", mixed_data, TP2, SP, PP2, INTERLEAVED, "trainer.max_steps=1")
    assert run_ranks(4, _modules_with_the_real_torch, overrides) == [[]] * 4


def _look_around():
    from megatron.core import tensor_parallel
    from megatron.core.tensor_parallel import layers

    from nemo_mm.engine.device_setup import set_up_device

    set_up_device(Machine(device=torch.device("cpu"), dtype=torch.float32), patches := Patches())
    theirs = layers.torch
    assert theirs.zeros(1, device="cuda").device.type == theirs.device("cuda", 0).type == "cpu"
    assert isinstance(theirs.cuda.current_device(), theirs.device)
    assert torch.device("cuda").type == "cuda" and torch.zeros(1).type() == "torch.FloatTensor"
    assert torch.zeros(1).type(torch.int64).dtype == torch.int64
    if not torch.cuda.is_available():
        with pytest.raises((RuntimeError, AssertionError)):
            torch.zeros(1).cuda()

    tracker = tensor_parallel.get_cuda_rng_tracker()
    tracker.add("other", 5)
    torch.manual_seed(0)
    with tracker.fork("other"):
        forked = torch.rand(3)
    assert torch.equal(forked, torch.rand(3, generator=torch.Generator().manual_seed(5)))
    assert torch.equal(torch.rand(3), torch.rand(3, generator=torch.Generator().manual_seed(0)))

    def refuse(graph, inputs):
        raise AssertionError("a CPU must compile nothing")

    compiled = torch.compile(lambda x: x + 1, backend=refuse)(torch.ones(1)).item()
    patches.close()
    assert layers.torch is torch
    return compiled


@pytest.mark.slow
def test_only_megatron_sees_the_stand_in():
    assert run_ranks(1, _look_around) == [2.0]


def _optimizer_groups(overrides):
    from tests.support.models import built, trainer

    with built(overrides) as (job, runtime, model):
        (part,) = trainer(job, runtime, model)[0].optimizer._parts
        return type(part).__name__, [group["fused"] for group in part.optimizer.param_groups]


def test_the_optimizer_is_megatrons_with_fused_adamw(mixed_data):
    assert run_ranks(1, _optimizer_groups, settings("run", mixed_data)) == [
        ("DistributedOptimizer", [True, True])
    ]
