"""`status.json` after every kind of exit."""

import os
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest

from nemo_mm.errors import JobError
from nemo_mm.training.launcher import launch
from nemo_mm.training.status import read_status
from tests.support.commands import nemo_mm, run, said, start_training, wait_for
from tests.support.ranks import Group, settings

RUN = Path("run")
PLUGIN = """
import os, time
import nemo_mm.errors

class Event(nemo_mm.Callback):
    def on_step_start(self, run):
        if run.step == 3 and run.rank == {rank}:
            {action}

nemo_mm.register_callback("event", Event)
"""


def before_step_3(action, data, *more, rank=0):
    Path("event.py").write_text(PLUGIN.format(action=action, rank=rank))
    return settings(RUN, data, "model.data.plugins=[event.py]", "model.global_batch_size=2", *more)


def assert_failed(step, words):
    status = read_status(RUN)
    assert (status["state"], status["step"]) == ("failed", step) and words in status["reason"]


def test_a_mistake_is_recorded_before_the_model_is_built_and_during_training(mixed_data):
    nemo_mm("train", *settings(RUN, "nowhere.json"), status=1)
    assert_failed(0, "nowhere.json")
    nemo_mm("train", *before_step_3("raise nemo_mm.errors.UserError('No.')", mixed_data), status=1)
    assert_failed(2, "No.")


@pytest.mark.slow
def test_a_crash_of_another_rank_is_recorded_with_its_cause(mixed_data):
    with pytest.raises(RuntimeError):
        start_training(2, before_step_3("1 / 0", mixed_data, rank=1)).outcomes()
    assert_failed(2, "ZeroDivisionError: division by zero")


@pytest.mark.slow
def test_a_killed_rank_is_recorded_although_a_launcher_ends_the_others(mixed_data):
    group = start_training(2, before_step_3("os.kill(os.getpid(), 9)", mixed_data, rank=1))
    group.processes[1].join(300)
    time.sleep(1)
    group.processes[0].terminate()
    group.outcomes()
    assert_failed(2, "Rank 1 died")


@pytest.mark.slow
def test_the_step_is_current_and_only_a_second_ctrl_c_changes_the_record(mixed_data):
    options = before_step_3("time.sleep(999)", mixed_data)
    group = start_training(1, options)
    try:
        wait_for(lambda: read_status(RUN).get("step") == 2)
        assert "Another job is running" in nemo_mm("train", *options, status=1).err
        nemo_mm("train", *settings(RUN, "nowhere.json"), status=1)
        status = read_status(RUN)
        assert (status["state"], status["pid"]) == ("running", group.processes[0].pid)
        for _ in range(2):
            time.sleep(1.2)
            os.kill(status["pid"], signal.SIGINT)
        assert group.outcomes() == [130]
    finally:
        group.kill()
    assert_failed(2, "Ctrl-C")


@pytest.mark.slow
def test_the_watchdog_records_why_it_ends_the_process(mixed_data):
    options = before_step_3("time.sleep(999)", mixed_data, "trainer.timeout_seconds=2")
    assert start_training(1, options).outcomes() == [None]
    assert_failed(2, "got stuck while computing step 3")


@pytest.mark.parametrize(
    ("end", "words"), [("os.kill(os.getpid(), 9)", "SIGKILL"), ("os._exit(3)", "status 3")]
)
def test_the_launcher_records_the_end_of_ranks_that_could_not(end, words):
    running = "{'state': 'running', 'step': 7, 'updated': time.time()}"
    write = f"pathlib.Path('run/status.json').write_text(json.dumps({running}))"
    RUN.mkdir()
    try:
        launch([sys.executable, "-c", f"import json, os, pathlib, time; {write}; {end}"], 1, RUN)
    except JobError:
        assert words == "SIGKILL"
    assert_failed(7, words)


def _twice_with_rank_set(options):
    import io
    from contextlib import redirect_stderr

    from nemo_mm.cli import main

    with redirect_stderr(io.StringIO()) as err:
        main(options), main(options)
    return err.getvalue()


def test_the_same_mistake_is_printed_for_each_job_but_once_for_its_ranks():
    for _ in range(2):
        one_port = {"MASTER_PORT": "29500"}
        job = Group(1, _twice_with_rank_set, ["train", "model.sed=1"], environment=one_port)
        assert job.outcomes()[0].count("Unknown key model.sed") == 2
    assert start_training(2, ["model.sed=1"]).outcomes() == [1, 1]
    assert said().count("Unknown key model.sed") == 1


@pytest.fixture
def small_disk():
    RUN.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", RUN]
    if not shutil.which("mount") or run(mount).status:
        pytest.skip("needs the right to mount a tmpfs")
    yield
    run(["umount", "--lazy", RUN])


FILL = "os.system('cat /dev/zero > run/filler 2> /dev/null')"


@pytest.mark.slow
def test_a_full_disk_is_named_and_recorded(small_disk, mixed_data):
    board = ("exp_manager.create_tensorboard_logger=true", "trainer.max_steps=99")
    options = before_step_3(FILL, mixed_data, *board)
    for moment in ("during the run", "at its start"):
        output = nemo_mm("train", *options, status=1).err
        assert "The disk of run is full" in output and "Traceback" not in output, moment
        status = read_status(RUN)
        assert status["state"] == "failed" and status["step"] >= 3 and "full" in status["reason"]
