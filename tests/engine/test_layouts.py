"""The layout never changes the result: each one is compared with one process."""

import re
from collections import Counter
from pathlib import Path

import pytest
import torch

from tests.support import models, samples
from tests.support.ranks import (
    CP2,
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
    SPREAD,
    TIED,
    TP2,
    curve,
    run_ranks,
    settings,
    train,
    train_rank,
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
    "plain_experts": (*EXPERTS, "model.activation=squared-relu"),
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
    "dp2": (2, "model.optim.overlap_grad_sync=false"),
    "dp2_overlap": (2, *OVERLAP),
    "dp2_overlap_gather": (2, *OVERLAP, "model.optim.overlap_param_sync=true"),
    "tp2_pp2": (4, TP2, PP2),
    "tp2_sp_pp2_interleaved": (4, TP2, SP, PP2, INTERLEAVED),
    "pp2_dp2_overlap": (4, PP2, *OVERLAP),
    "pp2_interleaved_dp2": (4, PP2, INTERLEAVED),
    "tp2_dp2": (4, TP2),
    "cp2": (2, CP2),
    "cp4": (4, "model.context_parallel_size=4", RECOMPUTE),
    "tp2_sp_cp2": (4, TP2, SP, CP2),
    "pp2_cp2": (4, PP2, INTERLEAVED, CP2),
    "cp2_ep2": (2, CP2, EP2),
    "cp2_dp2_overlap": (4, CP2, *OVERLAP),
    "spread_pp4": (4, PP4, SPREAD, "model.data.num_workers=1"),
    "spread_pp2_cp2": (4, PP2, CP2, SPREAD),
    "experts_one_by_one": (1, "model.moe_grouped_gemm=false"),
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
    *(("all", layout) for layout in LAYOUTS if not re.search("tp3|ep2|experts|spread", layout)),
    *(("lora", layout) for layout in ("tp2", *_FEW, "recompute", "recompute_tp2_sp")),
    *(("experts", layout) for layout in ("ep2", "tp2", "pp2", "dp2_overlap", "tp2_ep2_recompute")),
    ("experts", "experts_one_by_one"),
    ("plain_experts", "experts_one_by_one"),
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
    ("experts", "cp2_ep2"),
    ("one_sample", "cp4"),
    ("frozen_tower", "spread_pp4"),
    ("lora", "spread_pp2_cp2"),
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


@pytest.mark.slow_matrix(every=8)
@pytest.mark.parametrize(("variant", "layout"), CASES)
def test_losses_and_gradient_norms_equal_one_process(variant, layout, one_process, mixed_data):
    ranks, *overrides = LAYOUTS[layout]
    found = curve(train("run", mixed_data, *NO_SAVES, *VARIANTS[variant], *overrides, ranks=ranks))
    assert len(found) == 11 and min(found) > 0
    assert found == pytest.approx(one_process(variant), rel=1e-4)


def test_overlapped_reduction_with_a_text_only_last_micro_batch(tmp_path):
    """Read in order, one a micro-batch: one rank ends on a picture, and the other on text."""
    samples.noise_image(0).save("0.png")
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


@pytest.mark.slow_matrix(every=2)
@pytest.mark.parametrize("layout", ["one_pack", "tp2_sp", "pp2", "dp2"])
def test_bf16_follows_float32(layout, one_process, mixed_data):
    ranks, *overrides = LAYOUTS[layout]
    found = curve(
        train("run", mixed_data, *NO_SAVES, "trainer.precision=bf16", *overrides, ranks=ranks)
    )
    assert found == pytest.approx(one_process("all"), rel=0.03)
    assert found != pytest.approx(one_process("all"), rel=1e-5)


def _train_and_count_frames(overrides):
    from nemo_mm.data.media.library import MediaLibrary
    from nemo_mm.models.encoders.clip import ClipTower

    counts, load, forward = Counter(), MediaLibrary.load, ClipTower.forward
    MediaLibrary.load = lambda *given: counts.update(decoded=1) or load(*given)
    ClipTower.forward = lambda tower, pixels: (
        counts.update(encoded=len(pixels)) or forward(tower, pixels)
    )
    train_rank(overrides)
    return counts


@pytest.mark.parametrize("tower", [(), (FROZEN_TOWER,)], ids=["trained", "frozen"])
def test_tensor_ranks_decode_and_encode_half_of_the_images_each(tower):
    for number in range(8):
        samples.noise_image(number).save(f"{number}.png")
    records = [samples.record("<image>", "a", image=f"{number}.png") for number in range(8)]
    options = ("trainer.max_steps=1", "model.micro_batch_tokens=4096", TP2, *tower)
    overrides = settings("run", samples.write_records("a.json", records), *options)
    assert run_ranks(2, _train_and_count_frames, overrides) == [{"decoded": 4, "encoded": 4}] * 2


def test_tensor_ranks_share_clips_and_images_of_several_sizes_and_a_broken_one():
    """The clip straddles the ranks, and only one of them sees the broken file."""
    samples.write_video("a.mp4", [samples.noise_image(seed, 32, 32) for seed in range(4)])
    for number, size in enumerate([(40, 40), (60, 30), (40, 40), (30, 90)]):
        samples.noise_image(number, *size).save(f"{number}.png")
    Path("3.png").write_bytes(Path("3.png").read_bytes()[:200])
    records = [samples.record("<image>", "a", image=f"{number}.png") for number in range(4)]
    data = samples.write_records(
        "a.json", [*records, samples.record("<video>", "b", video="a.mp4")]
    )
    options = (
        *("model.data.image_aspect_ratio=keep", "model.mm_cfg.vision_encoder.patch_dim=16"),
        *("model.data.num_frames=3", "model.data.skip_bad_records=1", "trainer.max_steps=2"),
        *("model.global_batch_size=5", "model.micro_batch_tokens=4096"),
    )
    found = curve(train("two", data, *options, TP2, ranks=2))
    assert found == pytest.approx(curve(train("one", data, *options)), rel=1e-4)


def _count_draws(overrides):
    from nemo_mm.checkpoint import initial

    draws, normal = Counter(), initial.normal
    initial.normal = lambda key, *rest: draws.update([key]) or normal(key, *rest)
    _weights(overrides)
    return set(draws.values())


def test_each_random_weight_is_drawn_once(mixed_data):
    assert run_ranks(2, _count_draws, settings("run", mixed_data, TP2, *EXPERTS)) == [{1}] * 2
