"""Adapters under PEFT's names, on the tower and from other tools compute what PEFT's do."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from nemo_mm.checkpoint.saved_model import SavedModel
from nemo_mm.errors import ConfigError
from tests.support import models, parity, tiny_families
from tests.support.commands import nemo_mm
from tests.support.ranks import (
    EXPERTS,
    FROZEN_TOWER,
    PP2,
    SP,
    TP2,
    curve,
    roll_back,
    run_ranks,
    settings,
    train,
    train_rank,
)

BASE = (*models.restored("llava"), FROZEN_TOWER)
THEIRS = "model.peft.restore_from_path=theirs"


def targets(*names):
    lora = "model.peft.lora_tuning"
    return ["model.peft.peft_scheme=lora", f"{lora}.target_modules=[{','.join(names)}]"]


def save_adapter(model, **options):
    """An adapter as PEFT writes it, with both matrices and any saved module changed."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    adapted = get_peft_model(model, LoraConfig(**{"r": 4, "lora_alpha": 6} | options))
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained("theirs")
    return adapted.eval()


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)


ADAPTERS = {
    # As PEFT matches by name alone, these also lie on the tower.
    "q_and_v": {"target_modules": ["q_proj", "v_proj"]},
    "all_linear": {"target_modules": "all-linear", "use_rslora": True},
    "some_layers": {
        "target_modules": r".*language_model.layers.[13].*(k_proj|up_proj|o_proj)",
        "modules_to_save": ["multi_modal_projector"],
    },
}


@pytest.mark.parametrize("name", ADAPTERS)
@pytest.mark.slow_matrix(every=3)
def test_anyones_adapter_loads_merges_and_goes_out_again(name, question):
    from peft import PeftModel

    models.save_llava("llava")
    adapted = save_adapter(parity.load_theirs("llava")[0], **ADAPTERS[name])
    expected = models.their_logits("llava", question, adapted)
    assert np.abs(expected - models.their_logits("llava", question)).max() > 0.1
    assert_close(models.logits("theirs", question)[0], expected)
    nemo_mm("export", "theirs", "merged")
    assert_close(models.their_logits("merged", question), expected)
    nemo_mm("export", "llava", "again", "--adapter", THEIRS)
    again = PeftModel.from_pretrained(parity.load_theirs("llava")[0], "again")
    assert_close(models.their_logits("llava", question, again), expected)


@pytest.mark.slow
def test_anyones_adapter_trains_on_in_any_layout_and_resumes(mixed_data, question):
    from peft import PeftModel

    base = models.save_llava("llava")
    save_adapter(parity.load_theirs("llava")[0], target_modules=["q_proj", "v_proj", "up_proj"])
    saved_twice = ("trainer.max_steps=4", "trainer.val_check_interval=2", "model.data.valid_size=4")
    options = (*BASE, THEIRS, *saved_twice)
    alone = train("alone", mixed_data, *options)
    parallel = train("parallel", mixed_data, *options, TP2, SP, PP2, ranks=4)
    assert curve(parallel) == pytest.approx(curve(alone), rel=1e-4)
    shutil.move("theirs", "moved")
    assert curve(train(roll_back("alone", 2, "resumed"), mixed_data, *options)) == curve(alone)

    nemo_mm("export", "parallel", "adapter", "--adapter")
    before, after = (
        load_file(f"{name}/adapter_model.safetensors") for name in ("moved", "adapter")
    )
    used = [name for name in before if "encoder.layers.2." not in name]  # that layer never runs
    assert not any(after[name].equal(before[name]) for name in used)
    trained = models.their_logits("llava", question, PeftModel.from_pretrained(base, "adapter"))
    assert_close(models.logits("alone", question)[0], trained)


def test_an_adapter_with_the_names_of_older_transformers_loads(question):
    models.save_llava("llava")
    adapted = save_adapter(parity.load_theirs("llava")[0], target_modules=["q_proj"])
    older = {
        name.replace("model.language_model.", "language_model.model.").replace(
            "model.vision_tower.", "vision_tower.vision_model."
        ): tensor
        for name, tensor in load_file("theirs/adapter_model.safetensors").items()
    }
    save_file(older, "theirs/adapter_model.safetensors")
    expected = models.their_logits("llava", question, adapted)
    assert_close(models.logits("theirs", question)[0], expected)


@pytest.mark.parametrize(
    ("options", "overrides", "message"),
    [
        ({"use_dora": True}, [], "use_dora=True, so it is no plain LoRA"),
        ({"rank_pattern": {"q_proj": 2}}, [], "rank_pattern"),
        ({"bias": "all"}, [], "bias=all"),
        ({"init_lora_weights": "pissa"}, [], "init_lora_weights=pissa"),
        ({"target_modules": ["q_proj", "lm_head"]}, [], "no place, such as .*lm_head"),
        ({"modules_to_save": ["embed_tokens"]}, [], "no place, such as .*embed_tokens"),
        ({"target_modules": r".*(0.self_attn.q_proj|1.mlp.up_proj)"}, [], "the same modules"),
        ({}, ["model.peft.lora_tuning.adapter_dim=8"], "has the rank 4 and the alpha 6"),
    ],
)
def test_an_adapter_that_we_would_compute_otherwise_is_refused(options, overrides, message):
    save_adapter(models.save_decoder("llm"), **{"target_modules": ["q_proj"]} | options)
    with pytest.raises(ConfigError, match=message):
        SavedModel.open("llm", [THEIRS, *overrides])


def test_an_adapter_in_the_place_of_a_model_is_explained(mixed_data):
    save_adapter(models.save_decoder("llm"), target_modules=["q_proj"])
    output = nemo_mm("train", *settings("run", mixed_data, *models.restored("theirs")), status=1)
    assert "holds only adapters. Give it as model.peft.restore_from_path" in output.err


def test_pefts_names_leave_the_tower_alone():
    models.save_llava("llava")

    def lora(*names):
        return SavedModel.open("llava", targets(*names)).processor.spec.lora

    for names in (["q_proj", "v_proj"], ["all-linear"], ["all"]):
        assert lora(*names).others == []
    assert lora("v_proj", "q_proj").split == {"self_attention.linear_qkv": ["q_proj", "v_proj"]}
    assert lora("all-linear").targets == lora("all").targets and not lora("all").split
    on_tower = lora("tower.q_proj")
    assert not on_tower.targets and on_tower.others[0] == "tower.encoder.layers.0.self_attn.q_proj"
    with pytest.raises(ConfigError, match=r"'qproj', which matches no layer.* tower, .*q_proj"):
        lora("qproj")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([*targets("tower"), "model.data.feature_cache_gib=1"], "no adapters on the tower"),
        ([*targets("mlp"), *EXPERTS], "Experts take no adapters"),
    ],
)
def test_adapters_that_cannot_train_are_refused(options, message, mixed_data):
    output = nemo_mm("train", *settings("run", mixed_data, FROZEN_TOWER, *options), status=1)
    assert message in output.err


@pytest.mark.parametrize("name", ["internvl", "qwen2_5_vl", "qwen3_5", "qwen3_vl_moe"])
@pytest.mark.slow
def test_adapters_on_every_layer_of_a_family_train_and_load_in_peft(name):
    from peft import PeftModel

    chats = parity.write_data(has_video=False)
    options = [*targets("all-linear", "tower", "projector"), "model.optim.lr=1e-2"]
    overrides = parity.overrides(tiny_families.save(name), len(chats), *options)
    run_ranks(2, train_rank, [*overrides, TP2, "trainer.max_steps=2"])
    nemo_mm("export", "run", "adapter", "--adapter")
    assert json.loads(Path("adapter/adapter_config.json").read_text())["modules_to_save"] is None
    ups = {k: v for k, v in load_file("adapter/adapter_model.safetensors").items() if "_B." in k}
    assert [name for name, up in ups.items() if not up.any()] == []
    model, processor = parity.load_theirs(name)
    inputs = [parity.their_inputs(processor, chat) for chat in chats]
    ((_, _, samples, _),) = run_ranks(
        1, parity.our_step, [*overrides, "exp_manager.explicit_log_dir=other"]
    )
    (logits,) = run_ranks(1, parity.our_logits, "run", samples)
    parity.assert_same_logits(logits, PeftModel.from_pretrained(model, "adapter"), inputs)
