"""How fast a step was, and how much memory the busiest rank has needed."""

import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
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


class Stopwatch:
    """Times the steps between two readings of the device, and their waits for data."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._began, self.waited = time.perf_counter(), 0.0

    def elapsed(self) -> float:
        return time.perf_counter() - self._began

    @contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.waited += time.perf_counter() - began


def speed_metrics(
    runtime: "Runtime", *, steps: int, seconds: float, waited: float, tokens: int, operations: float
) -> dict[str, float]:
    """Average over some steps. The operations are the policy's, without padding or recomputing."""
    flops = operations / seconds
    metrics = {
        "step_seconds": seconds / steps,
        "data_wait_seconds": waited / steps,
        "tokens_per_second": tokens / seconds,
        "model_flops_per_second": flops,
    }
    peak = peak_flops(runtime.machine.device)
    return metrics | ({"mfu": flops / (peak * runtime.ranks.size)} if peak else {})
