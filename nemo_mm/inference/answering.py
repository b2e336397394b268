"""Answer questions in batches, or score them with a reward model."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from nemo_mm.config.data_schema import SourceOptions
from nemo_mm.data.conversation import Message
from nemo_mm.data.formats import rated_videos
from nemo_mm.data.sample import Sample
from nemo_mm.data.text.time_tokens import Clock
from nemo_mm.errors import DataError
from nemo_mm.inference.generation import Sampling
from nemo_mm.inference.prompts import Question, describe_media, prompt_sample
from nemo_mm.inference.trained_model import TrainedModel


class Answerer:
    """Answers or scores questions in batches.

    Every question is read before the first is answered, so a missing file shows at once.
    """

    def __init__(
        self, model: TrainedModel, media: str | Path, batch_size: int, media_side: str = "left"
    ) -> None:
        self._model, self._batch_size, self._side = model, batch_size, media_side
        self.settings = model.config.model
        self._library = model.processor.library(SourceOptions(), Path(media))

    def answer(
        self,
        questions: Sequence[Question],
        sampling: Sampling,
        on_text: Callable[[str], None] | None = None,
    ) -> Iterator[dict[str, Any]]:
        """Yield each question's record with its `response`."""
        model, prompts = self._model, list(map(self._prompt, questions))
        for batch in _slices(len(questions), self._batch_size * model.replicas.count):
            samples, clocks = zip(*prompts[batch], strict=True)
            # Times are shown in seconds, once their tokens are whole.
            stream = None if any(clocks) else on_text
            answers = model.generate(self._library, samples, sampling, stream)
            for question, clock, answer in zip(questions[batch], clocks, answers, strict=True):
                if clock:
                    answer = clock.decode(answer)
                    if on_text:
                        on_text(answer)
                yield question.record | {"response": answer}

    def score(self, questions: Sequence[Question]) -> Iterator[dict[str, Any]]:
        """Yield each record with its `reward`, and for a video the reward in each dimension."""
        model, samples = self._model, list(map(self._to_score, questions))
        for part in _slices(len(questions), self._batch_size * model.replicas.count):
            own = samples[part]
            batches = [own[batch] for batch in _slices(len(own), self._batch_size)]
            scored = model.scores(batches, partial(model.pack, self._library))
            rows = (
                dict(zip(scores, values, strict=True))
                for scores in scored
                for values in zip(*scores.values(), strict=True)
            )
            for question, named in zip(questions[part], rows, strict=True):
                is_named = len(named) > 1 or not question.get("response")
                yield (
                    question.record | (named if is_named else {}) | {"reward": sum(named.values())}
                )

    def _prompt(self, question: Question) -> tuple[Sample, Clock | None]:
        with _naming(question):
            clock = self._clock(question)
            conversation = question.conversation(
                clock.encode(question.text) if clock else question.text, self._side
            )
            return prompt_sample(conversation, self._model.processor, self._library), clock

    def _clock(self, question: Question) -> Clock | None:
        tokens = self._model.processor.media.num_time_tokens
        if not tokens or not (videos := question.conversation(question.text).videos):
            return None
        try:
            seconds = float(
                question.get("duration")
                or self._library.seconds(self._library.describe("video", videos[0]))
            )
        except (TypeError, ValueError):
            seconds = math.nan
        if not 0 < seconds < math.inf:
            raise DataError("`duration` must be the clip's length in seconds")
        return Clock(seconds, tokens)

    def _to_score(self, question: Question) -> Sample:
        with _naming(question):
            if response := question.get("response"):
                conversation = question.conversation(question.text, self._side)
                conversation.response = [Message("assistant", str(response))]
            elif question.get("video"):
                conversation = question.conversation(
                    rated_videos.question(question.text, self._model.config.model.reward)
                )
            else:
                raise DataError("there is nothing to score: give a `response`, or a `video`")
            return self._model.processor.for_scoring(
                conversation, describe_media(conversation, self._library)
            )


def _slices(count: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, count, size)]


@contextmanager
def _naming(question: Question) -> Iterator[None]:
    """Prefix a DataError from the block with the question's place."""
    try:
        yield
    except DataError as error:
        raise DataError(f"{question.place}: {error}") from error
