"""Five steps beside TRL's DPO and KTO trainers, on a tiny LLaVA model with the same weights."""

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


def rated_rows():
    """With two records, each is the other's partner here as in TRL."""
    return [
        {
            "prompt": row["prompt"],
            "completion": row[side],
            "images": row["images"],
            "label": is_good,
        }
        for row, side, is_good in zip(rows(), ("rejected", "chosen"), (False, True), strict=False)
    ]


def _with_trl(objective, records, own):
    import trl
    from datasets import Dataset, Image, List
    from transformers import AutoModelForImageTextToText, AutoProcessor

    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        del os.environ[name]
    options = getattr(trl, f"{objective.upper()}Config")(
        "trl",
        max_steps=5,
        per_device_train_batch_size=len(records),
        learning_rate=1e-3,
        lr_scheduler_type="constant",
        adam_beta2=0.95,
        max_length=None,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        **own,
    )
    policy, reference = (AutoModelForImageTextToText.from_pretrained("llava") for _ in range(2))
    trainer = getattr(trl, f"{objective.upper()}Trainer")(
        policy,
        reference,
        options,
        train_dataset=Dataset.from_list(records).cast_column("images", List(Image())),
        processing_class=AutoProcessor.from_pretrained("llava", backend="pil"),
    )
    trainer.train()
    return trainer.state.log_history[:5]


@pytest.mark.slow_matrix(every=3)
@pytest.mark.parametrize(
    ("objective", "own"),
    [
        ("dpo", {"beta": 0.3}),
        (
            "dpo",
            {"beta": 0.3, "loss_type": ["sigmoid", "hinge", "sft"], "loss_weights": [2, 1, 0.1]},
        ),
        ("kto", {"beta": 0.3, "undesirable_weight": 0.2}),
    ],
    ids=["dpo", "mpo", "kto"],
)
def test_five_steps_follow_trl(objective, own):
    pytest.importorskip("trl")
    models.save_llava("llava", chat_template=TEMPLATE)
    for number in range(4):
        noise_image(number).save(f"{number}.png")
    records, names = (rated_rows(), (*NAMES, "kl")) if objective == "kto" else (rows(), NAMES)
    same = (
        *(f"model.{objective}.{name}={value}" for name, value in own.items()),
        f"model.global_batch_size={len(records)}",
        "model.optim.sched.name=Constant",
        "model.optim.sched.warmup_steps=0",
    )
    ours = train(
        "run",
        write_records("a.json", records),
        *models.restored("llava"),
        f"model.objective={objective}",
        *same,
    )
    (theirs,) = run_ranks(1, _with_trl, objective, records, own)
    for found, expected in zip(ours, theirs, strict=True):
        assert [found[name] for name in names] == pytest.approx(
            [expected[name] for name in names], rel=1e-4, abs=1e-5
        )
    assert ours[-1]["loss"] < ours[0]["loss"] / 2
    assert objective != "kto" or max(line["kl"] for line in ours) > 0.01
