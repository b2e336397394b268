"""Every recipe trains a step, with tiny parts in the place of the published ones."""

import math

import pytest

from nemo_mm.config import load_config
from nemo_mm.config.compose import recipe_names
from nemo_mm.utils.files import read_metrics
from tests.objectives.test_grpo import grpo
from tests.support import models, tiny_families
from tests.support.ranks import AUDIO, run_ranks, train_rank
from tests.support.samples import noise_image, record, write_records, write_video

FAMILIES = {"mistral": "mistral", "mixtral": "mixtral", "nvgpt": "nemotron"}
PUBLISHED = {
    "finetune": "smolvlm",
    "gemma3_4b": "gemma3",
    "grpo": "smolvlm",
    "internvl3_8b": "internvl",
    "qwen2_5_vl_7b": "qwen2_5_vl",
    "qwen3_5_9b": "qwen3_5",
    "qwen3_vl_2b": "qwen3_vl",
    "qwen3_vl_8b": "qwen3_vl",
    "qwen3_vl_30b_a3b": "qwen3_vl_moe",
}


def data_for(model):
    (
        noise_image(0).save("0.png"),
        write_video("0.mp4", [noise_image(n, 32, 32) for n in range(3)]),
    )
    write_video("1.mp4", [noise_image(9, 32, 32)])
    kind, name = ("video", "0.mp4") if model.data.num_frames else ("image", "0.png")
    answers = [{"from": "gpt", "value": text} for text in ("At <t3>.", "No.")]
    rows = {
        "sft": record(f"<{kind}>Why?", answers[0]["value"], **{kind: name}),
        "dpo": record("<image>Why?", image="0.png", chosen=answers[0], rejected=answers[1]),
        "grpo": {"prompt": "<image>Why?", "image": "0.png"},
        "reward": {"path_A": "0.mp4", "path_B": "1.mp4", "prompt": "fog", "VQ": "A", "TA": "same"},
    }
    return write_records("a.json", [rows[model.objective]] * 2)


@pytest.mark.slow_matrix(every=12)
@pytest.mark.parametrize("name", [name for name in recipe_names() if not name.startswith("demo")])
def test_a_shrunken_recipe_trains_a_step(name, tmp_path):
    model = load_config([f"+conf={name}"]).model
    if name in PUBLISHED:
        parts = [f"model.restore_from_path={tiny_families.save(PUBLISHED[name])}"]
    elif model.restore_from_path:
        (models.save_smolvlm if "SmolVLM" in model.restore_from_path else models.save_llava)(
            "whole"
        )
        parts = ["model.restore_from_path=whole"]
    else:
        (
            models.save_decoder("llm", FAMILIES.get(name.partition("_")[0], "llama")),
            models.save_tower("tower"),
        )
        parts = [
            "model.mm_cfg.llm.from_pretrained=llm",
            "model.mm_cfg.vision_encoder.from_pretrained=tower",
        ]
    if model.mm_cfg.audio_encoder.from_pretrained:
        parts += ["~model.mm_cfg.audio_encoder", *AUDIO]
    if model.objective == "grpo":  # a random model never matches a solution
        parts += grpo()
    small = [f"model.{kind}_model_parallel_size=1" for kind in ("tensor", "pipeline", "expert")]
    small += [
        "model.global_batch_size=2",
        "trainer.max_steps=1",
        "model.data.num_workers=0",
        "trainer.accelerator=cpu",
    ]
    run_ranks(
        1, train_rank, [f"+conf={name}", *parts, *small, f"model.data.data_path={data_for(model)}"]
    )
    first = read_metrics(tmp_path / "nemo_experiments" / name / "metrics.jsonl")[0]
    assert math.isfinite(first["loss"]) and first["grad_norm"] > 0
