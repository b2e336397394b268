"""Diverged weights end the run, and never take the place of a sound checkpoint."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.commands import nemo_mm, said, start_training
from tests.support.ranks import PP2, settings, train

KEEP = "exp_manager.checkpoint_callback_params"
ONE_KEPT = (f"{KEEP}.every_n_train_steps=2", f"{KEEP}.save_top_k=1")
STEADY = ("model.optim.sched.name=Constant",)

SPOILER = """
from nemo_mm.engine.optimizer import Optimizer

step = Optimizer.step

def spoiling_step(self, *arguments):
    result = step(self, *arguments)
    if self.counters()["updates"] == 5:
        self.shards(with_copies=True)[2].data.fill_(float("inf"))  # Adam's second moment
    return result

Optimizer.step = spoiling_step
"""


def kept():
    return sorted(path.name.replace("0000000", "") for path in Path("run/checkpoints").iterdir())


@pytest.fixture(scope="module")
def sound(tmp_path_factory, mixed_data):
    folder = tmp_path_factory.mktemp("sound")
    train(folder, mixed_data, *ONE_KEPT, "trainer.max_steps=4")
    return folder


@pytest.fixture
def go_on(sound, mixed_data):
    """Continue a sound run of four steps. Return what it said."""
    shutil.copytree(sound, "run")

    def command(*overrides, status=1):
        options = settings("run", mixed_data, *ONE_KEPT, "trainer.max_steps=12", *overrides)
        return " ".join(nemo_mm("train", *options, status=status).err.split())

    return command


def test_a_huge_rate_leaves_the_sound_checkpoint_and_a_way_back(go_on):
    error = go_on("model.optim.lr=1e30")
    assert "diverged at step 6" in error and error.count("mixed.json, record") == 8
    assert "goes on from run/checkpoints/step_00000004" in error and kept() == ["step_4"]
    assert json.loads(Path("run/status.json").read_text())["state"] == "failed"
    go_on("trainer.max_steps=6", status=0)
    assert kept() == ["step_6"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [("model.optim.lr=1e30",), ("model.optim.lr=50", "trainer.precision=16")],
    ids=["huge", "overflowing"],
)
def test_a_run_whose_last_update_diverges_does_not_finish(options, go_on):
    assert "diverged at step 5" in go_on("trainer.max_steps=5", *STEADY, *options)
    assert kept() == ["step_4"]


@pytest.mark.slow
def test_a_checkpoint_that_turns_out_diverged_is_set_aside(go_on):
    """Its weights look ordinary, and only the next step's fp16 overflows."""
    error = go_on("model.optim.lr=50", "trainer.precision=16", f"{KEEP}.every_n_train_steps=1")
    assert "goes on from run/checkpoints/step_00000004" in error
    assert kept() == ["diverged_step_5_1", "step_4"]


@pytest.mark.slow
def test_a_loss_that_explodes_but_stays_finite_prunes_nothing(go_on):
    assert "The loss has risen" in go_on("model.optim.lr=3", "trainer.max_steps=8", status=0)
    assert kept() == ["step_4", "step_6", "step_8"]


@pytest.mark.slow
def test_jobs_that_save_only_as_they_stop_still_prune(go_on):
    for _ in range(2):
        Path("run/STOP").touch()
        go_on(f"{KEEP}.every_n_train_steps=null", status=0)
    assert kept() == ["step_5", "step_6"]


@pytest.mark.slow
def test_a_validation_loss_that_is_no_longer_finite_ends_the_run(mixed_data):
    options = ("trainer.val_check_interval=1", "model.data.valid_size=3", "trainer.precision=16")
    train("run", mixed_data, *options, "trainer.max_steps=1")
    command = settings("run", mixed_data, *options, "model.optim.lr=50")
    assert "step 2. The validation loss" in nemo_mm("train", *command, status=1).err
    assert kept() == ["step_1"]


@pytest.mark.slow
def test_a_non_finite_moment_alone_ends_the_run(go_on):
    Path("spoiler.py").write_text(SPOILER)
    assert "state are no longer finite" in go_on("model.data.plugins=[spoiler.py]")
    assert kept() == ["step_4"]


@pytest.mark.slow
def test_all_ranks_end_a_short_run_that_diverges(mixed_data):
    options = settings("run", mixed_data, PP2, "trainer.max_steps=3", "model.optim.lr=1e30")
    assert start_training(2, options).outcomes() == [1, 1]
    assert said().count("diverged at step 3") == 1 and "from the beginning" in said()
    assert not Path("run/checkpoints").exists()
