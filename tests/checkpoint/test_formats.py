"""What each format stored opens in every later version, under either Megatron."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from nemo_mm.utils.files import read_metrics
from tests.support.commands import nemo_mm
from tests.support.models import logits, save_smolvlm
from tests.support.ranks import EP2, TP2, curve, run_ranks, train_rank
from tests.support.samples import GOLDEN

QUESTION = {"image": "0.png", "prompt": "Why?"}


@pytest.fixture(autouse=True)
def _stored():
    shutil.copytree(GOLDEN / "formats/1", ".", dirs_exist_ok=True)


@pytest.mark.parametrize(
    ("writer", "layout"), [("megatron_0.16", (2, TP2)), ("megatron_0.21", (1,))]
)
def test_a_checkpoint_resumes(writer, layout):
    overrides = ["+conf=settings.yaml", f"exp_manager.explicit_log_dir={writer}", *layout[1:]]
    run_ranks(layout[0], train_rank, overrides)
    found = read_metrics(Path(writer, "metrics.jsonl"))
    assert [line["step"] for line in found] == [3, 4]
    assert curve(found) == pytest.approx(curve(read_metrics(Path("unbroken.jsonl"))[2:]), rel=1e-4)


@pytest.mark.parametrize("location", ["export", "megatron_0.21"])
def test_an_export_and_a_checkpoint_give_their_logits(location):
    np.testing.assert_allclose(
        logits(location, QUESTION)[0][-1], np.load("last_logits.npy"), atol=1e-4
    )


@pytest.mark.parametrize("layout", [(1,), (2, EP2), (2, TP2)], ids=["one", "ep2", "tp2"])
def test_a_mixtral_run_resumes(layout, monkeypatch):
    shutil.copy("0.png", "mixtral"), shutil.copy("data.json", "mixtral")
    monkeypatch.chdir("mixtral")
    run_ranks(layout[0], train_rank, ["+conf=settings.yaml", *layout[1:]])
    found = read_metrics(Path("run/metrics.jsonl"))
    assert curve(found) == pytest.approx(curve(read_metrics(Path("unbroken.jsonl"))[2:]), rel=1e-4)


def test_a_run_goes_on_without_the_fields_that_would_stop_a_new_one():
    """Its data has a `weight` of 0, an image in `scan`, and a missing one in `image_path`."""
    refused = nemo_mm("train", "+conf=fields.yaml", "exp_manager.explicit_log_dir=new", status=1)
    assert "gone.png" in refused.err
    said = " ".join(nemo_mm("train", "+conf=fields.yaml").err.split())
    assert "a new one would stop here" in said and "'scan' of 1 record is not read" in said
    assert "without the fields image_path, messages.weight." in said
    expected = curve(read_metrics(Path("fields/unbroken.jsonl"))[2:])
    assert curve(read_metrics(Path("fields/metrics.jsonl"))) == pytest.approx(expected, rel=1e-4)
    nemo_mm("train", "+conf=fields.yaml", "trainer.max_steps=5")  # from today's format
    assert read_metrics(Path("fields/metrics.jsonl"))[-1]["step"] == 5


def test_a_resumed_run_says_which_fields_are_now_read():
    shutil.copy("0.png", "gone.png")
    said = " ".join(nemo_mm("train", "+conf=fields.yaml").err.split())
    for name in ("messages.weight", "image_path"):
        assert f"the data's field {name} is now read (1 record)" in said


def test_a_checkpoint_of_format_2_resumes():
    """It was written in fp16, under the planner's layout for two ranks."""
    shutil.copytree(GOLDEN / "formats/2", "second")
    overrides = [
        "+conf=settings.yaml",
        "exp_manager.explicit_log_dir=second",
        "trainer.precision=16",
    ]
    run_ranks(1, train_rank, overrides)
    expected = curve(read_metrics(Path("second/unbroken.jsonl"))[2:])
    assert curve(read_metrics(Path("second/metrics.jsonl"))) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("kind", ["lora", "dpo", "dpo_moving_reference", "reward", "video"])
def test_each_kind_of_run_resumes(kind):
    run_ranks(1, train_rank, [f"+conf={kind}.yaml"])
    expected = curve(read_metrics(Path(kind, "unbroken.jsonl"))[2:])
    assert curve(read_metrics(Path(kind, "metrics.jsonl"))) == pytest.approx(expected, rel=1e-4)


def test_dpo_resumes_by_its_stored_scores_without_the_run_that_it_began_with():
    """The scores go by the media's times. The second resume is from today's format."""
    for name in ("0.png", "0.mp4"):
        os.utime(name, ns=(0, 0))
    for stop in (
        "exp_manager.checkpoint_callback_params.every_n_train_steps=1",
        "trainer.max_steps=4",
    ):
        shutil.rmtree("dpo_without_reference/checkpoints/step_00000004", ignore_errors=True)
        run_ranks(1, train_rank, ["+conf=dpo_without_reference.yaml", stop])
    found, unbroken = (
        read_metrics(Path("dpo_without_reference", name))
        for name in ("metrics.jsonl", "unbroken.jsonl")
    )
    assert curve(found) == pytest.approx(curve(unbroken[2:]), rel=1e-4)


def test_a_checkpoint_of_format_3_resumes_and_an_export_of_format_2_opens():
    shutil.copytree(GOLDEN / "formats/3", "third")
    run_ranks(1, train_rank, ["+conf=settings.yaml", "exp_manager.explicit_log_dir=third"])
    expected = curve(read_metrics(Path("unbroken.jsonl"))[2:])
    assert curve(read_metrics(Path("third/metrics.jsonl"))) == pytest.approx(expected, rel=1e-4)
    found = logits("third/export", QUESTION)[0][-1]
    np.testing.assert_allclose(found, np.load("last_logits.npy"), atol=1e-4)


def test_an_export_of_smolvlm_from_before_families_is_smolvlm(question):
    save_smolvlm("smol"), nemo_mm("export", "smol", "old")
    manifest = json.loads(Path("old/nemo_mm.json").read_text()) | {"format": 1}
    del manifest["architecture"]["family"], manifest["architecture"]["extra"]
    Path("old/nemo_mm.json").write_text(json.dumps(manifest))
    np.testing.assert_array_equal(logits("old", question), logits("smol", question))


def test_adapters_give_their_logits_from_a_run_and_from_an_export():
    keys = ("peft_scheme=lora", "restore_from_path=adapter")
    keys += ("lora_tuning.adapter_dim=2", "lora_tuning.target_modules=[all]")
    exported = logits("adapter/base", QUESTION, overrides=[f"model.peft.{key}" for key in keys])
    for found in (logits("lora", QUESTION), exported):
        np.testing.assert_allclose(found[0][-1], np.load("lora_logits.npy"), atol=1e-4)


def test_a_reward_model_gives_its_score():
    output = nemo_mm("score", "reward", "--image=0.png", "--prompt=Why?", "--response=red")
    assert json.loads(output.out)["reward"] == pytest.approx(0.2041607, abs=1e-4)
