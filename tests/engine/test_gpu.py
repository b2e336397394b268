"""A GPU gives what one CPU process gives. One GPU will do: ranks share it, over NCCL."""

import importlib.util
import json
import random
from pathlib import Path

import pytest
import torch

from nemo_mm.utils.files import read_metrics
from tests.objectives.test_grpo import grpo
from tests.support import models, parity, samples, tiny_families
from tests.support.commands import nemo_mm
from tests.support.ranks import (
    AUDIO,
    EP2,
    EXPERTS,
    FROZEN_LLM,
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
    roll_back,
    run_alone,
    run_ranks,
    settings,
    train,
    train_rank,
)

pytestmark = pytest.mark.gpu

GPU = ("trainer.accelerator=gpu", "model.transformer_engine=false")
DPO = "model.objective=dpo"
FOUR_BITS = "model.peft.quantization_bit=4"
# float32 differs by the order of its sums only. 16 bits bring in the flash kernel.
TOLERANCES = {"32": 1e-4, "bf16": 0.03, "16": 0.03}
# What is trained; then the precision, the number of ranks and the layout on the GPU.
CASES = {
    "float32": ((), "32", 1, ()),
    "bf16": ((), "bf16", 1, ()),
    "fp16": ((), "16", 1, ()),
    "uncompiled": ((), "bf16", 1, ("model.compile_kernels=false",)),
    "lora": ((*LORA, FROZEN_TOWER), "bf16", 1, (RECOMPUTE,)),
    "lora_4_bits": ((*LORA, FROZEN_TOWER, FOUR_BITS), "bf16", 1, (RECOMPUTE,)),
    "lora_4_bits_tp2": ((*LORA, FOUR_BITS), "32", 2, (TP2,)),
    "lora_8_bits_experts": ((*LORA, *EXPERTS, "model.peft.quantization_bit=8"), "bf16", 1, ()),
    "feature_cache": ((FROZEN_TOWER, FROZEN_LLM), "bf16", 1, ("model.data.feature_cache_gib=1",)),
    "dpo": ((DPO,), "bf16", 1, ()),
    "dpo_lora_pp2": ((DPO, *LORA, FROZEN_TOWER), "32", 2, (PP2,)),
    "reward": (("model.objective=reward",), "32", 1, ()),
    "dp2_overlap": ((), "32", 2, (*OVERLAP, "model.optim.overlap_param_sync=true")),
    "tp2_sp": ((FROZEN_TOWER,), "32", 2, (TP2, SP)),
    "pp2_interleaved_tied": ((TIED,), "32", 2, (PP2, INTERLEAVED)),
    "ep2": (EXPERTS, "32", 2, (EP2,)),
    "tied": ((TIED,), "bf16", 1, ()),
    "grouped_experts": (EXPERTS, "bf16", 1, ()),
    "tp2_pp2": ((), "bf16", 4, (TP2, PP2)),
}


@pytest.mark.parametrize("case", CASES)
def test_a_gpu_follows_the_cpu(case, gpu, mixed_data, pair_data):
    variant, precision, ranks, layout = CASES[case]
    data = pair_data if any("objective" in option for option in variant) else mixed_data
    expected = curve(train("cpu", data, *variant))
    with gpu():
        found = train(
            "gpu", data, *variant, *GPU, f"trainer.precision={precision}", *layout, ranks=ranks
        )
    assert curve(found) == pytest.approx(expected, rel=TOLERANCES[precision])


@pytest.mark.parametrize(
    ("variant", "layout", "tolerance"),
    [
        ((), (1,), TOLERANCES["bf16"]),
        ((), (2, TP2, SP), TOLERANCES["bf16"]),
        ((), (2, PP2, INTERLEAVED), TOLERANCES["bf16"]),
        (EXPERTS, (1,), TOLERANCES["bf16"]),
        ((), (1, "model.fp8=true"), 0.1),
    ],
    ids=["one", "tp2_sp", "pp2_interleaved", "experts", "fp8"],
)
def test_transformer_engine_follows_the_cpu(variant, layout, tolerance, gpu, mixed_data):
    if not importlib.util.find_spec("transformer_engine"):
        pytest.skip("needs Transformer Engine")
    expected = curve(train("cpu", mixed_data, *variant))
    options = (*variant, GPU[0], "model.transformer_engine=true", *layout[1:])
    with gpu():
        found = train("gpu", mixed_data, *options, ranks=layout[0])
    assert curve(found) == pytest.approx(expected, rel=tolerance)


def test_grpo_samples_what_a_cpu_samples(mixed_data, gpu):
    options = (*grpo("beta=0.1", "temperature=0.8"), FROZEN_TOWER, "trainer.max_steps=2")
    expected = curve(train("cpu", mixed_data, *options))
    with gpu():
        found = curve(train("gpu", mixed_data, *options, *GPU, "trainer.precision=32"))
        rounded = train("bf16", mixed_data, *options, *GPU, "trainer.precision=bf16")
    assert found == pytest.approx(expected, rel=TOLERANCES["32"], abs=1e-6)
    assert rounded[0]["grad_norm"] == pytest.approx(expected[1], rel=0.5)  # other tokens are drawn


def test_a_sliding_window_and_all_media_at_once(gpu):
    models.save_decoder("llm", "mistral", sliding_window=24)
    rng, frames = random.Random(0), [samples.noise_image(seed, 32, 32) for seed in range(4)]
    frames[0].save("a.png"), samples.write_video("a.mp4", frames)
    samples.write_audio("a.wav", torch.arange(9000.0).div(9).sin()[:, None].numpy(), 16000)
    media = {"image": "a.png", "video": "a.mp4", "audio": "a.wav"}
    records = [
        samples.record(
            "".join(f"<{kind}>" for kind in kinds) + "Why?",
            " ".join(rng.choices(samples.WORDS, k=20)),
            **{kind: media[kind] for kind in kinds},
        )
        for kinds in (media, ["audio"], ["video"], [])
    ]
    data = samples.write_records("a.json", records)
    options = (*models.pretrained("llm"), *AUDIO, "model.data.num_frames=2")
    expected = curve(train("cpu", data, *options))
    with gpu():
        found = curve(train("gpu", data, *options, *GPU))
    assert found == pytest.approx(expected, rel=TOLERANCES["bf16"])


def test_a_run_goes_on_from_the_cpu_and_back(gpu, mixed_data):
    options = ("trainer.max_steps=6", "trainer.val_check_interval=2", "trainer.precision=32")
    options += ("exp_manager.checkpoint_callback_params.save_top_k=-1",)
    expected = curve(train("whole", mixed_data, *options))
    with gpu():
        on_gpu = train(roll_back("whole", 2, "gpu"), mixed_data, *options, *GPU)
    back = train(roll_back("gpu", 4, "back"), mixed_data, *options)
    assert curve(on_gpu) == pytest.approx(expected, rel=1e-4)
    assert curve(back) == pytest.approx(expected, rel=1e-4)


def _micro_batch_in_debug_mode(overrides):
    from dataclasses import replace

    from nemo_mm.data.batches.micro_batch import collate
    from nemo_mm.engine.device_batch import DeviceBatch
    from nemo_mm.engine.pipeline import wrap_for_training

    with models.built(overrides) as (job, runtime, model):
        part = job.data.corpus.parts[0]
        batch = collate([(at, part.samples(at)[0]) for at in range(3)])
        batch = replace(batch, pixels=[part.library.load(media_item) for media_item in batch.media])
        (wrapped,) = wrap_for_training(model.chunks, job.config.model.optim)
        for mode in ("default", "error"):  # compiling may wait
            torch.cuda.set_sync_debug_mode(mode)
            moved = DeviceBatch(batch, runtime.machine.device)
            loss = job.objective.loss(wrapped(moved), moved)[0].sum()
            loss.backward()
        torch.cuda.set_sync_debug_mode("default")
        return loss.item()


def test_a_micro_batch_never_waits_for_the_device(gpu, mixed_data):
    with gpu():
        assert run_ranks(1, _micro_batch_in_debug_mode, settings("run", mixed_data, *GPU))[0] > 0


def _gpu_then_cpu_then_gpu(data):
    import nemo_mm

    curves, answers = [], []
    for name, options in (("first", GPU), ("between", ()), ("last", GPU)):
        run = nemo_mm.train(settings(name, data, *options, "trainer.precision=32"))
        curves.append(curve(run.metrics))
        model = nemo_mm.load(run.folder, ["trainer.precision=32", *options])
        answers.append(model.generate("Why?", max_new_tokens=4))
    return curves, answers


def test_runs_on_a_gpu_and_on_the_cpu_share_a_process(gpu, mixed_data):
    with gpu():
        curves, answers = run_alone(_gpu_then_cpu_then_gpu, mixed_data)
    assert curves[0] == pytest.approx(curves[1], rel=1e-4) == curves[2]
    assert len(set(answers)) == 1


def test_the_demo_learns_in_bf16(gpu):
    with gpu():
        assert "bfloat16" in nemo_mm("train", "+conf=demo", "exp_manager.explicit_log_dir=run").err
        on_gpu = json.loads(nemo_mm("evaluate", "run", "--json").out)
    on_cpu = json.loads(nemo_mm("evaluate", "run", "--json").out)
    assert on_gpu["exact_match"] >= 0.9 and on_cpu["exact_match"] >= 0.9
    assert read_metrics(Path("run/metrics.jsonl"))[-1]["val_loss"] < 0.1


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl"])
def test_a_packed_tower_follows_the_cpu(name, gpu):
    count = len(parity.write_data(has_video=True))
    overrides = parity.overrides(tiny_families.save(name), count, "trainer.max_steps=3")
    run_ranks(1, train_rank, overrides)
    with gpu():
        on_gpu = (*GPU, "trainer.precision=bf16", "exp_manager.explicit_log_dir=gpu")
        run_ranks(1, train_rank, [*overrides, *on_gpu])
    found, expected = (curve(read_metrics(Path(run, "metrics.jsonl"))) for run in ("gpu", "run"))
    assert found == pytest.approx(expected, rel=TOLERANCES["bf16"])
