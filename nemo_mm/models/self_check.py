"""Before step 1, check the kernels that this rank's share of the model will use."""

import logging
from collections.abc import Iterator
from dataclasses import replace

from nemo_mm.engine import kernel_check
from nemo_mm.engine.delta_net import GatedDeltaNet
from nemo_mm.engine.grouped_experts import GroupedExperts
from nemo_mm.engine.machine import Machine
from nemo_mm.engine.tower_attention import TowerAttention
from nemo_mm.models.build import LocalModel
from nemo_mm.models.vlm import VlmStage

log = logging.getLogger(__name__)


def check_kernels(model: LocalModel, machine: Machine) -> None:
    stage, device, config = model.chunks[0], machine.device, model.chunks[0].config
    if machine.on_gpu and (bits := model.spec.quantization_bit):
        kernel_check.check_dequantization(bits, device, machine.dtype)
    if not isinstance(stage, VlmStage):  # transformers' own module uses none of our kernels
        return
    if machine.on_gpu:
        kernel_check.check_compiled(compiled_calls(model, machine))
    if config.gradient_accumulation_fusion:
        kernel_check.check_gradient_sums(device, machine.dtype)
    if machine.on_gpu and any(isinstance(module, GroupedExperts) for module in stage.modules()):
        kernel_check.check_grouped_products(device, machine.dtype)
    if machine.attention != "sdpa":
        decoder = model.spec.decoder
        for window in dict.fromkeys(map(decoder.window_of, range(decoder.num_layers))):
            kernel_check.check_attention(replace(stage.attention, window=window), config, device)
    if machine.on_gpu:
        _check_delta_nets(model, machine)
    for module in stage.modules() if machine.on_gpu else ():
        if isinstance(module, TowerAttention):
            kernel_check.check_tower(module, device, machine.dtype)


def _check_delta_nets(model: LocalModel, machine: Machine) -> None:
    modules = (module for chunk in model.chunks for module in chunk.modules())
    net = next((module for module in modules if isinstance(module, GatedDeltaNet)), None)
    if net and net.is_fused:
        heads = net.groups * net.sizes.heads_per_key
        kernel_check.check_delta_rule(net.sizes, heads, machine.device, machine.dtype)
    elif net and machine.attention != "sdpa":
        log.warning(
            "The delta nets run in plain torch, which is slow on a GPU. For a fused kernel, "
            "install the `fla` extra (flash-linear-attention)."
        )


def compiled_calls(model: LocalModel, machine: Machine) -> Iterator[kernel_check.Call]:
    """Yield calls with the model's own widths, so that the graphs checked are those that train."""
    first, head = model.chunks[0], model.chunks[-1].output_layer
    yield from kernel_check.rotation_calls(first.config, first.rotary.rotation, machine.device)
    if head is not None:
        yield from kernel_check.head_calls(head.weight, head.shard)
