"""Answer questions in batches, or score them with a reward model."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from nemo_mm.config.data_schema import SourceOptions
from nemo_mm.data.conversation import Conversation, Message
from nemo_mm.data.formats import rated_videos
from nemo_mm.data.formats.messages import edit_text
from nemo_mm.data.media.library import MediaLibrary
from nemo_mm.data.sample import Sample
from nemo_mm.data.text.time_tokens import Clock
from nemo_mm.errors import DataError
from nemo_mm.inference.generation import Sampling
from nemo_mm.inference.prompts import Question, describe_media, prompt_sample
from nemo_mm.inference.rollout import Prompt
from nemo_mm.inference.texts import Answer, answer_on_replicas, unloaded_prompt
from nemo_mm.inference.trained_model import TrainedModel


class Answerer:
    """Answers or scores questions in batches. All ranks call its methods together."""

    def __init__(
        self, model: TrainedModel, media: str | Path, batch_size: int, media_side: str = "left"
    ) -> None:
        self._model, self._batch_size, self._side = model, batch_size, media_side
        self._library = model.processor.library(SourceOptions(), Path(media))

    def answer(
        self,
        questions: Iterable[Question],
        sampling: Sampling,
        on_text: Callable[[str], None] | None = None,
        on_fault: Callable[[str], None] | None = None,
    ) -> Iterator[dict[str, Any]]:
        """Yield each question's record with its `response`, as soon as its batch is done.

        A bad record raises, unless `on_fault` is given. It then gets an `error` and no response.
        """
        stream = iter(questions)
        while batch := list(islice(stream, self._batch_size * self._model.replicas.count)):
            for question, answer in zip(
                batch, self._answers(batch, sampling, on_text), strict=True
            ):
                record = question.record
                record = (
                    {"expected": record["response"]} | record if "response" in record else record
                )
                if isinstance(answer, Answer):
                    yield record | {"response": answer.text}
                    continue
                error = DataError(f"{question.place}: {answer}")
                if on_fault is None:
                    raise error
                on_fault(str(error))
                yield record | {"response": None, "error": str(error)}

    def _answers(
        self, batch: list[Question], sampling: Sampling, on_text: Callable[[str], None] | None
    ) -> list[Answer | str]:
        """Return each question's answer, or else why it has none."""
        model, prompts, clocks, faults = self._model, {}, {}, {}
        for at, question in enumerate(batch):
            try:
                prompts[at], clocks[at] = self._prompt(question)
            except DataError as error:
                faults[at] = str(error)
        outcomes: dict[int, Answer | str] = dict(model.replicas.union(faults))
        sound = {at: prompt for at, prompt in prompts.items() if at not in outcomes}
        # Times are shown in seconds, once their tokens are whole.
        stream = None if any(clocks.values()) else on_text
        answers = answer_on_replicas(
            model.rollout, model.processor, model.replicas, list(sound.values()), sampling, stream
        )
        for at, answer in zip(sound, answers, strict=True):
            if (clock := clocks[at]) and isinstance(answer, Answer):
                answer = answer._replace(text=clock.decode(answer.text))
                if on_text:
                    on_text(answer.text)
            outcomes[at] = answer
        return [outcomes[at] for at in range(len(batch))]

    def score(self, questions: Sequence[Question]) -> Iterator[dict[str, Any]]:
        """Yield each record with its `reward`, and for a video the reward in each dimension."""
        library = next((one.library for one in questions if one.library), self._library)
        model, samples = self._model, [self._to_score(one, library) for one in questions]
        for part in _slices(len(questions), self._batch_size * model.replicas.count):
            own = samples[part]
            batches = [own[batch] for batch in _slices(len(own), self._batch_size)]
            scored = model.scores(batches, partial(model.pack, library))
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

    def _prompt(self, question: Question) -> tuple[Prompt, Clock | None]:
        if question.fault:
            raise DataError(question.fault)
        library = question.library or self._library
        conversation = question.asked or question.conversation(question.text, self._side)
        if clock := self._clock(question, conversation, library):
            asked = edit_text(conversation.prompt[-1], clock.encode)
            conversation = replace(conversation, prompt=[*conversation.prompt[:-1], asked])
        sample = prompt_sample(conversation, self._model.processor, library)
        return unloaded_prompt(library, sample), clock

    def _clock(
        self, question: Question, conversation: Conversation, library: MediaLibrary
    ) -> Clock | None:
        tokens = self._model.processor.media.num_time_tokens
        if not tokens or not (videos := conversation.videos):
            return None
        try:
            seconds = float(
                question.get("duration") or library.seconds(library.describe("video", videos[0]))
            )
        except (TypeError, ValueError):
            seconds = math.nan
        if not 0 < seconds < math.inf:
            raise DataError("`duration` must be the clip's length in seconds")
        return Clock(seconds, tokens)

    def _to_score(self, question: Question, library: MediaLibrary) -> Sample:
        with _naming(question):
            if question.fault:
                raise DataError(question.fault)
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
                conversation, describe_media(conversation, library)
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
