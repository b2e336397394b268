"""Keep the policy's and the reference's answers to a few validation prompts, under any layout."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nemo_mm.data.inspection.excerpts import spans
from nemo_mm.data.media.library import MediaLibrary
from nemo_mm.data.order import permutation
from nemo_mm.data.sample import IGNORE_INDEX, Sample
from nemo_mm.errors import DataError
from nemo_mm.inference.generation import Sampling
from nemo_mm.inference.local_rollout import LocalRollout
from nemo_mm.inference.texts import answer_in_words, load_prompts
from nemo_mm.training.callback import Callback, TrainerContext
from nemo_mm.training.status import writing_to
from nemo_mm.training.trainer import Trainer
from nemo_mm.utils.files import read_metrics, write_text

_PROMPTS, _MOST_TOKENS = 4, 128


class SampleGenerations(Callback):
    """Writes `game_log.jsonl`. Every data-parallel replica samples the same tokens."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._setup, self._runtime = trainer, trainer.setup, trainer.runtime

    def on_validation(self, run: TrainerContext, metrics: Mapping[str, float]) -> None:
        trainer, processor = self._trainer, self._setup.processor
        library, prompts = self._prompts(run.step)
        longest = max(len(prompt.tokens) for prompt in prompts)
        room = (run.config.model.pair_limits.max_length or np.inf) - longest
        sampling = Sampling(
            max_new_tokens=int(np.clip(room, 1, _MOST_TOKENS)), temperature=1.0, seed=run.step
        )
        try:
            loaded = load_prompts(library, prompts)
        except DataError:  # a broken file, which validation has counted
            return

        def answers(chunks: Sequence[Any]) -> list[str]:
            rollout = LocalRollout(chunks, self._runtime, processor, run.config.model)
            return [one.text for one in answer_in_words(rollout, processor, loaded, sampling)]

        texts = ["".join(span.text for span in spans(one, processor.tokenizer)) for one in prompts]
        columns = {"Prompt": texts, "Policy": answers(trainer.chunks)}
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
