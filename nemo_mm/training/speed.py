"""Look up a device's peak FLOP/s, and measure the most memory that this rank has used on it."""

import resource
import sys

import torch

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
    """Return the device's dense bf16 FLOP/s, or None if the device is not in the table."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((peak * 1e12 for model, peak in _PEAKS.items() if model in name), None)


def peak_memory(device: torch.device) -> int:
    """Return the peak bytes allocated on a GPU, or on a CPU the process's peak resident size."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
