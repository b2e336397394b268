"""Answer prompts in words."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from nemo_mm.data.media.library import MediaLibrary
from nemo_mm.data.processor import Processor
from nemo_mm.data.sample import Sample
from nemo_mm.inference.generation import Endings, Sampling
from nemo_mm.inference.rollout import Prompt

if TYPE_CHECKING:  # it loads Megatron
    from nemo_mm.inference.local_rollout import LocalRollout


def load_prompts(library: MediaLibrary, samples: Sequence[Sample]) -> list[Prompt]:
    """Load the media. All prompts get one key, so no answer depends on its place among others."""
    return [
        Prompt(sample=sample, pixels=list(map(library.load, sample.media)), library=library, key=())
        for sample in samples
    ]


def answer_in_words(
    rollout: "LocalRollout",
    processor: Processor,
    prompts: Sequence[Prompt],
    sampling: Sampling,
    on_text: Callable[[str], None] | None = None,
) -> list[str]:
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
    texts = [endings.text(group[0].ids.tolist()) for group in groups]
    show("".join(texts))
    return texts
