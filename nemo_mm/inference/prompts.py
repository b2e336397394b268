"""Questions for a trained model: one from the command line, or NeVA's JSON Lines prompt files."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from nemo_mm.data.conversation import PLACEHOLDERS, Conversation, Message
from nemo_mm.data.formats.recognise import match_placeholders
from nemo_mm.data.media.library import MediaLibrary
from nemo_mm.data.processor import Processor
from nemo_mm.data.sample import Sample
from nemo_mm.data.sources.json_files import read_json_records
from nemo_mm.errors import DataError

_TEXT_KEYS = ("prompt", "text", "question")


def ask(
    text: str,
    images: Sequence[Any] = (),
    videos: Sequence[Any] = (),
    system: str = "",
    media_side: str = "left",
) -> Conversation:
    """Media without a placeholder in the text go before it, or after it."""
    for kind, items in (("video", videos), ("image", images)):
        if items and PLACEHOLDERS[kind] not in text:
            marks = "\n".join([PLACEHOLDERS[kind]] * len(items))
            text = f"{marks}\n{text}" if media_side == "left" else f"{text}\n{marks}"
    conversation = Conversation(
        prompt=[Message("user", text)],
        response=[],
        system=system,
        images=list(images),
        videos=list(videos),
    )
    match_placeholders(conversation, Counter())
    return conversation


def prompt_sample(
    conversation: Conversation, processor: Processor, library: MediaLibrary
) -> Sample:
    media = [library.describe(*medium, set()) for medium in conversation.media()]
    sample = processor.prompt(conversation, media)
    if not len(sample.tokens):
        raise DataError("the prompt is empty")
    return sample


def read_prompts(path: Path, media_side: str) -> Iterator[tuple[str, dict[str, Any], Conversation]]:
    """Each record with its place in the file."""
    for row in read_json_records(path, None):
        place = f"{path}, line {row.line}"
        try:
            if row.error or not isinstance(row.value, dict):
                raise DataError(row.error or "a record must be an object")
            text = next(
                (row.value[key] for key in _TEXT_KEYS if isinstance(row.value.get(key), str)), None
            )
            if text is None:
                raise DataError(f"the record has no text under {' or '.join(_TEXT_KEYS)}")
            images, videos = (row.value.get(kind) or [] for kind in ("image", "video"))
            images, videos = (x if isinstance(x, list) else [x] for x in (images, videos))
            yield (
                place,
                row.value,
                ask(text, images, videos, row.value.get("system") or "", media_side),
            )
        except DataError as error:
            raise DataError(f"{place}: {error}") from error
