"""Signals, limits, diverging runs and lost ranks."""

import json
import os
import signal
import time
from pathlib import Path

import pytest

from nemo_mm.checkpoint.manifest import find_checkpoint
from tests.support import models
from tests.support.commands import (
    Background,
    last_step,
    nemo_mm,
    said,
    start_training,
    torchrun,
    wait_for,
)
from tests.support.ranks import PP2, settings, train
from tests.support.samples import record, write_records
from tests.training import fault_drill

ENDLESS = ("trainer.max_steps=100000", "trainer.val_check_interval=null")


def assert_stopped(reason):
    status = json.loads(Path("run/status.json").read_text())
    assert (status["state"], status["reason"]) == ("stopped", reason)
    assert status["step"] == last_step("run") == find_checkpoint("run").step


@pytest.fixture
def running(mixed_data):
    groups = []

    def start(*more, ranks=2):
        groups.append(start_training(ranks, settings("run", mixed_data, *ENDLESS, *more)))
        wait_for(lambda: last_step("run") or not groups[-1].processes[0].is_alive())
        return groups[-1]

    yield start
    for group in groups:
        group.kill()


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGINT"])
def test_a_signal_to_one_rank_saves_and_stops_all(name, running):
    group = running(PP2, "model.data.num_workers=1")
    os.kill(group.processes[1].pid, getattr(signal, name))
    assert group.outcomes() == [0, 0]
    assert_stopped(name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "reason", "ranks"),
    [("SIGTERM", "SIGTERM", 2), ("SIGINT", "SIGINT", 1), ("SIGUSR1", "the end of the launcher", 1)],
)
def test_a_signal_to_torchrun(name, reason, ranks, mixed_data):
    with Background([*torchrun(ranks), *settings("run", mixed_data, *ENDLESS)]) as job:
        wait_for(lambda: last_step("run") or job.process.poll())
        job.process.send_signal(getattr(signal, name))
        wait_for(lambda: "Stopped after step" in job.finish().err, seconds=60)
    status = json.loads(Path("run/status.json").read_text())
    assert_stopped(name if status["reason"] == name else reason)  # newer torchruns pass all on


def test_the_stop_file_and_a_second_job(running, mixed_data):
    group = running()
    assert "Another job is running" in nemo_mm("train", *settings("run", mixed_data), status=1).err
    Path("run/STOP").touch()
    assert group.outcomes() == [0, 0] and not Path("run/STOP").exists()
    assert_stopped("the stop file")


def test_max_time(running):
    assert running("trainer.max_time=00:00:01").outcomes() == [0, 0]
    assert_stopped("trainer.max_time")


def test_the_end_of_a_slurm_allocation(running, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + 4))
    assert running().outcomes() == [0, 0]
    assert_stopped("the end of the Slurm allocation")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "name", "words"),
    [
        (1, "SIGKILL", "Rank 1 died or does not answer"),
        (1, "SIGSTOP", "Rank 1 died or does not answer"),
        (0, "SIGSTOP", "The host of rank 0, at 127.0.0.1, has died or does not answer"),
    ],
)
def test_a_lost_rank_ends_the_job_with_its_name(victim, name, words, running):
    group = running("trainer.timeout_seconds=5")
    os.kill(group.processes[victim].pid, getattr(signal, name))
    group.processes[1 - victim].join(120)
    assert group.processes[1 - victim].exitcode == 1
    assert words in said() and "Traceback" not in said()


@pytest.mark.slow
def test_a_rank_that_waits_for_a_file_is_named(mixed_data):
    """The plugin stands for a hung file server."""
    Path("hang.py").write_text(
        "import os, time\nfrom nemo_mm.data.media.library import MediaLibrary\n"
        "if os.environ['RANK'] == '1':\n    MediaLibrary.load = lambda *_: time.sleep(999)\n"
    )
    options = settings(
        "run", mixed_data, "model.data.plugins=[hang.py]", "trainer.timeout_seconds=5"
    )
    assert start_training(2, options).outcomes() == [None, None]
    assert said().count("Rank 1 got stuck while loading the data of step 1") == 1
    assert "mixed.json, record" in said() and "network" not in said()


@pytest.fixture
def poisoned():
    """A model whose embedding of `Z` is not a number."""
    import torch

    decoder = models.save_decoder("llm")
    with torch.no_grad():
        decoder.model.embed_tokens.weight[models.built_in().convert_tokens_to_ids("Z")] = torch.nan
    decoder.save_pretrained("llm")
    in_order = ("model.data.dataloader_type=single", "model.global_batch_size=1")
    return (*models.pretrained("llm"), *in_order)


def test_a_non_finite_step_is_skipped_and_counted(poisoned):
    data = write_records("a.json", [record(question, "So.") for question in "aZbZc"])
    metrics = train("run", data, *poisoned, PP2, ranks=2)
    assert [line["loss"] is None for line in metrics] == [False, True, False, True, False]
    assert metrics[-1]["skipped_steps"] == 2 and metrics[-1]["loss"] < metrics[0]["loss"]


@pytest.mark.parametrize("every", [1, 10], ids=["logged", "unlogged"])
def test_several_in_a_row_stop_the_run_and_name_the_samples(every, poisoned):
    data = write_records("a.json", [record(question, "So.") for question in "aZZbc"])
    options = ("trainer.max_skipped_steps=2", f"trainer.log_every_n_steps={every}")
    output = nemo_mm("train", *settings("run", data, *poisoned, *options), status=1)
    assert not Path("run/checkpoints").exists()
    assert "2 steps in a row" in output.err and "a.json, record 2" in output.err


@pytest.mark.slow
def test_one_fault_of_each_kind_changes_no_bit(tmp_path):
    kinds = list(fault_drill.UNDER_ONE_LAYOUT)
    fault_drill.drill(tmp_path, kinds, faults=len(kinds), seed=0)


@pytest.mark.slow
def test_restarts_under_other_layouts_change_only_the_rounding(tmp_path):
    fault_drill.drill(tmp_path, ["layout"], faults=3, seed=0)
