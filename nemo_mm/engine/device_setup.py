"""Adapt torch and Megatron to the device, for as long as a model trains or answers."""

import torch

from nemo_mm.engine import cpu_stand_in, fused_gradients, workarounds
from nemo_mm.engine.machine import Machine
from nemo_mm.utils.patching import Patches


def set_up_device(machine: Machine, patches: Patches) -> None:
    """Every change is undone when `patches` is closed."""
    workarounds.install(patches)
    if not (machine.on_gpu and machine.compiles):
        # Megatron compiles small functions too, which takes a CPU a minute and gains it nothing.
        patches.enter_context(torch.compiler.set_stance("force_eager"))
    if not machine.on_gpu:
        cpu_stand_in.install(patches)
        return
    patches.enter_context(torch.cuda.device(machine.device))
    torch.cuda.set_device(machine.device)  # unlike the line above, this starts the device
    fused_gradients.install(patches)
    # Without TF32, float32 means the same as on a CPU.
    patches.callback(setattr, torch.backends.cudnn, "allow_tf32", torch.backends.cudnn.allow_tf32)
    torch.backends.cudnn.allow_tf32 = False
    # cuDNN's attention takes about a second to plan for each new shape, and ours vary.
    patches.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
    torch.backends.cuda.enable_cudnn_sdp(False)
