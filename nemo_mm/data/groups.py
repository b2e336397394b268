"""Keep a prompt's record with its sample, and join the sample with its sampled completions."""

import base64
import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from nemo_mm.data.conversation import PLACEHOLDERS, Conversation, Excerpt, Message, ToolResult
from nemo_mm.data.media.library import MediaLibrary
from nemo_mm.data.sample import IGNORE_INDEX, Ids, MediaItem, Sample

_BYTES = "__bytes__"


@dataclass(frozen=True, kw_only=True)
class Group:
    """Holds what a reward function is told about one prompt and its completions."""

    place: str
    """The file and the record, for messages."""
    conversation: Conversation
    """The prompt, without a response. Its media are the sources that `library` reads."""
    library: MediaLibrary
    columns: dict[str, Any]
    """The record's other fields, such as `solution`."""
    completion_ids: list[Ids]
    """The sampled tokens of each completion, with the one that ended it."""
    completions: list[str]
    """Their text, without the token that ended it."""
    is_chat: bool = True
    """False if the record's `prompt` is one text. TRL then hands texts to a reward function."""
    notes: dict[str, list[str]] = field(default_factory=dict)
    """What the reward functions have said of each completion through `log_extra`, by column."""


def store_record(conversation: Conversation) -> str:
    """Return the JSON for `Sample.record`. The media are left out, as the sample has them."""
    said = {name: getattr(conversation, name) for name in ("system", "tools", "template_kwargs")}
    stored = {"prompt": conversation.prompt, "said": said, **(conversation.for_rewards or {})}
    return json.dumps(stored, default=_as_json)


def _as_json(value: object) -> object:
    """Spell what a table may hold and JSON may not, such as a mask's bytes or a date."""
    if isinstance(value, bytes):
        return {_BYTES: base64.b64encode(value).decode()}
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


def stored_record(sample: Sample) -> dict[str, Any]:
    """Return the `conversation`, `columns` and `is_chat` of a prompt's `Group`."""
    stored: dict[str, Any] = json.loads(
        sample.record,
        object_hook=lambda value: base64.b64decode(value[_BYTES]) if _BYTES in value else value,
    )
    messages = [Message(*values) for values in stored.pop("prompt")]
    prompt = [
        one._replace(results=tuple(ToolResult(*r) for r in one.results), parts=tuple(one.parts))
        for one in messages
    ]
    media: dict[str, Any] = {
        f"{kind}s": [_reference(i) for i in sample.media if i.kind == kind and not i.is_soundtrack]
        for kind in PLACEHOLDERS
    }
    said = stored.pop("said")
    return stored | {"conversation": Conversation(prompt=prompt, response=[], **said, **media)}


def _reference(item: MediaItem) -> Any:
    is_whole = not item.start and item.end is None
    return item.source if is_whole else Excerpt(item.source, item.start, item.end)


def prompt_of(sample: Sample) -> Sample:
    """Cut a sample off before its last answer. One that has no answer stays whole."""
    is_trained = sample.labels != IGNORE_INDEX
    starts = np.flatnonzero(is_trained[1:] & ~is_trained[:-1]) + 1
    length = int(starts[-1]) if len(starts) else len(is_trained)
    placeholders = [span for span in sample.placeholders if span.start < length]
    return replace(
        sample,
        tokens=sample.tokens[:length],
        labels=np.full(length, IGNORE_INDEX),
        media=sample.media[: len({span.media_index for span in placeholders})],
        placeholders=placeholders,
    )


def with_answers(prompt: Sample, answers: Sequence[Ids]) -> Sample:
    """Return one sample in which each answer continues the prompt, and is trained."""
    starts = np.cumsum([len(prompt.tokens), *map(len, answers)])[:-1]
    return replace(
        prompt,
        tokens=np.concatenate([prompt.tokens, *answers]),
        labels=np.concatenate([prompt.labels, *answers]),
        answer_starts=tuple(starts.tolist()),
    )
