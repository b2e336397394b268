"""How fast a step was, and how much memory the busiest rank has needed."""

import resource
import sys
import time
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from nemo_mm.engine.runtime import Runtime

# Dense bf16 TFLOP/s, from NVIDIA's data sheets. The first name that fits counts.
_PEAKS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "H800": 989,
    "GB200": 2500,
    "B200": 2250,
    "A100": 312,
    "A800": 312,
    "L40S": 362,
}


def peak_flops(device: torch.device) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((peak * 1e12 for model, peak in _PEAKS.items() if model in name), None)


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def speed_metrics(
    runtime: "Runtime", operations: float, tokens: int, began: float, waited: float
) -> dict[str, float]:
    """A collective. The operations are those of the policy, without padding and recomputation."""
    device = runtime.machine.device
    if runtime.machine.on_gpu:
        torch.cuda.synchronize(device)
    waited, memory = runtime.largest([waited, peak_memory(device)])
    seconds = time.perf_counter() - began
    flops = operations / seconds
    metrics = {
        "step_seconds": seconds,
        "data_wait_seconds": waited,
        "tokens_per_second": tokens / seconds,
        "model_flops_per_second": flops,
        "peak_memory_gib": memory / 2**30,
    }
    peak = peak_flops(device)
    return metrics | ({"mfu": flops / (peak * runtime.ranks.size)} if peak else {})
