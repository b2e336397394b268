"""This process's place in the job, as torchrun, Slurm or another launcher tells it."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from nemo_mm.config.schema import TrainerConfig
from nemo_mm.errors import ConfigError
from nemo_mm.utils.console import counted
from nemo_mm.utils.workers import usable_cpus


@dataclass(frozen=True, kw_only=True)
class Ranks:
    launcher: str | None = None
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    nodes: int = 1
    knows_nodes: bool = True
    """False until the ranks have met, if the launcher does not say which share a node."""
    cpus_per_task: int | None = None
    address: str = "127.0.0.1"
    port: int = 0

    @classmethod
    def from_environment(cls, env: Mapping[str, str] = os.environ) -> "Ranks":
        try:
            if "RANK" in env and "WORLD_SIZE" in env:
                return _from_torch_variables(env)
            # A batch script and an interactive shell have Slurm's variables too, but no task list.
            if int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
                return _from_srun(env)
        except (KeyError, ValueError, IndexError) as error:
            raise ConfigError(
                f"A variable of the launcher is missing or unreadable: {error}."
            ) from error
        return cls()

    def own_cpus(self) -> int:
        """Count the cores that this rank may keep busy."""
        if self.cpus_per_task:  # with task affinity, the mask is this rank's own already
            return min(usable_cpus(), self.cpus_per_task)
        return max(usable_cpus() // self.local_size, 1)

    def check_counts(self, trainer: TrainerConfig) -> None:
        """Check the settings against what was launched. A mismatch would make the job hang."""
        processes = counted(self.local_size, "process", "processes")
        wanted = (
            ("trainer.devices", trainer.devices, self.local_size, f"{processes} on this node"),
            ("trainer.num_nodes", trainer.num_nodes, self.nodes, counted(self.nodes, "node")),
        )
        for key, value, count, what in wanted:
            if value not in (None, -1, "auto", count):
                raise ConfigError(
                    f"{key}={value}, but {self.launcher or 'no launcher'} started {what}. "
                    f"Start the job with torchrun or srun to match, or set {key}=null."
                )


def _from_torch_variables(env: Mapping[str, str]) -> Ranks:
    """Read RANK and WORLD_SIZE, which torchrun, Pyxis, Kubernetes and users' wrappers set."""
    size = int(env["WORLD_SIZE"])
    if "LOCAL_WORLD_SIZE" not in env and int(env.get("SLURM_STEP_NUM_TASKS", 0)) == size > 1:
        return replace(_from_srun(env), rank=int(env["RANK"]))
    ranks = Ranks(
        launcher="the launcher",
        rank=int(env["RANK"]),
        size=size,
        local_rank=int(env.get("LOCAL_RANK", 0)),
        address=env["MASTER_ADDR"],
        port=int(env["MASTER_PORT"]),
    )
    if "LOCAL_WORLD_SIZE" not in env:
        return replace(ranks, nodes=size, knows_nodes=size == 1)
    local_size = int(env["LOCAL_WORLD_SIZE"])
    nodes = int(env.get("GROUP_WORLD_SIZE", size // local_size))
    return replace(ranks, launcher="torchrun", local_size=local_size, nodes=nodes)


def _from_srun(env: Mapping[str, str]) -> Ranks:
    per_node = env["SLURM_STEP_TASKS_PER_NODE"]  # such as 8(x4), or 3,2
    if len(counts := {int(part.partition("(")[0]) for part in per_node.split(",")}) > 1:
        raise ConfigError(
            f"srun spread the tasks unevenly over the nodes ({per_node}). Use --ntasks-per-node."
        )
    nodes = int(env["SLURM_STEP_NUM_NODES"])
    first_node = "127.0.0.1" if nodes == 1 else _first_host(env["SLURM_STEP_NODELIST"])
    # Below the ports that the kernel hands out, and apart for the steps and jobs of one node.
    port = 15000 + (int(env["SLURM_JOB_ID"]) * 16 + int(env.get("SLURM_STEP_ID", 0))) % 14000
    return Ranks(
        launcher="srun",
        rank=int(env["SLURM_PROCID"]),
        size=int(env["SLURM_STEP_NUM_TASKS"]),
        local_rank=int(env["SLURM_LOCALID"]),
        local_size=counts.pop(),
        nodes=nodes,
        cpus_per_task=int(env.get("SLURM_CPUS_PER_TASK", 0)) or None,
        address=env.get("MASTER_ADDR", first_node),
        port=int(env.get("MASTER_PORT", port)),
    )


def _first_host(node_list: str) -> str:
    """Return the first host of a Slurm node list: gpu07 for `gpu[07-09,12],cpu1`.

    Containers have no `scontrol` to ask.
    """
    return re.sub(r"\[(\d+)[^]]*\]", r"\1", node_list).partition(",")[0]
