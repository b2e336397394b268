"""A question for a trained model, and the sample that generation continues."""

import re
from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

from nemo_mm.data.conversation import PLACEHOLDERS, Conversation, Message
from nemo_mm.data.formats.fields import column_value
from nemo_mm.data.formats.placeholders import match_placeholders
from nemo_mm.data.media.library import MediaLibrary
from nemo_mm.data.processor import Processor
from nemo_mm.data.sample import MediaItem, Sample
from nemo_mm.errors import DataError

TEXT_KEYS = ("prompt", "text", "question")
OPENING_PLACEHOLDERS = re.compile(rf"(?:(?:{'|'.join(PLACEHOLDERS.values())})\n)+")


class Question(NamedTuple):
    place: str
    """Where the question came from, for error messages."""
    record: dict[str, Any]
    asked: Conversation | None = None
    """The record as training reads it. Without it, the record has the fields of `--prompt`."""
    library: MediaLibrary | None = None
    fault: str = ""
    """Why the record cannot be read, if it cannot."""

    def get(self, name: str) -> Any:
        return column_value(self.record, name)

    @property
    def text(self) -> str:
        for text in map(self.get, TEXT_KEYS):
            if isinstance(text, str):
                return text
        raise DataError(f"the record has no text under {' or '.join(TEXT_KEYS)}")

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


def as_question(conversation: Conversation) -> Conversation:
    """Make a caption's media its prompt. Any other conversation stays as it is."""
    if conversation.prompt or not conversation.media():
        return conversation
    text = conversation.response[0].content
    opening = OPENING_PLACEHOLDERS.match(text)
    if not opening or opening[0].count("\n") != len(conversation.media()):
        return conversation  # its media stand within the text
    caption = Message("assistant", text[opening.end() :])
    return replace(conversation, prompt=[Message("user", opening[0])], response=[caption])
