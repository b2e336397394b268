"""What Pyxis, Slurm, Kubernetes and NVIDIA's images really give a job."""

import os
import re
import resource
import shutil
import socket
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from packaging.requirements import Requirement

from nemo_mm.engine import machine
from nemo_mm.engine.ranks import Ranks
from nemo_mm.engine.rendezvous import Rendezvous
from nemo_mm.errors import ConfigError
from nemo_mm.utils.files import read_metrics
from tests.support import models
from tests.support.commands import NEMO_MM, ROOT, Background, run
from tests.support.ranks import Group, curve, run_ranks, settings, train

SRUN = {
    "SLURM_STEP_NUM_TASKS": "32",
    "SLURM_STEP_TASKS_PER_NODE": "8(x4)",
    "SLURM_STEP_NUM_NODES": "4",
    "SLURM_STEP_NODELIST": "gpu[01-04]",
    "SLURM_JOB_ID": "7",
    "SLURM_PROCID": "9",
    "SLURM_LOCALID": "1",
}
WRAPPER = {"RANK": "9", "WORLD_SIZE": "32", "MASTER_ADDR": "gpu01", "MASTER_PORT": "61007"}
PYXIS = SRUN | WRAPPER | {"LOCAL_RANK": "1"}  # enroot's hook for NVIDIA's PyTorch images


@pytest.mark.parametrize("variables", [PYXIS, SRUN | WRAPPER], ids=["pyxis", "wrapper"])
def test_torchs_variables_under_srun_go_with_slurms_counts(variables):
    ranks = Ranks.from_environment(variables)
    assert (ranks.rank, ranks.nodes, ranks.local_size, ranks.port) == (9, 4, 8, 61007)
    assert machine._device(8, ranks) == torch.device("cuda", 1)


@pytest.mark.parametrize("variables", [SRUN, WRAPPER], ids=["srun", "a_pod_per_gpu"])
def test_a_rank_that_is_shown_one_gpu_takes_it(variables):
    assert machine._device(1, Ranks.from_environment(variables)) == torch.device("cuda", 0)


def test_torchrun_under_srun_keeps_its_own_counts():
    ranks = Ranks.from_environment(PYXIS | {"LOCAL_WORLD_SIZE": "16", "SLURM_CPUS_PER_TASK": "64"})
    assert (ranks.nodes, ranks.local_size, ranks.cpus_per_task) == (2, 16, None)
    with pytest.raises(ConfigError, match="runs 16 processes but has 1 GPU"):
        machine._device(1, ranks)


def _place_among(hosts, gpus):
    from nemo_mm.engine.runtime import _check_own_gpu

    del os.environ["LOCAL_WORLD_SIZE"], os.environ["LOCAL_RANK"]
    rank = int(os.environ["RANK"])
    socket.gethostname = lambda: hosts[rank]
    torch.cuda.get_device_properties = lambda device: SimpleNamespace(uuid=gpus[rank])
    rendezvous = Rendezvous(Ranks.from_environment(), 60)
    ranks = rendezvous.placed_ranks()
    _check_own_gpu(machine.Machine(device=torch.device("cuda"), dtype=None), ranks, rendezvous)
    return ranks.nodes, ranks.local_size, ranks.local_rank


def test_without_counts_the_ranks_go_by_their_hosts_names():
    assert run_ranks(3, _place_among, "aba", "xyz") == [(2, 2, 0), (2, 1, 0), (2, 2, 1)]


def test_ranks_that_are_shown_the_same_gpu_are_refused():
    for outcome in Group(2, _place_among, "aa", "xx").outcomes():
        assert isinstance(outcome, ConfigError) and "runs 2 processes" in str(outcome)


@pytest.mark.parametrize(("mask", "more", "cpus"), [(8, "8", 8), (128, "8", 8), (128, "0", 16)])
def test_a_rank_gets_the_cpus_of_its_task(mask, more, cpus, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(mask))
    assert Ranks.from_environment(SRUN | {"SLURM_CPUS_PER_TASK": more}).own_cpus() == cpus


def _groups_and_limit(overrides):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(1024, hard), hard))
    backends, new_group = [], torch.distributed.new_group
    torch.distributed.new_group = lambda *given, **options: (
        backends.append(options.get("backend")) or new_group(*given, **options)
    )
    with models.built(overrides) as built:
        models.trainer(*built)
    return backends.count("gloo"), resource.getrlimit(resource.RLIMIT_NOFILE) == (hard, hard)


def test_a_job_makes_two_gloo_groups_and_room_for_their_sockets(mixed_data):
    assert run_ranks(2, _groups_and_limit, settings("run", mixed_data)) == [(2, True)] * 2


@pytest.fixture
def two_hosts():
    """Two network namespaces with a cable between them. It leads nowhere else."""
    names = [f"nemo{os.getpid()}{side}" for side in "ab"]
    if not shutil.which("ip") or run(["ip", "netns", "add", names[0]]).status:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    steps = [
        f"netns add {names[1]}",
        f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}",
    ]
    for number, name in enumerate(names, 1):
        steps += [f"-n {name} address add 192.0.2.{number}/24 dev cable"]
        steps += [f"-n {name} link set {device} up" for device in ("cable", "lo")]
    try:
        for step in steps:
            assert run(["ip", *step.split()]).status == 0, step
        yield names
    finally:
        for name in names:
            run(["ip", "netns", "delete", name])


@pytest.mark.slow
def test_gloo_connects_where_the_masters_own_name_leads_to_its_loopback(two_hosts, mixed_data):
    """Debian's hosts file gives a machine's own name the address 127.0.1.1."""
    options = settings("run", mixed_data, "trainer.max_steps=2")

    def rank(number, master):
        variables = {"RANK": str(number), "WORLD_SIZE": "2", "MASTER_ADDR": master}
        command = ["ip", "netns", "exec", two_hosts[number], *NEMO_MM, "train", *options]
        environment = os.environ | variables | {"MASTER_PORT": "29500"}
        return Background(command, f"{number}.log", env=environment)

    with rank(0, "127.0.1.1") as first, rank(1, "192.0.2.1") as second:
        outputs = first.finish(), second.finish()
    assert [output.status for output in outputs] == [0, 0], outputs
    expected = curve(train("one", mixed_data, "trainer.max_steps=2"))
    assert curve(read_metrics(Path("run/metrics.jsonl"))) == pytest.approx(expected, rel=1e-4)


def _with_programs(**scripts):
    """Return an environment in which these shell scripts come first on the PATH."""
    for name, text in scripts.items():
        Path(name).write_text(f"#!/bin/sh\n{text}\n")
        Path(name).chmod(0o755)
    kept = {k: v for k, v in os.environ.items() if not re.match("HF_HOME|.*CACHE", k)}
    return kept | {"PATH": f"{Path.cwd()}:{os.environ['PATH']}", "HOME": str(Path.cwd())}


def test_the_container_gets_the_hubs_token_and_the_caches(tmp_path):
    environment = _with_programs(srun='printf "%s\\n" "$@"; env')
    environment |= {"IMAGE": "a.sqsh", "SLURM_JOB_END_TIME": "1"}
    script = ["bash", "scripts/slurm/train_container.sbatch", tmp_path / "run", "+conf=demo"]
    lines = run(script, cwd=ROOT, env=environment).out.splitlines()
    given = dict(line.split("=", 1) for line in lines if "=" in line)
    assert given["HF_HOME"] == str(tmp_path / ".cache/huggingface")
    for name in ("HF_HOME", "NEMO_MM_CACHE", "TRITON_CACHE_DIR"):
        assert name in given["--container-env"].split(",") and Path(given[name]).is_dir()
        assert f"{given[name]}:{given[name]}" in given["--container-mounts"].split(",")


@pytest.mark.parametrize("script", ["train", "train_container"])
def test_a_batch_script_asks_for_the_nodes_memory(script):
    assert "#SBATCH --mem=0" in (ROOT / f"scripts/slurm/{script}.sbatch").read_text().splitlines()


@pytest.mark.slow
def test_the_install_script_drops_the_images_pins_and_imports_megatron():
    """Only pip is replaced, since it would download."""
    python = f"""case "$*" in
      *"pip list"*) echo torch==2.11.0a0;;
      *"pip install"*) echo "pins: [$PIP_CONSTRAINT]";;
      *) {sys.executable} -X importtime "$@" 2>&1 | grep ' megatron.core$';;
    esac"""
    environment = _with_programs(python=python, **{"nemo-mm": ":"}) | {"PIP_CONSTRAINT": "pins.txt"}
    output = run(["bash", ROOT / "scripts/install_beside_torch.sh"], env=environment)
    assert output.status == 0 and "pins: []" in output.out and "megatron.core" in output.out


def test_the_torch_of_nvidias_images_is_accepted():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [found for found in map(Requirement, project["dependencies"]) if found.name == "torch"]
    assert [r.specifier.contains("2.11.0a0+a6c236b.nv26.3", True) for r in wanted] == [True, True]
