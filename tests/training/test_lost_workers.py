"""A data worker or the launcher is lost in the middle of a command, and runs follow each other."""

import json
import os
import signal
from pathlib import Path

import psutil
import pytest

import nemo_mm as api
from nemo_mm.checkpoint.manifest import find_checkpoint
from nemo_mm.errors import DataError
from tests.support.commands import (
    NEMO_MM,
    Background,
    is_gone,
    last_step,
    nemo_mm,
    said,
    start_training,
    wait_for,
)
from tests.support.ranks import run_alone, settings
from tests.training import soak

WORKER = "model.data.num_workers=1"
ENDLESS = ("trainer.max_steps=100000", "trainer.val_check_interval=null")
KILLED = "A data worker was killed by SIGKILL"

_DIES_WHILE_WRITING = """
import os, signal, socket

def write_half(connection, data):
    connection.send(data if len(data) == 8 else data[: len(data) // 2])
    if len(data) > 8:
        os.kill(os.getpid(), signal.SIGKILL)

def arm():
    if os.environ.get("RANK", "1") == "1" and os.path.exists("armed"):
        socket.socket.sendall = write_half

os.register_at_fork(after_in_child=arm)
"""
_HANGS = """
import os, pathlib, time
from nemo_mm.data.media.library import MediaLibrary

load = MediaLibrary.load

def stall(*arguments):
    if os.path.exists("armed"):
        time.sleep(2)  # the batches that were prefetched are used up meanwhile
        pathlib.Path("hangs").touch()
        time.sleep(999)
    return load(*arguments)

MediaLibrary.load = stall
"""


def plugin(code, is_armed=True):
    """Its fault sets in once the file `armed` exists."""
    Path("fault.py").write_text(code)
    if is_armed:
        Path("armed").touch()
    return "model.data.plugins=[fault.py]"


@pytest.mark.parametrize(
    ("command", "pieces"),
    [(["train"], 4), (["data", "check"], 1000)],
    ids=["indexing", "decoding in data check"],
)
def test_a_worker_killed_while_it_writes_ends_the_command(command, pieces, mixed_data):
    records = mixed_data.with_name("many.json")
    records.write_text(json.dumps(json.loads(mixed_data.read_text()) * 20))
    options = (
        plugin(_DIES_WHILE_WRITING),
        "model.data.cache_dir=cache",
        "model.data.preprocessing_num_workers=2",
        f"model.data.preprocessing_batch_size={pieces}",
    )
    assert KILLED in nemo_mm(*command, *settings("run", records, *options), status=1).err


@pytest.mark.slow
@pytest.mark.parametrize("phase", ["training", "validation"])
def test_one_ranks_killed_worker_ends_all_ranks_with_its_cause(phase, mixed_data):
    options = (f"model.data.val_dataset={mixed_data}", "trainer.val_check_interval=2")
    fault = plugin(_DIES_WHILE_WRITING, is_armed=phase == "training")
    group = start_training(2, settings("run", mixed_data, WORKER, ENDLESS[0], fault, *options))
    if phase == "validation":  # only its workers are forked from now on
        wait_for(lambda: last_step("run") or not group.processes[0].is_alive())
        Path("armed").touch()
    assert group.outcomes() == [1, 1]
    assert said().count(KILLED) == 1 and "rank 1" in said()
    assert "network" not in said() and "Traceback" not in said()


def _train_until_stuck(options):
    with pytest.raises(DataError) as raised:
        api.train(options)
    return str(raised.value), psutil.Process().children()


@pytest.mark.slow
def test_a_hung_worker_raises_in_a_script_and_names_the_record(mixed_data):
    options = settings("run", mixed_data, WORKER, plugin(_HANGS), "trainer.timeout_seconds=2")
    message, children = run_alone(_train_until_stuck, options)
    assert "A data worker got stuck while reading" in message and not children
    assert "mixed.json, record" in message and ".png" in message


@pytest.mark.slow
def test_ctrl_c_saves_and_stops_though_a_worker_hangs(mixed_data):
    fault = plugin(_HANGS, is_armed=False)
    group = start_training(1, settings("run", mixed_data, WORKER, *ENDLESS, fault))
    wait_for(lambda: last_step("run") or not group.processes[0].is_alive())
    Path("armed").touch()
    wait_for(Path("hangs").exists)
    os.kill(group.processes[0].pid, signal.SIGINT)
    assert group.outcomes(seconds=100) == [0]
    assert find_checkpoint("run").step == last_step("run")


@pytest.mark.slow
def test_ranks_end_with_a_launcher_that_is_killed_before_they_train(mixed_data):
    options = settings("run", mixed_data, *ENDLESS, "trainer.devices=2")
    with Background([*NEMO_MM, "train", *options]) as job:
        launcher = psutil.Process(job.process.pid)
        wait_for(lambda: len(launcher.children()) == 2)
        ranks = launcher.children()
        launcher.kill()
    try:
        wait_for(lambda: all(is_gone(rank.pid) for rank in ranks), seconds=120)
    finally:
        for rank in ranks:
            if not is_gone(rank.pid):
                rank.kill()


@pytest.mark.slow
def test_runs_in_a_row_leave_no_threads_descriptors_or_processes():
    assert len(run_alone(soak.soak, 4)) == 4
