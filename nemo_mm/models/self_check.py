"""Before step 1, check the kernels that this rank's share of the model will use."""

from collections.abc import Iterator

from nemo_mm.engine import kernel_check
from nemo_mm.engine.grouped_experts import GroupedExperts
from nemo_mm.engine.machine import Machine
from nemo_mm.engine.tower_attention import TowerAttention
from nemo_mm.models.build import LocalModel


def check_kernels(model: LocalModel, machine: Machine) -> None:
    stage, device, config = model.chunks[0], machine.device, model.chunks[0].config
    if machine.on_gpu:
        kernel_check.check_compiled(compiled_calls(model, machine))
    if config.gradient_accumulation_fusion:
        kernel_check.check_gradient_sums(device, machine.dtype)
    if machine.on_gpu and any(isinstance(module, GroupedExperts) for module in stage.modules()):
        kernel_check.check_grouped_products(device, machine.dtype)
    if machine.attention != "sdpa":
        kernel_check.check_attention(stage.attention, config, device)
    for module in stage.modules() if machine.on_gpu else ():
        if isinstance(module, TowerAttention):
            kernel_check.check_tower(module, device, machine.dtype)


def compiled_calls(model: LocalModel, machine: Machine) -> Iterator[kernel_check.Call]:
    """Yield calls with the model's own widths, so that the graphs checked are those that train."""
    first, head = model.chunks[0], model.chunks[-1].output_layer
    yield from kernel_check.rotation_calls(first.config, first.rotary.rotation, machine.device)
    if head is not None:
        yield from kernel_check.head_calls(head.weight, head.shard)
