"""TRL's half of `against_trl`: one run, described by a JSON file. It imports none of our code."""

import json
import os
import resource
import runpy
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset, Image, List
from transformers import (
    AutoModelForImageTextToText,
    AutoProcessor,
    PrinterCallback,
    TrainerCallback,
)
from trl import (
    DistillationConfig,
    DistillationTrainer,
    DPOConfig,
    DPOTrainer,
    GRPOConfig,
    GRPOTrainer,
    KTOConfig,
    KTOTrainer,
    SFTConfig,
    SFTTrainer,
)

Values = dict[str, Any]


class Clock(TrainerCallback):
    """Loading a step's data counts towards it."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_begin(self, *arguments: Any, **options: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())

    on_step_end = on_train_begin


def _frozen_model(folder: str) -> Any:
    dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)


def _sft(job: Values, model: Any, settings: Values, common: Values) -> Any:
    trainer = SFTTrainer(model, SFTConfig(**settings, max_length=None), **common)
    # On Qwen-VL it would weigh micro-batches alike, whatever their numbers of trained tokens.
    trainer.model_accepts_loss_kwargs = True
    return trainer


def _dpo(job: Values, model: Any, settings: Values, common: Values) -> Any:
    config = DPOConfig(**settings, max_length=None)
    return DPOTrainer(model, _frozen_model(job["model"]), config, **common)


def _kto(job: Values, model: Any, settings: Values, common: Values) -> Any:
    config = KTOConfig(**settings, max_length=None)
    return KTOTrainer(model, _frozen_model(job["model"]), config, **common)


def _distill(job: Values, model: Any, settings: Values, common: Values) -> Any:
    config = DistillationConfig(**settings, **job["options"], shuffle_dataset=False)
    return DistillationTrainer(model, _frozen_model(job["teacher"]), config, **common)


def _grpo(job: Values, model: Any, settings: Values, common: Values) -> Any:
    grpo = runpy.run_path(str(Path(__file__).with_name("grpo.py")))
    completions = job["batch"] * grpo["OPTIONS"]["num_generations"]  # all are sampled at once
    settings = settings | {"gradient_accumulation_steps": completions // job["micro_batch"]}
    config = GRPOConfig(**settings, **grpo["OPTIONS"], shuffle_dataset=False)
    return GRPOTrainer(model, grpo["reward"], config, **common)


_TRAINERS = {
    "grpo": _grpo,
    "sft": _sft,
    "projector": _sft,
    "dpo": _dpo,
    "kto": _kto,
    "distill": _distill,
}


def run(job: dict[str, Any]) -> dict[str, Any]:
    on_gpu = torch.cuda.is_available()
    # As in our runs. cuDNN would plan anew for each length, which would flatter the ratio.
    torch.backends.cuda.enable_cudnn_sdp(False)
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    frozen = torch.bfloat16 if on_gpu else torch.float32
    model = AutoModelForImageTextToText.from_pretrained(job["model"], dtype=torch.float32)
    for name, parameter in model.named_parameters():
        # Qwen's projector is the mergers inside its tower.
        if any(part in name for part in ("multi_modal_projector.", "merger", "connector.")):
            continue
        if any(part in name for part in ("vision_tower.", "visual.", "vision_model.")):
            parameter.requires_grad_(False).data = parameter.data.to(frozen)
        else:
            parameter.requires_grad_(job["work"] != "projector")
    settings = {
        "output_dir": job["folder"],
        "max_steps": job["steps"],
        "per_device_train_batch_size": job["micro_batch"],
        "gradient_accumulation_steps": job["batch"] // job["micro_batch"],
        "train_sampling_strategy": "sequential",
        "learning_rate": job["lr"],
        "lr_scheduler_type": "constant",
        "adam_beta2": 0.95,
        "optim": "adamw_torch_fused",
        "bf16": on_gpu,
        "use_cpu": not on_gpu,
        "gradient_checkpointing": False,
        "use_liger_kernel": job["liger"],
        "dataloader_num_workers": 8 if on_gpu else 0,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    clock = Clock()
    common = {
        "train_dataset": Dataset.from_list(job["rows"]).cast_column("images", List(Image())),
        "processing_class": AutoProcessor.from_pretrained(job["model"]),
        "callbacks": [clock],
    }
    trainer = _TRAINERS[job["work"]](job, model, settings, common)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {
        "losses": [line[job["compared"]] for line in trainer.state.log_history if "loss" in line],
        "seconds": torch.tensor(clock.times, dtype=torch.float64).diff().tolist(),
        "peak_gib": (torch.cuda.max_memory_allocated() if on_gpu else host) / 2**30,
    }


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(run(json.loads(Path(sys.argv[1]).read_text()))))
