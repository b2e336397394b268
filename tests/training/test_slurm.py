"""The batch script under a real Slurm, started for the test on this machine's loopback."""

import json
import os
import shutil
import socket
import sys
import time
from pathlib import Path

import pytest

from nemo_mm.utils.files import read_metrics
from tests.support.commands import ROOT, Background, last_step, run, wait_for
from tests.support.ranks import curve, free_port, settings, train

pytestmark = pytest.mark.skipif(
    not shutil.which("slurmctld") or os.geteuid() != 0, reason="needs slurm-wlm, and root to run it"
)

CLUSTER = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
ProctrackType=proctrack/linuxproc
MpiDefault=none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SchedulerParameters=sched_interval=1
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=usual Nodes={host} Default=YES PriorityTier=1
PartitionName=urgent Nodes={host} PriorityTier=2
"""


SLOW_DISK = """
import time
from nemo_mm.checkpoint import manifest
seal = manifest.seal
manifest.seal = lambda *arguments: (time.sleep(4), seal(*arguments))
"""


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    host, ports = socket.gethostname().partition(".")[0], [free_port(), free_port()]
    Path("slurm.conf").write_text(CLUSTER.format(host=host, ports=ports, folder=tmp_path))
    Path("munge.key").write_bytes(os.urandom(128))
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    files = [f"--{name}-file={tmp_path}/munge.{name}" for name in ("key", "pid", "seed")]
    with Background(["munged", "-Ff", f"--socket={tmp_path}/munge.socket", *files], "munge.log"):
        wait_for(Path("munge.socket").exists)
        with (
            Background(["slurmctld", "-D"], "controller.log"),
            Background(["slurmd", "-D"], "node.log"),
        ):
            wait_for(lambda: "idle" in run(["sinfo"]).out, seconds=60)
            yield
            run(["scancel", "--signal=KILL", "--full", "--user=root"])


def status():
    return json.loads(Path("run/status.json").read_text())


def start_again(job):
    """Slurm holds a requeued job back for two minutes."""
    wait_for(lambda: "PENDING" in run(["squeue", f"--job={job}", "--format=%T"]).out, seconds=90)
    time.sleep(2)  # it would refuse a start within the second in which the job ended
    run(["scontrol", "update", f"JobId={job}", "StartTime=now"])


@pytest.mark.slow
def test_a_job_is_preempted_runs_out_of_time_and_still_finishes(slurm, mixed_data):
    Path("slow_disk.py").write_text(SLOW_DISK)
    options = (
        "trainer.max_steps=40",
        "trainer.val_check_interval=null",
        "model.data.plugins=[slow_disk.py]",
    )
    resources = (
        "--ntasks-per-node=2",
        "--cpus-per-task=1",
        "--gpus-per-node=0",
        "--output=job.log",
    )
    script = ROOT / "scripts/slurm/train.sbatch"
    submitted = run(
        ["sbatch", "--parsable", *resources, script, "run", *settings("run", mixed_data, *options)]
    )
    assert submitted.status == 0, submitted.err
    job = submitted.out.strip()

    wait_for(lambda: last_step("run") >= 3)
    assert run(["srun", "--partition=urgent", "--ntasks=2", "true"]).status == 0
    first = status()
    assert (first["state"], first["reason"]) == ("stopped", "SIGTERM"), Path("job.log").read_text()

    start_again(job)
    wait_for(lambda: last_step("run") >= first["step"] + 3)
    run(["scancel", "--signal=USR1", job])  # the warning that `sbatch --signal` sends
    wait_for(lambda: status()["reason"] == "SIGUSR1")
    start_again(job)
    wait_for(lambda: status()["state"] == "finished")

    assert Path("job.log").read_text().count("resumed from") == 2
    found = curve(read_metrics(Path("run/metrics.jsonl")))
    assert found == curve(train("unbroken", mixed_data, *options, ranks=2))
