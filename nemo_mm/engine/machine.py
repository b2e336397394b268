"""The device, the precision and the kernels. They are settled before Megatron is imported."""

import importlib.util
import os
import sys
from dataclasses import dataclass

import torch

from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.schema import TrainerConfig
from nemo_mm.engine.ranks import Ranks
from nemo_mm.errors import ConfigError

_DTYPES = {"bf16": torch.bfloat16, "16": torch.float16, "32": torch.float32}
_GET_TE = "Use NVIDIA's PyTorch image, or install the `te` extra"


@dataclass(frozen=True, kw_only=True)
class Machine:
    device: torch.device
    dtype: torch.dtype
    transformer_engine: bool = False
    attention: str = "sdpa"
    """`te`, `flash` or `sdpa`."""

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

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
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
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
    if model.tensor_model_parallel_size > 1:  # Megatron orders its overlapped collectives by it
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    device = _device(gpu_count(trainer), ranks)
    on_gpu = device.type == "cuda"
    if not on_gpu:  # Megatron would import them, and take their GPU-only optimizers
        sys.modules.update(dict.fromkeys(["transformer_engine", "apex"]))  # type: ignore[arg-type]
    if not (on_gpu and model.compile_kernels):
        # Unlike `set_stance`, this also spares Megatron's decorators the import of the compiler.
        os.environ["TORCHDYNAMO_DISABLE"] = "1"
    capability = torch.cuda.get_device_capability(device) if on_gpu else (0, 0)
    dtype = _DTYPES[(trainer.precision or ("bf16" if on_gpu else "32")).partition("-")[0]]
    uses_te = model.transformer_engine is not False and is_installed("transformer_engine")
    _check_requests(model, on_gpu, capability, dtype, uses_te)
    attention = "sdpa"
    if on_gpu and model.use_flash_attention and dtype != torch.float32 and capability >= (8, 0):
        flash_fits = head_width <= 256 and head_width % 8 == 0 and not model.attention_dropout
        attention = "te" if uses_te else "flash" if flash_fits else "sdpa"
    return Machine(device=device, dtype=dtype, transformer_engine=uses_te, attention=attention)


def _device(gpus: int, ranks: Ranks) -> torch.device:
    if not gpus:
        return torch.device("cpu")
    if gpus == 1 and ranks.launcher == "srun" and "SLURM_GPUS_PER_TASK" in os.environ:
        return torch.device("cuda", 0)  # Slurm shows each task its own GPU only
    if ranks.local_size > gpus:
        raise ConfigError(
            f"This node runs {ranks.local_size} processes but has {gpus} GPU(s). Start one process "
            "per GPU, or rehearse the job with trainer.accelerator=cpu."
        )
    return torch.device("cuda", ranks.local_rank)


def _check_requests(
    model: ModelConfig, on_gpu: bool, capability: tuple[int, int], dtype: torch.dtype, uses_te: bool
) -> None:
    if model.transformer_engine is True and not uses_te:
        raise ConfigError(
            f"model.transformer_engine=true needs a GPU and Transformer Engine. {_GET_TE}, or set "
            "model.transformer_engine=auto."
        )
    if model.fp8 and model.peft.peft_scheme:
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
