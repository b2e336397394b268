"""A run that stops and goes on equals one that never stopped."""

import pytest
import torch

from nemo_mm.utils.patching import Patches
from tests.support import models
from tests.support.models import assert_same_bits, saved_tensors
from tests.support.ranks import (
    CP2,
    FROZEN_LLM,
    FROZEN_TOWER,
    INTERLEAVED,
    OVERLAP,
    PP2,
    SP,
    TIED,
    TP2,
    curve,
    roll_back,
    run_ranks,
    train,
)

TEN = ("trainer.max_steps=10", "trainer.val_check_interval=5", "model.data.valid_size=3")
DROPOUT = ("model.hidden_dropout=0.1", "model.attention_dropout=0.1")
SAME_LAYOUT = {
    "one": (1,),
    "dp2_overlap": (2, *OVERLAP, "model.optim.overlap_param_sync=true"),
    "tp2_sp_bf16": (2, TP2, SP, "trainer.precision=bf16"),
    "pp2_dp2_tied": (4, PP2, INTERLEAVED, TIED, *OVERLAP),
    "pp2_projector": (2, PP2, FROZEN_LLM, FROZEN_TOWER),
    "fp16": (
        1,
        "trainer.precision=16",
        "model.native_amp_growth_interval=3",
        "model.native_amp_init_scale=8",
    ),
}


@pytest.mark.slow_matrix(every=3)
@pytest.mark.parametrize("layout", SAME_LAYOUT)
def test_ten_steps_equal_five_and_five_bit_for_bit(layout, mixed_data):
    """The 27 samples run out in steps 4 and 7."""
    ranks, *options = (*SAME_LAYOUT[layout], *TEN, *DROPOUT)
    unbroken = train("whole", mixed_data, *options, ranks=ranks)
    resumed = train(roll_back("whole", 5, "run"), mixed_data, *options, ranks=ranks)
    assert curve(resumed) == curve(unbroken) and len(resumed) == 12
    assert resumed[6]["step_seconds"] != unbroken[6]["step_seconds"]
    assert resumed[-2]["skipped_steps"] == 0
    assert_same_bits(saved_tensors("run"), saved_tensors("whole"))


@pytest.mark.slow
@pytest.mark.parametrize("variant", [(), (TIED, "model.optim.weight_decay=0.1")])
def test_a_run_moves_between_layouts(variant, mixed_data):
    options = (
        *variant,
        "trainer.max_steps=10",
        "trainer.val_check_interval=2",
        "model.optim.eps=1e-5",
    )
    expected = curve(train("whole", mixed_data, *options))
    run = "tp2"
    train(run, mixed_data, *options, TP2, ranks=2)
    for step, ranks, layout in ((2, 2, (PP2,)), (4, 2, (CP2,)), (6, 2, OVERLAP), (8, 1, ())):
        run = roll_back(run, step, f"from_{step}")
        found = curve(train(run, mixed_data, *options, *layout, ranks=ranks))
    assert found == pytest.approx(expected, rel=1e-4)
    moved, whole = saved_tensors(run), saved_tensors("whole")
    assert moved.keys() == whole.keys() and any("exp_avg_sq" in key for key in whole)
    for key in (key for key in whole if not key.endswith("k_proj.bias")):  # its gradient is noise
        assert (moved[key] - whole[key]).norm() <= 1e-4 * whole[key].norm(), key


def _read_with_megatron(folder):
    import torch.distributed as dist
    from megatron.core import dist_checkpointing

    from nemo_mm.engine import cpu_stand_in

    cpu_stand_in.install(Patches())
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return {
        key: value.numpy() for key, value in dist_checkpointing.load_plain_tensors(folder).items()
    }


def test_megatrons_own_loader_opens_a_checkpoint(mixed_data):
    train("run", mixed_data, TP2, "trainer.max_steps=1", ranks=4)
    (found,) = run_ranks(1, _read_with_megatron, "run/checkpoints/step_00000001")
    assert_same_bits(
        {key: torch.from_numpy(value) for key, value in found.items()}, saved_tensors("run")
    )


def test_frozen_pretrained_parts_are_referred_to_and_checked(mixed_data):
    from nemo_mm.errors import WeightsError

    models.save_decoder("llm"), models.save_tower("tower")
    options = (*models.pretrained("llm", "tower"), FROZEN_LLM, FROZEN_TOWER)
    train("run", mixed_data, *options, "trainer.max_steps=1")
    assert all("projector." in key for key in saved_tensors("run"))
    models.save_tower("tower", seed=5)
    with pytest.raises(WeightsError, match=r"not those that .* was trained with"):
        train("run", mixed_data, *options)
