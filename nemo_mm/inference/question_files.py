"""Read a file of questions, in any format that training reads. A record needs no answer."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from nemo_mm.config.data_schema import DataConfig, DatasetConfig
from nemo_mm.data.conversation import PLACEHOLDERS, Conversation
from nemo_mm.data.formats.columns import RARE_NAMES, USUAL_NAMES
from nemo_mm.data.formats.fields import column_name
from nemo_mm.data.formats.media_fields import NUMBERED_IMAGE
from nemo_mm.data.formats.turns import TRAILING_QUESTION
from nemo_mm.data.formats.unread import UnreadField
from nemo_mm.data.processor import Processor
from nemo_mm.data.read_stats import ReadStats
from nemo_mm.data.records import Problem, Readers, RecordReader
from nemo_mm.data.sources.base import RawRecord
from nemo_mm.errors import DataError
from nemo_mm.inference.prompts import OPENING_PLACEHOLDERS, TEXT_KEYS, Question, as_question

log = logging.getLogger(__name__)
_PLACE_KEYS = ("image_folder", "video_folder", "audio_folder", "encoding")
_PLAIN_KEYS = {*TEXT_KEYS, "system", *PLACEHOLDERS, *(f"{kind}s" for kind in PLACEHOLDERS)}
_KEYS_OF_TRAINING = {"choices", "options", "context", "objects"} | {
    name
    for names in (USUAL_NAMES, RARE_NAMES)
    for role in names.keys() - {"response"}
    for name in names[role]
}


def open_questions(
    path: str, processor: Processor, given: DataConfig, media_folder: str | None
) -> list[RecordReader]:
    """Open the files with the run's columns, hook and converter.

    The run's folders and encoding say nothing about this file, so only those in `given` count.
    """
    if ":" not in path and not any(sign in path for sign in "*{") and not Path(path).exists():
        raise DataError(f"{path} does not exist.")
    places = {key: getattr(given, key) for key in _PLACE_KEYS}
    places["image_folder"] = media_folder or given.image_folder
    data = replace(
        processor.settings.data,
        val_dataset=DatasetConfig(path=path),
        val_max_samples=None,
        **places,
    )
    (entry,) = data.validation_sets()
    return list(Readers(data, processor, needs_labels=False).open(entry, "validation"))


def read_questions(
    readers: list[RecordReader], media_side: str = "left", as_given: bool = False
) -> Iterator[Question]:
    """Yield a question for each record, a bad one too. `as_given` reads no format of training."""
    warned: set[str] = set()
    for reader in readers:
        try:
            for index, record in reader.records():
                where = f"line {record.line}" if record.line else f"record {index}"
                value = record.value if isinstance(record.value, dict) else {}
                question = Question(f"{reader.file.name}, {where}", value, library=reader.library)
                if record.error or value is not record.value:
                    yield question._replace(fault=record.error or "a record must be an object")
                elif as_given:
                    yield question
                else:
                    yield _as_trained(question, reader, record, media_side, stats := ReadStats())
                    _warn_of_unread(question.place, stats, warned)
        except DataError as error:  # the rest of the file cannot be read
            yield Question(reader.file.name, {}, fault=str(error))


def _as_trained(
    question: Question, reader: RecordReader, record: RawRecord, side: str, stats: ReadStats
) -> Question:
    """A record that has only the fields of `--prompt` is read so if training cannot read it."""
    is_plain = _is_plain(question, reader)
    if is_plain and reader.named_columns:  # the run's names are not this file's
        return question
    try:
        asked = _conversation(reader, record, stats)
    except DataError as error:
        return question if is_plain else question._replace(fault=str(error))
    # `text` is a question in NeVA's files, and a caption in tar shards.
    if is_plain and not asked.prompt and ".tar" not in reader.file.name:
        return question
    if not (asked := as_question(asked)).prompt:
        return question._replace(fault="it is a plain text, with no question to answer")
    if side == "right" and any(name.startswith("added a missing") for name in stats.repairs):
        asked = _with_media_last(asked)
    return question._replace(asked=asked)


def _conversation(reader: RecordReader, record: RawRecord, stats: ReadStats) -> Conversation:
    """Return the record up to its last question, whether or not an answer follows that."""
    outcomes = reader.read(0, record, own := ReadStats())
    if not outcomes:
        raise DataError("model.data.pre_tokenization_hook has dropped it")
    if isinstance(outcomes[-1], Problem) or TRAILING_QUESTION in own.repairs:
        outcomes = reader.read(0, record, own := ReadStats(), as_prompt=True)
    if isinstance(last := outcomes[-1], Problem):
        raise DataError(last.message)
    stats.add(own)
    return last.conversation.chosen()


def _is_plain(question: Question, reader: RecordReader) -> bool:
    keys = set(map(column_name, question.record))
    named = {name for name, role in reader.named_columns.items() if role != "response"}
    is_more = keys & ((_KEYS_OF_TRAINING - _PLAIN_KEYS) | named)
    has_text = any(isinstance(question.get(key), str) for key in TEXT_KEYS)
    return has_text and not is_more and not any(map(NUMBERED_IMAGE.fullmatch, keys))


def _with_media_last(conversation: Conversation) -> Conversation:
    first, *others = conversation.prompt
    if not (opening := OPENING_PLACEHOLDERS.match(first.content)):
        return conversation
    content = f"{first.content[opening.end() :]}\n{opening[0].rstrip()}"
    return replace(conversation, prompt=[first._replace(content=content, parts=()), *others])


def _warn_of_unread(place: str, stats: ReadStats, warned: set[str]) -> None:
    for field in map(UnreadField.of_key, stats.unread):
        if field.level == "stop" and "train" not in field.cause and field.name not in warned:
            warned.add(field.name)
            log.warning(
                "%s: the field %r is not read, though it %s. To read it, use %s.",
                *(place, field.name, field.cause, field.setting),
            )
