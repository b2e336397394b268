"""torchrun on two nodes and with restarts, srun's variables, and what a run logs."""

import json
import os
import sys
from pathlib import Path

import psutil
import pytest

from nemo_mm.config.schema import TrainerConfig
from nemo_mm.engine.ranks import Ranks
from nemo_mm.errors import ConfigError, JobError
from nemo_mm.utils.files import read_metrics
from tests.support.commands import ROOT, Background, last_step, nemo_mm, torchrun, wait_for
from tests.support.ranks import PP2, Group, curve, free_port, settings, train, train_rank
from tests.support.samples import record, write_records

SRUN = {
    "SLURM_STEP_NUM_TASKS": "16",
    "SLURM_STEP_TASKS_PER_NODE": "4(x4)",
    "SLURM_STEP_NUM_NODES": "4",
    "SLURM_STEP_NODELIST": "gpu[07-09],other",
    "SLURM_JOB_ID": "77",
    "SLURM_PROCID": "9",
    "SLURM_LOCALID": "1",
}


@pytest.mark.slow
def test_two_nodes_with_caches_of_their_own(mixed_data):
    meeting = (f"--master-port={free_port()}", "--master-addr=127.0.0.1")

    def node(number):
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", *meeting]
        options = settings("run", mixed_data, PP2, f"model.data.cache_dir=cache{number}")
        command = [*launcher, f"--node-rank={number}", ROOT / "scripts/train_neva.py", *options]
        return Background(command, f"{number}.log", env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})

    with node(0) as first, node(1) as second:
        outputs = first.finish(), second.finish()
    assert [output.status for output in outputs] == [0, 0], outputs
    found = curve(read_metrics(Path("run/metrics.jsonl")))
    assert found == pytest.approx(curve(train("one", mixed_data)), rel=1e-4)
    assert any(Path("cache1/index").iterdir())


@pytest.mark.slow
def test_torchrun_restarts_a_job_that_lost_a_rank(mixed_data):
    options = (
        "trainer.max_steps=16",
        "model.global_batch_size=4",
        "exp_manager.checkpoint_callback_params.every_n_train_steps=2",
    )
    with Background(
        [*torchrun(2, "--max-restarts=1"), *settings("run", mixed_data, *options)]
    ) as job:
        wait_for(lambda: last_step("run") >= 5 or job.process.poll())
        psutil.Process(job.process.pid).children()[1].kill()
        output = job.finish()
    assert output.status == 0 and "resumed from" in output.err, output.err
    found = curve(read_metrics(Path("run/metrics.jsonl")))
    assert found == curve(train("unbroken", mixed_data, *options, ranks=2))


def test_ranks_and_one_address_follow_from_srun():
    ranks = Ranks.from_environment(SRUN)
    assert (ranks.rank, ranks.size, ranks.local_rank, ranks.local_size) == (9, 16, 1, 4)
    assert ranks.address == "gpu07"
    assert ranks.port != Ranks.from_environment(SRUN | {"SLURM_JOB_ID": "78"}).port
    with pytest.raises(ConfigError, match=r"trainer\.devices=8, but srun started 4"):
        ranks.check_counts(TrainerConfig(devices=8))
    with pytest.raises(ConfigError, match="unevenly"):
        Ranks.from_environment(SRUN | {"SLURM_STEP_TASKS_PER_NODE": "5,4(x2),3"})
    assert Ranks.from_environment({"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}).size == 1


def test_a_rank_that_never_comes_is_named(mixed_data):
    options = settings("run", mixed_data, "trainer.startup_timeout_seconds=2")
    (outcome,) = Group(1, train_rank, options, environment={"WORLD_SIZE": "2"}).outcomes()
    assert isinstance(outcome, JobError) and "have not come: [1]" in str(outcome)


def _train_on_own_file():
    return train_rank(settings("run", f"{os.environ['RANK']}.json"))


def test_nodes_with_different_data_are_refused():
    for rank in range(2):
        write_records(f"{rank}.json", [record("Why?", f"{rank}")])
    for outcome in Group(2, _train_on_own_file).outcomes():
        assert isinstance(outcome, JobError) and "differ in their data" in str(outcome)


def test_trackers_speed_and_the_profiler(mixed_data, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    wanted = ("create_tensorboard_logger=true", "create_wandb_logger=true", "profile_steps=[2]")
    metrics = train("run", mixed_data, *(f"exp_manager.{option}" for option in wanted))
    board = EventAccumulator("run/tensorboard").Reload()
    assert [event.value for event in board.Scalars("loss")] == pytest.approx(
        [m["loss"] for m in metrics]
    )
    speeds = ("tokens_per_second", "model_flops_per_second", "peak_memory_gib", "data_wait_seconds")
    assert all(metrics[-1][name] > 0 for name in speeds)
    (history,) = Path("run/wandb").glob("offline-*/*.wandb")
    assert b"grad_norm" in history.read_bytes()
    trace = json.loads(Path("run/profile/step_2_rank_0.json").read_text())
    assert any(event.get("name") == "aten::mm" for event in trace["traceEvents"])


def test_doctor():
    import torch

    lines = nemo_mm("doctor", "trainer.accelerator=cpu").out.splitlines()
    assert ["torch", torch.__version__.partition("+")[0]] in [
        line.partition("+")[0].split() for line in lines
    ]
    assert lines[-1].endswith("CPU, float32, torch layers, SDPA attention")
