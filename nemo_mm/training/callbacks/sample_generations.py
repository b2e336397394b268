"""Keep the policy's and the reference's answers to a few validation prompts, under any layout."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_mm.data.batches.micro_batch import MicroBatch, collate
from nemo_mm.data.inspection.excerpts import spans
from nemo_mm.data.media.library import MediaLibrary
from nemo_mm.data.order import permutation
from nemo_mm.data.sample import IGNORE_INDEX, Sample
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.engine.key_value_cache import KeyValueCache
from nemo_mm.engine.pipeline import run_forward
from nemo_mm.errors import DataError
from nemo_mm.inference.generation import Sampling, generate, generate_singly
from nemo_mm.models.build import own_generation
from nemo_mm.training.callback import Callback, TrainerContext
from nemo_mm.training.callbacks.jsonl import read_metrics
from nemo_mm.training.status import writing_to
from nemo_mm.training.trainer import Trainer
from nemo_mm.utils.files import write_text

_PROMPTS, _MOST_TOKENS = 4, 128


class SampleGenerations(Callback):
    """Writes `game_log.jsonl`. Every rank samples the same tokens, from the same logits."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._setup, self._runtime = trainer, trainer.setup, trainer.runtime
        self._alignment = self._setup.dims.token_multiple(self._setup.config.model.fp8)

    def on_validation(self, run: TrainerContext, metrics: Mapping[str, float]) -> None:
        trainer, processor = self._trainer, self._setup.processor
        library, prompts = self._prompts(run.step)
        longest = max(len(prompt.tokens) for prompt in prompts)
        room = (run.config.model.pair_limits.max_length or np.inf) - longest
        sampling = Sampling(
            max_new_tokens=int(np.clip(room, 1, _MOST_TOKENS)), temperature=1.0, seed=run.step
        )

        def answers(chunks: Sequence[Any]) -> list[str]:
            if continue_prompt := own_generation(chunks):
                return generate_singly(continue_prompt, processor, library, prompts, sampling)
            logits = partial(self._logits, chunks)
            return generate(
                logits, processor, library, prompts, sampling, alignment=self._alignment
            )

        texts = ["".join(span.text for span in spans(one, processor.tokenizer)) for one in prompts]
        try:
            columns = {"Prompt": texts, "Policy": answers(trainer.chunks)}
        except DataError:  # a broken file, which validation has counted
            return
        if trainer.reference and trainer.reference.model:
            with trainer.reference.model.in_place_of(trainer.chunks) as chunks:
                columns["Ref Model"] = answers(chunks)
        if run.is_rank_zero:
            with writing_to(run.folder):
                _write(run.folder / "game_log.jsonl", run.step, columns)

    def _prompts(self, step: int) -> tuple[MediaLibrary, list[Sample]]:
        """Draw prompts from one file, so that they find their media in the same place."""
        data, seed = self._setup.data, self._setup.config.model.seed
        items = data.validation[permutation(len(data.validation), seed, 0, step)[:_PROMPTS]]
        drawn = [data.corpus.locate(item) for item in items]
        part = drawn[0][0]
        return part.library, [_prompt(part.samples(at)[0]) for other, at in drawn if other is part]

    def _logits(self, chunks: Sequence[Any], batch: MicroBatch, cache: KeyValueCache) -> Tensor:
        dims, device = self._setup.dims, self._runtime.machine.device
        batches = [DeviceBatch(batch, device, cache, frozenset({"logits"}))]
        if dims.vpp > 1:  # the interleaved schedule needs a micro-batch for each stage
            batches += [
                DeviceBatch(collate([], self._alignment), device, None, batches[0].outputs)
            ] * (dims.pp - 1)
        logits = run_forward(chunks, batches, lambda output, _: output.logits.cpu().numpy())
        last_rank = self._setup.ranks.size - 1
        return torch.from_numpy(self._runtime.broadcast(logits[0] if logits else None, last_rank))


def _prompt(sample: Sample) -> Sample:
    """Cut a sample off before its first trained token."""
    length = int((sample.labels[1:] != IGNORE_INDEX).argmax()) + 1
    placeholders = [span for span in sample.placeholders if span.start < length]
    media = sample.media[: len({span.media_index for span in placeholders})]
    return replace(
        sample,
        tokens=sample.tokens[:length],
        labels=np.full(length, IGNORE_INDEX),
        media=media,
        placeholders=placeholders,
        answer_starts=(),
    )


def _write(path: Path, step: int, columns: dict[str, list[str]]) -> None:
    """Add this step's lines. Those of later steps, from before a resume, are dropped."""
    lines = [line for line in read_metrics(path) if line["step"] < step]
    for values in zip(*columns.values(), strict=True):
        lines.append({"step": step, **dict(zip(columns, values, strict=True))})
    write_text(path, "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines))
