"""Answers of the policy and of the reference to a few validation prompts, under any layout."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_mm.data.batches.micro_batch import MicroBatch, collate
from nemo_mm.data.batches.order import permutation
from nemo_mm.data.excerpts import spans
from nemo_mm.data.sample import IGNORED, Sample
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.engine.key_value_cache import KeyValueCache
from nemo_mm.engine.pipeline import run_forward
from nemo_mm.engine.runtime import Runtime
from nemo_mm.errors import DataError
from nemo_mm.files import write_text
from nemo_mm.inference.generation import Sampling, generate
from nemo_mm.training.job import Job
from nemo_mm.training.objectives.reference import Reference
from nemo_mm.training.reports.metrics_file import read_metrics

_PROMPTS, _MOST_TOKENS = 4, 128


def write_game_log(
    job: Job, runtime: Runtime, models: Sequence[Any], reference: Reference | None, step: int
) -> None:
    """A collective. Every rank samples the same tokens, from the same logits."""
    corpus, items = job.data.corpus, job.data.validation
    drawn = [
        corpus.locate(item)
        for item in items[permutation(len(items), job.config.model.seed, 0, step)[:_PROMPTS]]
    ]
    part = drawn[0][0]
    prompts = [_prompt(part.samples(local)[0]) for other, local in drawn if other is part]
    room = (job.config.model.dpo.max_length or np.inf) - max(
        len(prompt.tokens) for prompt in prompts
    )
    sampling = Sampling(
        max_new_tokens=int(np.clip(room, 1, _MOST_TOKENS)), temperature=1.0, seed=step
    )

    def answers(chunks: Sequence[Any]) -> list[str]:
        logits = partial(_logits, job, runtime, chunks)
        alignment = job.layout.row_multiple(job.config.model.fp8)
        return generate(logits, job.processor, part.library, prompts, sampling, alignment=alignment)

    try:
        columns = {"Policy": answers(models)}
    except DataError:  # a broken file, which validation has counted
        return
    if reference:
        with reference.in_place_of(models) as chunks:
            columns["Ref Model"] = answers(chunks)
    if runtime.is_leader:
        texts = [
            "".join(span.text for span in spans(prompt, job.processor.tokenizer))
            for prompt in prompts
        ]
        columns = {"Prompt": texts} | columns
        path = job.config.exp_manager.run_folder / "game_log.jsonl"
        rows = [row for row in read_metrics(path) if row["step"] < step]
        rows += [
            {"step": step} | dict(zip(columns, row, strict=True))
            for row in zip(*columns.values(), strict=True)
        ]
        write_text(path, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))


def _prompt(pair: Sample) -> Sample:
    length = int((pair.labels[1:] != IGNORED).argmax()) + 1
    slots = [slot for slot in pair.slots if slot.start < length]
    media = pair.media[: len({slot.medium for slot in slots})]
    return replace(
        pair,
        tokens=pair.tokens[:length],
        labels=np.full(length, IGNORED),
        media=media,
        slots=slots,
        answer_starts=(),
    )


def _logits(
    job: Job, runtime: Runtime, chunks: Sequence[Any], batch: MicroBatch, cache: KeyValueCache
) -> Tensor:
    layout, device = job.layout, runtime.machine.device
    empty = collate([], layout.row_multiple(job.config.model.fp8))
    idle = [DeviceBatch(empty, device)] * ((layout.pipeline - 1) * (layout.chunks > 1))
    found = run_forward(
        chunks,
        [DeviceBatch(batch, device, cache, "logits"), *idle],
        lambda logits, _: logits.cpu().numpy(),
    )
    return torch.from_numpy(
        runtime.broadcast(found[0] if found else None, source=job.ranks.size - 1)
    )
