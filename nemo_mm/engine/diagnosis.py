"""Report what is installed, and what a run on this machine would use."""

import importlib.metadata
import platform
from collections.abc import Iterator

import psutil
import torch

from nemo_mm import __version__
from nemo_mm.config.schema import Config
from nemo_mm.engine.machine import inspect_machine, is_installed
from nemo_mm.engine.ranks import Ranks
from nemo_mm.utils.files import cache_folder
from nemo_mm.utils.workers import usable_cpus

_PACKAGES = (
    "torch",
    "megatron-core",
    "transformers",
    "transformer-engine",
    "av",
    "decord",
    "wandb",
)


def diagnose(config: Config) -> Iterator[tuple[str, str]]:
    """Yield a label and a value for each line of the report."""
    yield "nemo_mm", __version__
    yield "Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    for name in _PACKAGES:
        try:
            yield name, importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            yield name, "not installed"
    yield "Apex kernels", "installed" if is_installed("amp_C") else "not installed"
    yield "CPUs", f"{usable_cpus()}, with {psutil.virtual_memory().total / 2**30:.0f} GiB"
    yield from _gpus()
    yield "Cache", str(cache_folder(config.model.data.cache_dir))
    yield "A run uses", str(inspect_machine(config.trainer, config.model, Ranks(), head_width=128))


def _gpus() -> Iterator[tuple[str, str]]:
    if not torch.cuda.is_available():
        built = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
        yield "GPUs", f"none; torch is built {built}"
        return
    yield "CUDA", f"{torch.version.cuda}, NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}"
    for number in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(number)
        size = gpu.total_memory / 2**30
        yield f"GPU {number}", f"{gpu.name}, {size:.0f} GiB, capability {gpu.major}.{gpu.minor}"
