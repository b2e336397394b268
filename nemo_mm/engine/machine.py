"""Choose the device, the precision and the kernels, before Megatron is imported."""

import importlib
import importlib.util
import logging
import os
import sys
from dataclasses import dataclass

import psutil
import torch

from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.schema import TrainerConfig
from nemo_mm.engine.ranks import Ranks
from nemo_mm.errors import ConfigError, first_line
from nemo_mm.utils.console import counted
from nemo_mm.utils.patching import hide_package

log = logging.getLogger(__name__)

_DTYPES = {"bf16": torch.bfloat16, "16": torch.float16, "32": torch.float32}
_NO_GPU = (0, 0)
_GET_TE = (
    "Use NVIDIA's PyTorch image, or build the `te` extra with `pip install --no-build-isolation`"
)


@dataclass(frozen=True, kw_only=True)
class Machine:
    device: torch.device
    dtype: torch.dtype
    transformer_engine: bool = False
    attention: str = "sdpa"
    """The attention kernel: `te`, `flash` or `sdpa`."""
    compiles: bool = True
    """Whether a GPU runs the small functions that `torch.compile` fuses."""
    grouped_mm: bool = True
    """Whether torch's grouped product serves this device and precision without waiting for it."""

    @property
    def on_gpu(self) -> bool:
        return self.device.type != "cpu"

    def memory_gib(self, ranks: Ranks) -> float:
        """Return the memory of this rank's GPU, or its share of the host's."""
        if self.on_gpu:
            return torch.cuda.get_device_properties(self.device).total_memory / 2**30
        return psutil.virtual_memory().total / ranks.local_size / 2**30

    def __str__(self) -> str:
        name = torch.cuda.get_device_name(self.device) if self.on_gpu else "CPU"
        layers = "Transformer Engine" if self.transformer_engine else "torch"
        kernel = {"te": "Transformer Engine's", "flash": "variable-length flash", "sdpa": "SDPA"}
        precision = str(self.dtype).removeprefix("torch.")
        return f"{name}, {precision}, {layers} layers, {kernel[self.attention]} attention"


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def gpu_count(trainer: TrainerConfig) -> int:
    if trainer.accelerator == "cpu":
        return 0
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if trainer.accelerator == "gpu" and not count:
        raise ConfigError(
            "trainer.accelerator=gpu, but torch finds no GPU (see `nemo-mm doctor`). "
            "To rehearse the job on CPUs, set trainer.accelerator=cpu."
        )
    return count


def inspect_machine(
    trainer: TrainerConfig, model: ModelConfig, ranks: Ranks, head_width: int
) -> Machine:
    _set_cuda_variables(model, ranks)
    device = _device(gpu_count(trainer), ranks)
    capability = _capability(device)
    on_gpu = capability != _NO_GPU
    if not (on_gpu or torch.cuda.device_count()):
        # This spares Megatron's decorators the import of the compiler. They stay uncompiled for
        # good, so it is done only where no later run in this process can have a GPU.
        os.environ["TORCHDYNAMO_DISABLE"] = "1"
    uses_te = on_gpu and model.transformer_engine is not False and _import_te(model)
    # Megatron imports these wherever they are installed, and survives only an ImportError.
    if not uses_te:
        hide_package("transformer_engine")
    if not on_gpu:
        hide_package("apex")
    dtype = _DTYPES[(trainer.precision or ("bf16" if on_gpu else "32")).partition("-")[0]]
    _check_requests(model, on_gpu, capability, dtype, uses_te)
    attention = "sdpa"
    if model.use_flash_attention and dtype != torch.float32 and capability >= (8, 0):
        flash_fits = head_width <= 256 and head_width % 8 == 0 and not model.attention_dropout
        attention = "te" if uses_te else "flash" if flash_fits else "sdpa"
    return Machine(
        device=device,
        dtype=dtype,
        transformer_engine=uses_te,
        attention=attention,
        compiles=model.compile_kernels,
        grouped_mm=not on_gpu or (dtype == torch.bfloat16 and capability[0] in (9, 10)),
    )


def _set_cuda_variables(model: ModelConfig, ranks: Ranks) -> None:
    """Set what CUDA reads as it starts, which is before the planner has chosen a layout."""
    may_split_layers = "tensor_model_parallel_size" in model.planned_keys() and ranks.size > 1
    if model.tensor_model_parallel_size > 1 or may_split_layers:
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")  # orders Megatron's overlaps
    if "PYTORCH_ALLOC_CONF" not in os.environ:  # varying lengths fragment segments of a fixed size
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")


def _capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else _NO_GPU


def _import_te(model: ModelConfig) -> bool:
    """Return whether Transformer Engine is installed and works."""
    if not is_installed("transformer_engine"):
        return False
    try:
        importlib.import_module("transformer_engine.pytorch")
        extension = sys.modules.get("megatron.core.extensions.transformer_engine")
        if extension and not extension.HAVE_TE:
            raise ImportError(
                "an earlier call has loaded Megatron without it; import transformer_engine.pytorch "
                "at the top of your script"
            )
    except Exception as error:  # an incomplete build raises almost anything
        sys.modules.pop("transformer_engine", None)  # so that it can be hidden from Megatron
        problem = f"Transformer Engine is installed, but cannot be imported ({first_line(error)})."
        if model.transformer_engine is True or model.fp8:
            raise ConfigError(
                f"{problem} {_GET_TE}, or set model.transformer_engine=false and model.fp8=false."
            ) from error
        log.warning("%s Using torch's layers instead.", problem)
        return False
    return True


def _device(gpus: int, ranks: Ranks) -> torch.device:
    if not gpus:
        return torch.device("cpu")
    if gpus == 1 and ranks.launcher != "torchrun":
        # Slurm and Kubernetes can show each rank its own GPU only. `Runtime` checks that they do.
        return torch.device("cuda", 0)
    if ranks.local_size > gpus:
        raise too_few_gpus(ranks, gpus)
    return torch.device("cuda", ranks.local_rank)


def too_few_gpus(ranks: Ranks, gpus: int) -> ConfigError:
    return ConfigError(
        f"This node runs {counted(ranks.local_size, 'process', 'processes')} but has "
        f"{counted(gpus, 'GPU')}. Start one process per GPU, or rehearse the job with "
        "trainer.accelerator=cpu."
    )


def _check_requests(
    model: ModelConfig, on_gpu: bool, capability: tuple[int, int], dtype: torch.dtype, uses_te: bool
) -> None:
    if model.transformer_engine is True and not uses_te:
        raise ConfigError(
            f"model.transformer_engine=true needs a GPU and Transformer Engine. {_GET_TE}, or set "
            "model.transformer_engine=auto."
        )
    if model.fp8 and (model.peft.peft_scheme or model.peft.restore_from_path):
        raise ConfigError(
            "LoRA runs on torch's linear layers, which have no FP8. Set model.fp8=false."
        )
    if model.fp8 and not (uses_te and capability >= (8, 9) and dtype != torch.float32):
        raise ConfigError(
            "model.fp8=true needs Transformer Engine, an Ada, Hopper or later GPU, and a 16-bit "
            f"trainer.precision. {_GET_TE}, or set model.fp8=false."
        )
    if model.gradient_accumulation_fusion is True and not on_gpu:
        raise ConfigError(
            "model.gradient_accumulation_fusion=true needs a GPU, where Transformer Engine, "
            "NVIDIA's Apex or torch does the work. Install a CUDA build of torch on a machine "
            "with one, or set it to auto."
        )
    if on_gpu and dtype == torch.bfloat16 and capability < (8, 0):
        raise ConfigError("This GPU has no bf16. Set trainer.precision=16 or 32.")
