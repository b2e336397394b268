"""Let Megatron run a whole model in this process, whatever else the process is part of.

Megatron keeps one set of process groups in globals. While a loaded model is at work they are
replaced by a group of one, so it can answer beside other models and in the middle of a run.
"""

import re
from functools import cache

import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.utils import GlobalMemoryBuffer
from torch.distributed import distributed_c10d

from nemo_mm.engine.default_group import start_default_group
from nemo_mm.engine.device_setup import set_up_device
from nemo_mm.engine.machine import Machine
from nemo_mm.engine.ranks import Ranks
from nemo_mm.engine.rendezvous import Rendezvous
from nemo_mm.utils.patching import Patches

_GROUP = re.compile(r"_(?!.*(GTP_WEIGHT|GLOO))[A-Z_]+_GROUP(_WITH_[A-Z_]+)?")


def run_alone(machine: Machine, patches: Patches) -> None:
    """Set up the device and the groups until `patches` is closed."""
    set_up_device(machine, patches)
    if not dist.is_initialized():  # Megatron's layers ask, though they send nothing
        rendezvous = Rendezvous(Ranks(), seconds=0)
        rendezvous.choose_gloo_interface()
        start_default_group("gloo", rendezvous.store, Ranks(), None, patches)
    alone = _group_of_one()
    # Transformer Engine asks torch for its rank in the group, which torch looks up here.
    known_groups = distributed_c10d._world.pg_group_ranks
    if alone not in known_groups:
        known_groups[alone] = {dist.get_rank(): 0}
        patches.callback(known_groups.pop, alone)
    for name in list(vars(parallel_state)):
        if _GROUP.fullmatch(name):
            patches.set(parallel_state, name, alone)
        elif name.startswith(("_MPU_", "_VIRTUAL_PIPELINE_")):
            patches.set(parallel_state, name, None)
    patches.set(parallel_state, "_GLOBAL_MEMORY_BUFFER", GlobalMemoryBuffer())


@cache
def _group_of_one() -> dist.ProcessGroup:
    """Make a group without a backend, and so without threads or sockets. Layers keep it."""
    return dist.ProcessGroup(dist.HashStore(), 0, 1)
