"""A run starts from another run, from adapters, or from a projector's file."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from nemo_mm.errors import UserError
from tests.support import models
from tests.support.commands import nemo_mm
from tests.support.models import logits, restored, saved_tensors
from tests.support.ranks import FROZEN_LLM, FROZEN_TOWER, LORA, PP2, TP2, curve, roll_back, train

STILL = ("model.optim.lr=1e-12", "trainer.max_steps=1")


@pytest.fixture
def parts():
    models.save_decoder("llm", vocab_size=337), models.save_tower("tower")
    return (*models.pretrained("llm", "tower"), FROZEN_TOWER)


def same_logits(first, second, question):
    np.testing.assert_allclose(logits(first, question)[0], logits(second, question)[0], atol=1e-5)


@pytest.mark.slow
@pytest.mark.slow
def test_stage_two_starts_where_stage_one_ended_and_outlives_it(parts, question, mixed_data):
    train("one", mixed_data, *parts, FROZEN_LLM)
    options = (
        *restored("one"),
        FROZEN_TOWER,
        *LORA,
        "model.seed=5",
        "trainer.val_check_interval=2",
    )
    train("still", mixed_data, *options, *STILL, TP2, ranks=2)
    same_logits("still", "one", question)
    expected = curve(train("two", mixed_data, *options))
    assert all("projector." in key or ".lora." in key for key in saved_tensors("two"))
    shutil.rmtree("one")
    assert curve(train(roll_back("two", 2, "again"), mixed_data, *options)) == expected


def test_adapters_and_new_rows_are_merged_into_the_next_stage(parts, question, mixed_data):
    train(
        "one", mixed_data, *parts, *LORA, "model.data.conv_template=llama_3", "model.optim.lr=1e-2"
    )
    train("two", mixed_data, *restored("one"), FROZEN_TOWER, FROZEN_LLM, *STILL, PP2, ranks=2)
    adapted = ("model.peft.restore_from_path=one", "model.data.conv_template=llama_3")
    train("three", mixed_data, *parts, *LORA, *adapted, *STILL)
    (expected,) = logits("one", question)
    shutil.rmtree("one")
    for run in ("two", "three"):
        np.testing.assert_allclose(logits(run, question)[0], expected, atol=1e-5)


def _frozen_weights_after_a_step(overrides):
    constant = ["model.optim.lr=1e-3", "model.optim.sched.name=Constant"]
    with models.built([*overrides, *constant, "model.optim.sched.warmup_steps=0"]) as built:
        job, runtime, model = built
        before = {parameter: parameter.detach().clone() for parameter in model.placements}
        trainer, batch = models.trainer(job, runtime, model)
        for step in (1, 2):
            trainer.train_step(batch, step)
        return {
            model.placements[p].key: float((p.detach() - old).abs().max())
            for p, old in before.items()
        }


@pytest.mark.slow
@pytest.mark.slow
def test_frozen_weights_stay_bit_identical_and_parts_have_their_own_rates(parts, mixed_data):
    from tests.support.ranks import run_ranks, settings

    options = settings("run", mixed_data, *parts, *LORA, "model.optim.weight_decay=0.01", TP2)
    for more, projector_rate in (((), 1e-4), (("model.optim.projector_lr=5e-3",), 5e-3)):
        moved = run_ranks(2, _frozen_weights_after_a_step, [*options, *more])[1]
        assert all(
            bool(change) == ("lora" in key or "projector" in key) for key, change in moved.items()
        )
        # Two steps of Adam on one batch move a weight by at most twice its rate.
        assert moved["projector.0.weight"] == pytest.approx(2 * projector_rate, rel=0.05)
        assert moved["decoder.layers.0.mlp.linear_fc1.lora.up"] == pytest.approx(2e-3, rel=0.05)


def test_a_projector_comes_from_llavas_file_or_from_a_run(parts, question, mixed_data):
    train("one", mixed_data, *parts, FROZEN_LLM)
    projector = {
        f"model.mm_{key}": t for key, t in saved_tensors("one").items() if key.startswith("proj")
    }
    torch.save(projector, "mm_projector.bin")
    for run, source in (("two", "mm_projector.bin"), ("three", "one")):
        option = f"model.mm_cfg.pretrain_mm_mlp_adapter={source}"
        train(run, mixed_data, *parts, option, *STILL)
        same_logits(run, "one", question)
        with pytest.raises(UserError, match="mm_mlp_adapter_type to match"):
            train("wrong", mixed_data, *parts, option, "model.mm_cfg.mm_mlp_adapter_type=linear")


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("model.mm_cfg.mm_mlp_adapter_type=linear", "mm_mlp_adapter_type conflicts with llava"),
        ("model.mm_cfg.vision_encoder.vision_select_layer=-1", "vision_select_layer.* conflicts"),
        ("model.mm_cfg.use_im_start_end=true", "use_im_start_end conflicts"),
        ("model.restore_from_path=llava_tower", "'clip_vision_model', which is not supported"),
        ("model.peft.restore_from_path=llava", "has no adapter_config.json of a LoRA adapter"),
        ("model.dpo.model_init_kwargs.load_in_4bit=true", "4- and 8-bit bases"),
    ],
)
def test_what_does_not_fit_is_named(override, words):
    from nemo_mm.checkpoint.resolve import resolve_model
    from nemo_mm.config import load_config

    models.save_llava("llava")
    with pytest.raises(UserError, match=words):
        resolve_model(load_config(["model.restore_from_path=llava", override]).model)


def test_a_missing_weight_is_named(question):
    models.save_llava("llava")
    path = Path("llava/model.safetensors")
    save_file({name: t for name, t in load_file(path).items() if "linear_2.bias" not in name}, path)
    with pytest.raises(UserError, match=r"projector\.2\.bias is missing from .*llava"):
        logits("llava", question)


def test_a_weight_in_a_decoder_layer_that_has_no_place_is_reported():
    models.save_decoder("llm")
    assert "no place" not in nemo_mm("export", "llm", "clean").err
    stray = {"model.layers.1.self_attn.sinks": torch.ones(4)}
    save_file(load_file("llm/model.safetensors") | stray, "llm/model.safetensors")
    assert "such as model.layers.1.self_attn.sinks" in nemo_mm("export", "llm", "out").err
