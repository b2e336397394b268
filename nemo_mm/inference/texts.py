"""Answer prompts in words."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nemo_mm.data.media.library import MediaLibrary
from nemo_mm.data.processor import Processor
from nemo_mm.data.sample import Ids, Sample
from nemo_mm.errors import DataError
from nemo_mm.inference.generation import Endings, Sampling
from nemo_mm.inference.replicas import Replicas
from nemo_mm.inference.rollout import Prompt

if TYPE_CHECKING:  # it loads Megatron
    from nemo_mm.inference.local_rollout import LocalRollout


class Answer(NamedTuple):
    text: str
    ids: Ids
    is_finished: bool
    """False if it was cut off at the limit."""


def unloaded_prompt(library: MediaLibrary, sample: Sample) -> Prompt:
    """All prompts get one key, so no answer depends on its place among others."""
    return Prompt(sample=sample, pixels=[], library=library, key=())


def load_prompts(library: MediaLibrary, samples: Sequence[Sample]) -> list[Prompt]:
    return [
        replace(unloaded_prompt(library, sample), pixels=list(map(library.load, sample.media)))
        for sample in samples
    ]


def answer_on_replicas(
    rollout: "LocalRollout",
    processor: Processor,
    replicas: Replicas,
    prompts: Sequence[Prompt],
    sampling: Sampling,
    on_text: Callable[[str], None] | None = None,
) -> list[Answer | str]:
    """Return on all ranks each prompt's answer, or else why its media cannot be read.

    The prompts of this rank's replica are given their pixels.
    """
    own, broken = replicas.share(range(len(prompts))), {}
    for at in own:
        try:
            prompts[at].pixels = list(map(prompts[at].library.load, prompts[at].sample.media))
        except DataError as error:
            broken[at] = str(error)
    broken = replicas.union(broken)  # a file may be broken on one node only
    sound = [prompts[at] for at in own if at not in broken]
    answers = iter(answer_in_words(rollout, processor, sound, sampling, on_text))
    return replicas.join([broken[at] if at in broken else next(answers) for at in own])


def answer_in_words(
    rollout: "LocalRollout",
    processor: Processor,
    prompts: Sequence[Prompt],
    sampling: Sampling,
    on_text: Callable[[str], None] | None = None,
) -> list[Answer]:
    """Return an answer to each prompt. A single answer goes to `on_text` as it comes."""
    endings, shown = Endings(processor, sampling), 0

    def show(text: str) -> None:
        nonlocal shown
        if on_text and len(text) > shown:
            on_text(text[shown:])
            shown = len(text)

    streams = on_text and len(prompts) == 1
    on_token = (lambda ids: show(endings.certain_text(ids))) if streams else None
    groups = rollout.complete(prompts, sampling, on_token)
    answers = [
        Answer(endings.text(group[0].ids.tolist()), group[0].ids, group[0].is_finished)
        if group
        else Answer("", np.zeros(0, np.int64), True)
        for group in groups
    ]
    show("".join(answer.text for answer in answers))
    return answers
