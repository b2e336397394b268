"""The layout never changes the result: each one is compared with one process."""

import pytest
import torch

from tests.support import models, samples
from tests.support.ranks import (
    EP2,
    EXPERTS,
    FROZEN_LLM,
    FROZEN_PROJECTOR,
    FROZEN_TOWER,
    INTERLEAVED,
    LORA,
    OVERLAP,
    PP2,
    RECOMPUTE,
    SP,
    TIED,
    TP2,
    curve,
    run_ranks,
    settings,
    train,
)

PP4 = "model.pipeline_model_parallel_size=4"
NO_SAVES = ("exp_manager.create_checkpoint_callback=false", "model.data.valid_size=5")
# What is trained. Each variant has its own run in one process.
VARIANTS = {
    "all": (),
    "frozen_tower": (FROZEN_TOWER,),
    "tied": (TIED, "model.optim.weight_decay=0.1"),
    "projector": (FROZEN_TOWER, FROZEN_LLM),
    "llm": (FROZEN_TOWER, FROZEN_PROJECTOR),
    "new_tokens": (FROZEN_TOWER, FROZEN_LLM, FROZEN_PROJECTOR, "model.data.conv_template=llama_3"),
    "new_tied_tokens": (FROZEN_TOWER, FROZEN_LLM, TIED, "model.data.conv_template=llama_3"),
    "lora": (*LORA, FROZEN_TOWER, FROZEN_PROJECTOR),
    "experts": EXPERTS,
    "experts_lora": (*EXPERTS, *LORA, "model.peft.lora_tuning.target_modules=[attention]"),
    "one_sample": ("model.global_batch_size=1",),
    "three_groups": (
        "model.num_attention_heads=6",
        "model.num_query_groups=3",
        "model.hidden_size=48",
        "model.ffn_hidden_size=96",
    ),
}
LAYOUTS = {
    "tp2": (2, TP2),
    "tp2_sp": (2, TP2, SP),
    "tp3_sp": (3, "model.tensor_model_parallel_size=3", SP),
    "pp2": (2, PP2),
    "pp2_uneven": (2, PP2, "model.pipeline_layers=[1,3]"),
    "pp2_interleaved": (2, PP2, INTERLEAVED),
    "pp2_interleaved_two_batches": (2, PP2, INTERLEAVED, "model.micro_batch_tokens=4096"),
    "pp4": (4, PP4),
    "dp2": (2,),
    "dp2_overlap": (2, *OVERLAP),
    "dp2_overlap_gather": (2, *OVERLAP, "model.optim.overlap_param_sync=true"),
    "tp2_pp2": (4, TP2, PP2),
    "tp2_sp_pp2_interleaved": (4, TP2, SP, PP2, INTERLEAVED),
    "pp2_dp2_overlap": (4, PP2, *OVERLAP),
    "ep2": (2, EP2),
    "tp2_ep2_recompute": (4, TP2, EP2, RECOMPUTE),
    "unshared": (1, "model.data.share_starts=false"),
    "unpacked": (1, "model.data.packing=false", "model.micro_batch_size=1"),
    "unpacked_3": (1, "model.data.packing=false", "model.micro_batch_size=3"),
    "one_pack": (1, "model.micro_batch_tokens=4096"),
    "workers": (1, "model.data.num_workers=2"),
    "recompute": (1, RECOMPUTE),
    "recompute_tp2_sp": (2, RECOMPUTE, TP2, SP),
    "selective": (1, "model.activations_checkpoint_granularity=selective"),
}
_FEW = ("tp2_sp", "pp2", "pp2_interleaved", "dp2_overlap")
CASES = [
    *(("all", layout) for layout in LAYOUTS if layout != "tp3_sp" and "ep2" not in layout),
    *(("lora", layout) for layout in ("tp2", *_FEW, "recompute", "recompute_tp2_sp")),
    *(("experts", layout) for layout in ("ep2", "tp2", "pp2", "dp2_overlap", "tp2_ep2_recompute")),
    ("experts_lora", "ep2"),
    *(("frozen_tower", layout) for layout in ("tp2", *_FEW, "tp2_pp2")),
    *(("tied", layout) for layout in (*_FEW, "pp2_dp2_overlap", "dp2_overlap_gather")),
    *(("projector", layout) for layout in (*_FEW, "recompute", "recompute_tp2_sp")),
    *(("llm", layout) for layout in ("recompute", "pp2")),
    *(("new_tokens", layout) for layout in ("tp2", "recompute_tp2_sp", "pp2")),
    *(("new_tied_tokens", layout) for layout in ("tp2_sp", "pp2_dp2_overlap")),
    *(
        ("one_sample", layout) for layout in ("dp2", "dp2_overlap", "pp2_interleaved")
    ),  # empty ranks
    ("three_groups", "tp3_sp"),
]


@pytest.fixture(scope="module")
def one_process(mixed_data, tmp_path_factory):
    curves = {}

    def reference(variant):
        if variant not in curves:
            run = tmp_path_factory.mktemp(variant)
            curves[variant] = curve(train(run, mixed_data, *NO_SAVES, *VARIANTS[variant]))
        return curves[variant]

    return reference


@pytest.mark.parametrize(("variant", "layout"), CASES)
def test_losses_and_gradient_norms_equal_one_process(variant, layout, one_process, mixed_data):
    ranks, *overrides = LAYOUTS[layout]
    found = curve(train("run", mixed_data, *NO_SAVES, *VARIANTS[variant], *overrides, ranks=ranks))
    assert len(found) == 11 and min(found) > 0
    assert found == pytest.approx(one_process(variant), rel=1e-4)


def test_overlapped_reduction_with_a_text_only_last_micro_batch(tmp_path):
    """Read in order, one a micro-batch: one rank ends on a picture, and the other on text."""
    samples.noise_picture(0).save("0.png")
    texts = [samples.record("Why?" + "?" * n, "So." * (1 + n % 2)) for n in (40, 30, 1)]
    data = samples.write_records(
        tmp_path / "data.json", [*texts, samples.record("<image>", "a", image="0.png")]
    )
    common = (
        *("model.global_batch_size=4", "model.data.dataloader_type=single"),
        *("model.data.packing=false", "model.micro_batch_size=1"),
    )
    found = curve(train("two", data, *common, *OVERLAP, ranks=2))
    assert found == pytest.approx(curve(train("one", data, *common)), rel=1e-4)


def _weights(overrides):
    with models.built(overrides) as (_, _, model):
        return models.portable(model.shards())


def test_initial_weights_do_not_depend_on_the_layout(mixed_data):
    one = models.whole_tensors(run_ranks(1, _weights, settings("run", mixed_data)))
    four = models.whole_tensors(
        run_ranks(4, _weights, settings("run", mixed_data, TP2, PP2, INTERLEAVED))
    )
    other = models.whole_tensors(
        run_ranks(1, _weights, settings("run", mixed_data, "model.seed=7"))
    )
    assert one.keys() == four.keys()
    assert all(torch.equal(one[key], four[key]) for key in one)
    assert not torch.equal(one["output_layer.weight"], other["output_layer.weight"])
    first, second = (one[f"decoder.layers.{n}.mlp.linear_fc1.weight"] for n in (0, 1))
    assert not torch.equal(first, second)


@pytest.mark.parametrize("layout", ["one_pack", "tp2_sp", "pp2", "dp2"])
def test_bf16_follows_float32(layout, one_process, mixed_data):
    ranks, *overrides = LAYOUTS[layout]
    found = curve(
        train("run", mixed_data, *NO_SAVES, "trainer.precision=bf16", *overrides, ranks=ranks)
    )
    assert found == pytest.approx(one_process("all"), rel=0.03)
    assert found != pytest.approx(one_process("all"), rel=1e-5)
