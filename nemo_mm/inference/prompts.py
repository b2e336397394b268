"""Questions for a trained model: one from the command line, or NeVA's JSON Lines prompt files."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from nemo_mm.config.data_schema import DatasetConfig
from nemo_mm.data.conversation import PLACEHOLDERS, Conversation, Message
from nemo_mm.data.formats.fields import column_name
from nemo_mm.data.formats.placeholders import match_placeholders
from nemo_mm.data.media.library import MediaLibrary
from nemo_mm.data.processor import Processor
from nemo_mm.data.sample import MediaItem, Sample
from nemo_mm.data.sources.find import open_shards
from nemo_mm.errors import DataError
from nemo_mm.utils.files import cache_folder

_TEXT_KEYS = ("prompt", "text", "question")


class Question(NamedTuple):
    place: str
    """Where the question came from, for error messages."""
    record: dict[str, Any]

    def get(self, name: str) -> Any:
        return next((value for key, value in self.record.items() if column_name(key) == name), None)

    @property
    def text(self) -> str:
        for text in map(self.get, _TEXT_KEYS):
            if isinstance(text, str):
                return text
        raise DataError(f"the record has no text under {' or '.join(_TEXT_KEYS)}")

    def conversation(self, text: str, media_side: str = "left") -> Conversation:
        """Build a conversation of one user turn from `text` and the record's media.

        Media without a placeholder in the text go before it or after it, as `media_side` says.
        """
        media: dict[str, Any] = {}
        for kind in reversed(PLACEHOLDERS):
            given = self.get(kind) or self.get(f"{kind}s") or []
            media[f"{kind}s"] = items = given if isinstance(given, list) else [given]
            if items and PLACEHOLDERS[kind] not in text:
                placeholders = "\n".join([PLACEHOLDERS[kind]] * len(items))
                text = (
                    f"{placeholders}\n{text}" if media_side == "left" else f"{text}\n{placeholders}"
                )
        conversation = Conversation(
            prompt=[Message("user", text)],
            response=[],
            system=str(self.get("system") or ""),
            **media,
        )
        match_placeholders(conversation, Counter())
        return conversation


def describe_media(conversation: Conversation, library: MediaLibrary) -> list[MediaItem]:
    return library.describe_all(conversation.media())


def prompt_sample(
    conversation: Conversation, processor: Processor, library: MediaLibrary
) -> Sample:
    sample = processor.prompt(conversation, describe_media(conversation, library))
    if not len(sample.tokens):
        raise DataError("the prompt is empty")
    return sample


def read_questions(path: Path) -> Iterator[Question]:
    """Yield the questions in a data file of any supported kind."""
    if not path.exists():
        raise DataError(f"{path} does not exist.")
    for file in open_shards(DatasetConfig(path=str(path)), "validation", cache_folder()):
        for index, record in enumerate(file.records()):
            place = f"{file.name}, " + (f"line {record.line}" if record.line else f"record {index}")
            if record.error or not isinstance(record.value, dict):
                raise DataError(f"{place}: {record.error or 'a record must be an object'}")
            yield Question(place, record.value)
