"""Let Megatron run a whole model in this process, whatever else the process is part of.

Megatron keeps one set of process groups in globals. While a loaded model is at work they are
replaced by a group of one, so it can answer beside other models and in the middle of a run.
"""

import re

import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.utils import GlobalMemoryBuffer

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
    # It has no backend, and so neither threads nor sockets. Layers may keep it for good.
    alone = dist.ProcessGroup(dist.HashStore(), 0, 1)
    for name in list(vars(parallel_state)):
        if _GROUP.fullmatch(name):
            patches.set(parallel_state, name, alone)
        elif name.startswith(("_MPU_", "_VIRTUAL_PIPELINE_")):
            patches.set(parallel_state, name, None)
    # Else these two would be looked up among torch's registered groups.
    patches.set(parallel_state, "_MPU_PIPELINE_MODEL_PARALLEL_RANK", 0)
    patches.set(parallel_state, "_MPU_PIPELINE_MODEL_PARALLEL_WORLD_SIZE", 1)
    patches.set(parallel_state, "_GLOBAL_MEMORY_BUFFER", GlobalMemoryBuffer())
