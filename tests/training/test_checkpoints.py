"""What is saved when, what is kept, and what a resume refuses or reports."""

import json
import resource
import shutil
from pathlib import Path

import pytest

from nemo_mm.errors import WeightsError
from nemo_mm.utils.files import read_metrics
from tests.support.commands import nemo_mm
from tests.support.models import assert_same_bits, saved_tensors
from tests.support.ranks import Group, curve, settings, train, train_rank

KEEP = "exp_manager.checkpoint_callback_params"
EVERY_2 = f"{KEEP}.every_n_train_steps=2"


def kept(run="run"):
    return sorted(path.name.lstrip("step_0") for path in Path(run, "checkpoints").iterdir())


@pytest.fixture(scope="module")
def finished(tmp_path_factory, mixed_data):
    folder = tmp_path_factory.mktemp("finished")
    train(folder, mixed_data, EVERY_2)
    return folder


@pytest.fixture
def run(finished):
    return shutil.copytree(finished, "run")


def test_when_checkpoints_are_saved(finished, mixed_data):
    assert kept(finished) == ["2", "4", "5"]
    train("run", mixed_data, f"{KEEP}.train_time_interval=0", f"{KEEP}.async_save=false")
    assert kept() == ["1", "2", "3", "4", "5"]


@pytest.mark.parametrize(("mode", "best"), [("min", min), ("max", max)])
def test_the_best_and_the_latest_are_kept(mode, best, mixed_data):
    options = ("trainer.val_check_interval=1", "model.data.valid_size=3", f"{KEEP}.save_top_k=1")
    metrics = train("run", mixed_data, *options, f"{KEEP}.mode={mode}")
    _, step = best((line["val_loss"], line["step"]) for line in metrics if "val_loss" in line)
    assert kept() == sorted({str(step), "5"})


@pytest.mark.parametrize("victim", ["__0_0.distcp", ".metadata", "checkpoint.json"])
def test_a_cut_short_checkpoint_is_passed_over(victim, run, finished, mixed_data):
    path = Path(run, "checkpoints/step_00000005", victim)
    path.write_bytes(path.read_bytes()[:100])
    output = nemo_mm("train", *settings(run, mixed_data))
    assert "step_00000005 is not whole" in output.err
    assert "resumed from run/checkpoints/step_00000004" in output.err
    assert_same_bits(saved_tensors(run), saved_tensors(finished))
    assert curve(read_metrics(Path("run/metrics.jsonl"))) == curve(
        read_metrics(finished / "metrics.jsonl")
    )


def _train_with_little_room(overrides):
    import os

    if os.environ["RANK"] == "1":
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    return train_rank(overrides)


def test_a_failed_write_ends_all_ranks_and_leaves_the_last_checkpoint(run, finished, mixed_data):
    options = settings(run, mixed_data, EVERY_2, f"{KEEP}.save_top_k=0", "trainer.max_steps=500")
    for outcome in Group(2, _train_with_little_room, options).outcomes():
        assert isinstance(outcome, WeightsError) and "is the disk full?" in str(outcome)
    assert kept() == kept(finished)
    assert_same_bits(saved_tensors(run), saved_tensors(finished))


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("model.num_layers=2", "decoder.num_layers was 4 and is 2"),
        (
            "model.mm_cfg.llm.freeze=true",
            "what trains was llm, projector, tower and is projector, tower",
        ),
        ("exp_manager.resume_if_exists=false", "holds a run"),
    ],
)
def test_another_model_is_refused(override, words, run, mixed_data):
    assert words in nemo_mm("train", *settings(run, mixed_data, override), status=1).err


def test_changed_data_and_batch_size_are_named(run, mixed_data):
    shutil.copytree(mixed_data.parent, "data")
    Path("data/mixed.json").write_text(json.dumps(json.loads(mixed_data.read_text())[1:]))
    changes = ("model.global_batch_size=4", "trainer.max_steps=6")
    said = nemo_mm("train", *settings(run, "data/mixed.json", *changes)).err
    assert "model.global_batch_size was 8 and is 4" in said
    assert "the data in data/mixed.json is new or changed" in said
    assert read_metrics(Path("run/metrics.jsonl"))[-1]["consumed_samples"] == 44


def test_a_run_can_branch_from_anothers_checkpoint(finished, mixed_data):
    start = f"exp_manager.resume_from_checkpoint={finished}/checkpoints/step_00000002"
    assert [line["step"] for line in train("run", mixed_data, start)] == [3, 4, 5]
    assert_same_bits(saved_tensors("run"), saved_tensors(finished))
    assert "has reached step 5 already" in nemo_mm("train", *settings("run", mixed_data, start)).err


def test_a_later_format_is_refused(run):
    path = Path(run, "checkpoints/step_00000005/checkpoint.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    assert "Upgrade nemo_mm" in nemo_mm("generate", run, "--prompt=Why?", status=1).err


def test_opening_a_checkpoint_runs_no_code(run):
    path = Path(run, "checkpoints/step_00000005/.metadata")
    path.write_bytes(b"cos\nmkdir\n(Vran\ntR.".ljust(path.stat().st_size))
    assert "is damaged" in nemo_mm("generate", run, "--prompt=Why?", status=1).err
    assert not Path("ran").exists()
