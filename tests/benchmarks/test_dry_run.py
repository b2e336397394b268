"""Full-size steps on the `meta` device: memory, arithmetic, devices, waits and compiled graphs."""

from types import SimpleNamespace

import pytest
import torch

from benchmarks import workloads
from benchmarks.dry_run.__main__ import describe
from benchmarks.dry_run.meter import Meter
from benchmarks.dry_run.step import measure
from tests.support.ranks import PP2, TP2, run_ranks

# The batches are small enough for a few micro-batches on each rank.
JOBS = {
    "3b_on_1": ("3b", 1, ["model.global_batch_size=12", "model.micro_batch_tokens=4096"]),
    "7b_on_8": ("7b", 8, ["model.global_batch_size=64"]),
    "7b_on_64": ("7b", 64, []),
    "7b_lora_on_1": ("7b", 1, [*workloads.LORA, "model.global_batch_size=5"]),
    "7b_fp16_trained_tower_tp2_pp2": (
        "7b",
        4,
        [
            *(TP2, PP2, "trainer.precision=16", "model.mm_cfg.vision_encoder.freeze=false"),
            *("model.global_batch_size=8", "model.micro_batch_tokens=4096"),
        ],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS)
def test_a_step_at_full_size(job):
    """A tensor of the host among the device's, or in the wrong collective, raises by itself."""
    (found,) = run_ranks(1, measure, *JOBS[job])
    assert 0.98 * found.peak_gib < found.planned_gib < 1.1 * found.peak_gib
    assert found.peak_gib < (40 if "lora" in job else 72)
    # Our count leaves out the padding and the adapters, which are 5% of a model with LoRA.
    assert (
        found.counted_flops < found.flops < (1.11 if "lora" in job else 1.05) * found.counted_flops
    )
    assert not found.waits
    assert found.host_collectives == [("allreduce", 56)]  # seven numbers
    assert found.graphs.total() <= 5 and found.graphs_after_self_check == 0
    assert "not measured" in describe(found)


@pytest.mark.slow
def test_a_7b_model_in_4_bits_fits_12_gib():
    (found,) = run_ranks(1, measure, "7b", 1, [*workloads.QLORA, "model.global_batch_size=5"])
    assert 3.4 < found.resident_gib < found.peak_gib < found.planned_gib < 12  # 3.4 are codes
    assert found.planned_gib < 1.1 * found.peak_gib and not found.waits


@pytest.mark.slow
def test_a_logged_step_waits_once():
    options = ["model.global_batch_size=4", "trainer.log_every_n_steps=1", TP2]
    (found,) = run_ranks(1, measure, "tiny", 4, options)
    assert found.waits == {"step_meter.py:read": 1}
    assert found.host_collectives == [("allreduce", 56)]  # seven numbers


def test_the_meter_sees_waits_and_mixed_devices():
    on_device = torch.ones(3, device="meta")
    with Meter() as meter:
        on_device.sum().item(), on_device.cpu(), torch.ones(3).to("meta")
        torch.ones(3).to("meta", non_blocking=True)
        with pytest.raises(RuntimeError, match="mixes"):
            on_device.index_select(0, torch.tensor([0]))
    assert meter.waits.total() == 3


def _graphs_of_the_head():
    from benchmarks.dry_run.pretence import count_graphs
    from nemo_mm.engine import head, kernel_check

    graphs = count_graphs(Meter())
    head.CHUNK_LOGITS = 50 * 96
    group = SimpleNamespace(size=lambda: 1)
    shard = head.VocabularyShard(first=0, real_rows=90, size=90, group=group)
    weight = torch.ones(96, 24, dtype=torch.bfloat16, device="meta", requires_grad=True)
    for function, *arguments in kernel_check.head_calls(weight, shard):
        function(*arguments)
    checked = graphs.total()
    for count in (30, 70, 51, 100, 1, 2, 96, 90, 24, 0):
        hidden = weight.new_ones(count, 24, requires_grad=True)
        targets = weight.new_ones(count, dtype=torch.long)
        for with_statistics in (False, True):
            head.target_log_probs(
                hidden, weight, targets, shard, None, with_statistics
            ).sum().backward()
            with torch.no_grad():
                head.target_log_probs(hidden, weight, targets, shard, None, with_statistics)
    return checked, graphs.total()


@pytest.mark.slow
def test_no_count_of_targets_compiles_anew():
    """Among them are last chunks of one row, and counts that equal another size."""
    assert run_ranks(1, _graphs_of_the_head) == [(3, 3)]
