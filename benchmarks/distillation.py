"""What `against_trl` needs to compare distillation.

TRL takes images only in its `DistillationTrainer`, which always trains on the student's own
answers. Both sides choose the likeliest token, so that they train on the same answers.
"""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

OPTIONS = {"beta": 0.5, "max_completion_length": 32, "top_k": 1, "temperature": 1.0}
"""These have the same names on both sides."""


def write_teacher(student: Path, folder: Path) -> None:
    """Copy the student with noise on every weight, so that the two share nothing but the shape."""
    shutil.copytree(student, folder)
    generator = torch.Generator().manual_seed(0)
    for file in sorted(folder.glob("*.safetensors")):
        weights = {
            name: weight * (1 + 0.05 * torch.randn(weight.shape, generator=generator).to(weight))
            for name, weight in load_file(student / file.name).items()
        }
        save_file(weights, file, {"format": "pt"})


def prompts(records: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Keep each record's first question, in the typed parts that both sides read.

    Records without an image are left out, since TRL cannot mix them with others.
    """
    rows = []
    for record in (record for record in records if record["images"]):
        question = next(message for message in record["prompt"] if message["role"] == "user")
        parts = [{"type": "image"} for _ in record["images"]]
        parts.append({"type": "text", "text": question["content"].replace("<image>", "").strip()})
        rows.append({"prompt": [{"role": "user", "content": parts}], "images": record["images"]})
    return rows


def our_settings(teacher: Path) -> dict[str, Any]:
    options = OPTIONS | {"teacher_model_name_or_path": teacher, "lmbda": 1}
    return {f"distill.{name}": value for name, value in options.items()}
