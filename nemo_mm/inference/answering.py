"""Answer questions in batches."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from nemo_mm.config.data_schema import SourceOptions
from nemo_mm.data.conversation import Conversation
from nemo_mm.data.media.library import MediaLibrary
from nemo_mm.data.sample import Sample
from nemo_mm.errors import DataError
from nemo_mm.inference.generation import Sampling, generate
from nemo_mm.inference.prompts import prompt_sample
from nemo_mm.inference.trained_model import TrainedModel

Question = tuple[str, dict[str, Any], Conversation]
"""Its place for messages, the record to repeat beside the answer, and what is asked."""


class Answerer:
    def __init__(
        self, model: TrainedModel, media: str | Path, sampling: Sampling, batch_size: int
    ) -> None:
        self._model, self._sampling, self._batch_size = model, sampling, batch_size
        tower = model.processor.architecture.tower
        self._library = MediaLibrary(model.config.model.data, SourceOptions(), Path(media), tower)

    def answer(
        self, questions: Sequence[Question], on_text: Callable[[str], None] = lambda text: None
    ) -> Iterator[dict[str, Any]]:
        """Each record with its `response`. A missing file shows before the first answer."""
        prompts = [self._prompt(place, conversation) for place, _, conversation in questions]
        for start in range(0, len(prompts), self._batch_size):
            batch = slice(start, start + self._batch_size)
            model = self._model
            answers = generate(
                model.logits,
                model.processor,
                self._library,
                prompts[batch],
                self._sampling,
                on_text,
            )
            for (_, record, _), answer in zip(questions[batch], answers, strict=True):
                yield record | {"response": answer}

    def _prompt(self, place: str, conversation: Conversation) -> Sample:
        try:
            return prompt_sample(conversation, self._model.processor, self._library)
        except DataError as error:
            raise DataError(f"{place}: {error}") from error
