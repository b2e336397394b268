"""Five steps beside TRL's DPOTrainer, on a tiny LLaVA model with the same weights."""

import os

import pytest

from tests.support import models
from tests.support.ranks import run_ranks, train
from tests.support.samples import noise_image, write_records

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role ~ '\\n' }}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}"
    "<|im_end|>{% endfor %}{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
)
NAMES = (
    "loss",
    "grad_norm",
    "rewards/chosen",
    "rewards/rejected",
    "logps/chosen",
    "logps/rejected",
)


def rows():
    def said(role, *parts):
        return [
            {
                "role": role,
                "content": [{"type": "text", "text": p} if p else {"type": "image"} for p in parts],
            }
        ]

    return [
        {
            "prompt": said("user", None, "Why" + "?" * number),
            "chosen": said("assistant", "the red shape" * (1 + number % 2)),
            "rejected": said("assistant", "fog" + "!" * 3 * number),
            "images": [f"{number}.png"],
        }
        for number in range(4)
    ]


def _with_trl():
    from datasets import Dataset, Image, List
    from transformers import AutoModelForImageTextToText, AutoProcessor
    from trl import DPOConfig, DPOTrainer

    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        del os.environ[name]
    options = DPOConfig(
        "trl",
        max_steps=5,
        per_device_train_batch_size=4,
        learning_rate=1e-3,
        lr_scheduler_type="constant",
        adam_beta2=0.95,
        beta=0.3,
        max_length=None,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
    )
    policy, reference = (AutoModelForImageTextToText.from_pretrained("llava") for _ in range(2))
    trainer = DPOTrainer(
        policy,
        reference,
        options,
        train_dataset=Dataset.from_list(rows()).cast_column("images", List(Image())),
        processing_class=AutoProcessor.from_pretrained("llava", backend="pil"),
    )
    trainer.train()
    return trainer.state.log_history[:5]


def test_five_steps_follow_trl():
    pytest.importorskip("trl")
    models.save_llava("llava", chat_template=TEMPLATE)
    for number in range(4):
        noise_image(number).save(f"{number}.png")
    same = (
        "model.dpo.beta=0.3",
        "model.global_batch_size=4",
        "model.optim.sched.name=Constant",
        "model.optim.sched.warmup_steps=0",
    )
    ours = train(
        "run",
        write_records("a.json", rows()),
        *models.restored("llava"),
        "model.objective=dpo",
        *same,
    )
    (theirs,) = run_ranks(1, _with_trl)
    for found, expected in zip(ours, theirs, strict=True):
        assert [found[name] for name in NAMES] == pytest.approx(
            [expected[name] for name in NAMES], rel=1e-4, abs=1e-5
        )
    assert ours[-1]["loss"] < ours[0]["loss"] / 2
