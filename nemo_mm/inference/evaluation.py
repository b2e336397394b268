"""Evaluate a trained model on a dataset: its loss, its exact match and every answer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from nemo_mm.config.data_schema import DatasetConfig
from nemo_mm.data.batches.micro_batch import MicroBatch
from nemo_mm.data.conversation import Conversation
from nemo_mm.data.dataset import open_tolerantly, validation_entries
from nemo_mm.data.index.file_index import FileIndex
from nemo_mm.data.order import permutation
from nemo_mm.data.read_stats import ReadStats
from nemo_mm.data.records import Problem, Readers, RecordReader
from nemo_mm.data.streaming.lists import SHARD_LIST
from nemo_mm.data.streaming.start import open_stream
from nemo_mm.data.verdict import enforce_limits, log_notes
from nemo_mm.errors import ConfigError, DataError
from nemo_mm.inference.generation import Sampling
from nemo_mm.inference.prompts import prompt_sample
from nemo_mm.inference.trained_model import TrainedModel
from nemo_mm.objectives.base import OBJECTIVES
from nemo_mm.utils.progress import counting


class _Case(NamedTuple):
    reader: RecordReader
    record: int
    conversation: Conversation


@dataclass(frozen=True, kw_only=True)
class Result:
    """One record's result. The answer is to its last question, given the true earlier rounds."""

    file: str
    index: int
    question: str
    expected: str
    answer: str
    exact_match: bool
    loss: float
    """The mean loss over the record's trained tokens."""
    trained_tokens: int


def summarise(results: Sequence[Result]) -> dict[str, float]:
    """Return the number of records, the mean loss per trained token and the exact-match rate."""
    weights = [result.trained_tokens for result in results]
    if not any(weights):
        raise DataError(
            "No record has an expected answer to compare with. Give each a `solution`, or read "
            "eval_reward in the run's metrics.jsonl."
        )
    return {
        "records": len(results),
        "loss": float(np.average([result.loss for result in results], weights=weights)),
        "exact_match": float(np.mean([r.exact_match for r in results if r.trained_tokens])),
    }


def evaluate(
    model: TrainedModel,
    data_path: str | None,
    sampling: Sampling,
    batch_size: int,
    shuffle_media: bool = False,
) -> list[Result]:
    """Evaluate the model on `data_path`, or else on the run's validation data.

    With `shuffle_media` each record gets another's media, which shows how much the model guesses
    from the text alone.
    """
    results = []
    for cases in _cases_by_file(model, data_path):
        stream = iter(_with_shuffled_media(cases) if shuffle_media else cases)
        with counting("Evaluating", "records", is_shown=model.replicas.is_rank_zero) as advance:
            while batch := list(islice(stream, batch_size * model.replicas.count)):
                results += _run_batch(model, batch, sampling)
                advance(len(batch))
    if not results:
        raise DataError("There is no usable record to evaluate. See `nemo-mm data check`.")
    return results


def _cases_by_file(model: TrainedModel, data_path: str | None) -> Iterator[list[_Case]]:
    data = model.config.model.data
    entries: list[DatasetConfig] = validation_entries(
        replace(data, val_dataset=data_path or data.val_dataset)
    )
    if not entries:
        yield from _held_out_cases(model)
    for entry in entries:
        for reader in Readers(data, model.processor, needs_labels=False).open(entry, "validation"):
            cases, problems = _read(reader, stats := ReadStats())
            enforce_limits(problems, len(cases), data)
            log_notes(stats.warnings, stats.unread)
            yield cases


def _held_out_cases(model: TrainedModel) -> Iterator[list[_Case]]:
    data = model.config.model.data
    if not (data.val_rate or data.valid_size) or data.packed_sequence:
        raise ConfigError("The run has no validation records. Name a dataset with --data.")
    objective = OBJECTIVES.get(model.config.model.objective)  # its plugin may be absent
    takes_pairs = objective.sample_format == "pair" if objective else None
    if data.streaming:  # it has held out samples of its first windows only
        readers = Readers(data, model.processor, bool(takes_pairs))
        stored = model.config.exp_manager.run_folder / SHARD_LIST
        # A length in steps spares the stream from counting its samples.
        config = replace(model.config, trainer=replace(model.config.trainer, max_steps=1))
        run_data, _ = open_stream(config, readers, takes_pairs, stored_list=stored)
    else:
        run_data = open_tolerantly(model.config.model, model.processor, takes_pairs)
    places = (run_data.corpus.problem(item, "") for item in run_data.validation)
    wanted = {(place.file, place.index) for place in places}
    for part in run_data.corpus.parts:
        assert isinstance(part, FileIndex)
        indices = {index for file, index in wanted if file == part.name}
        yield _read(part.reader, ReadStats(), indices)[0]


def _read(
    reader: RecordReader, stats: ReadStats, only: set[int] | None = None
) -> tuple[list[_Case], list[Problem]]:
    cases, problems = [], []
    for index, record in reader.records():
        if only is not None and index not in only:
            continue
        for outcome in reader.read(index, record, stats):
            if isinstance(outcome, Problem):
                problems.append(outcome)
            elif outcome.conversation.is_desirable is not False:
                # Of a pair, the chosen answer is the expected one.
                cases.append(_Case(reader, index, outcome.conversation.chosen()))
    return cases, problems


def _with_shuffled_media(cases: list[_Case]) -> list[_Case]:
    """Rotate the media among the records that have equally many items of each kind."""
    rings: dict[tuple[int, ...], list[int]] = {}
    for at in permutation(len(cases), seed=0, stream=0).tolist():
        conversation = cases[at].conversation
        rings.setdefault(
            (len(conversation.images), len(conversation.videos), len(conversation.audios)), []
        ).append(at)
    shuffled = list(cases)
    for ring in rings.values():
        for at, donor in zip(ring, ring[1:] + ring[:1], strict=True):
            other = cases[donor].conversation
            swapped = replace(
                cases[at].conversation,
                images=other.images,
                videos=other.videos,
                audios=other.audios,
            )
            shuffled[at] = cases[at]._replace(conversation=swapped)
    return shuffled


def _run_batch(model: TrainedModel, cases: list[_Case], sampling: Sampling) -> list[Result]:
    reader, processor = cases[0].reader, model.processor
    # A prompt for GRPO may come without an expected answer, and then has no loss.
    scored = iter(model.losses(list(filter(_has_answer, cases)), partial(_packed, model)))
    losses = [next(scored) if _has_answer(case) else (0.0, 0) for case in cases]
    askable = [case for case in cases if case.conversation.prompt]  # a plain text has only a loss
    prompts = [prompt_sample(case.conversation, processor, reader.library) for case in askable]
    answers = iter(model.generate(reader.library, prompts, sampling) if prompts else ())
    results = []
    for (_, index, conversation), (loss, count) in zip(cases, losses, strict=True):
        expected = conversation.response[0].content
        answer = next(answers) if conversation.prompt else ""
        results.append(
            Result(
                file=reader.file.name,
                index=index,
                question=conversation.prompt[-1].content if conversation.prompt else "",
                expected=expected,
                answer=answer,
                exact_match=bool(count) and answer == expected.strip(),
                loss=loss,
                trained_tokens=count,
            )
        )
    return results


def _has_answer(case: _Case) -> bool:
    return bool(case.conversation.response[0].content.strip())


def _packed(model: TrainedModel, case: _Case) -> MicroBatch:
    try:
        media = case.reader.library.describe_all(case.conversation.media())
        answered = replace(case.conversation, for_rewards=None)
        return model.pack(case.reader.library, [model.processor.sample(answered, media)])
    except DataError as error:
        raise DataError(
            str(Problem(case.reader.file.name, case.record, None, str(error)))
        ) from error
