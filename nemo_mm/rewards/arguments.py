"""Write a group of completions as the keywords that TRL passes to a reward function."""

import inspect
from collections.abc import Callable, Collection, Iterator
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

from PIL import Image

from nemo_mm.data.conversation import PLACEHOLDERS, Conversation
from nemo_mm.data.groups import Group
from nemo_mm.data.media.library import MediaLibrary
from nemo_mm.data.text.jinja.traits import text_part
from nemo_mm.data.text.render import PLACEHOLDER, split_parts
from nemo_mm.errors import DataError

KEYWORDS = (
    *("prompts", "completions", "completion_ids", "image", "images", "videos", "audios"),
    *("trainer_state", "log_metric", "log_extra"),
)
"""What every reward function can take, beside the data's columns."""
_ROLES = {"observation": "tool", "function": "assistant"}


@dataclass(frozen=True, kw_only=True)
class TrainerState:
    """Holds the fields of transformers' `TrainerState` that tell a run's progress."""

    global_step: int
    """The number of finished steps."""
    max_steps: int
    epoch: float
    is_world_process_zero: bool


class LazyImage(Image.Image):
    """An image that is read at its first use. Pillow calls `load` before it touches pixels."""

    _read: Callable[[], Image.Image] | None = None

    def __init__(self, read: Callable[[], Image.Image]) -> None:
        super().__init__()
        self._mode, self._read = "RGB", read

    @property
    def size(self) -> tuple[int, int]:
        self.load()
        return self._size

    def load(self) -> Any:
        if self._read:
            image = self._read().copy()
            self.im, self._size, self._read = image.im, image.size, None
        return super().load()


def group_keywords(group: Group, column_names: Collection[str]) -> dict[str, Any]:
    """Return lists with one value for each completion. A column that the record lacks is None."""
    conversation, count = group.conversation, len(group.completions)
    images = [LazyImage(partial(_read, group.library, source)) for source in conversation.images]
    parts = ({"type": "image", "image": image} for image in images)
    record = {name: deepcopy(group.columns.get(name)) for name in column_names} | {
        "image": images[0] if images else None,
        "images": images,
        "videos": list(conversation.videos),
        "audios": list(conversation.audios),
        "prompts": chat_messages(conversation, parts) if group.is_chat else prompt_text(group),
    }
    return {name: [value] * count for name, value in record.items()} | {
        "completions": [
            [{"role": "assistant", "content": text}] if group.is_chat else text
            for text in group.completions
        ],
        "completion_ids": [ids.tolist() for ids in group.completion_ids],
    }


def accepted(function: Callable[..., Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords that a function takes. Raise if it needs one that is not there."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # compiled functions may not tell
        return keywords
    named = [one for one in parameters if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)]
    for one in named:
        if one.default is one.empty and one.name not in keywords:
            raise DataError(
                f"it takes the argument {one.name}, but the data has no such column; it can have "
                f"{', '.join(sorted(keywords))}"
            )
    if any(one.kind is one.VAR_KEYWORD for one in parameters):
        return keywords
    return {one.name: keywords[one.name] for one in named if one.name in keywords}


def prompt_text(group: Group) -> str:
    """Return a prompt that is one text as it stands, and a chat with a role on each line."""
    if not group.is_chat:
        return group.conversation.prompt[-1].content
    return "\n".join(f"{role}: {text}" for role, text in _turns(group.conversation))


def chat_messages(
    conversation: Conversation, image_parts: Iterator[dict[str, Any]]
) -> list[dict[str, Any]]:
    """As in TRL, the contents are lists of parts if the record has media, and else strings."""

    def part(piece: str) -> dict[str, Any]:
        if piece == PLACEHOLDERS["image"]:
            return next(image_parts)
        return {"type": piece[1:-1]} if PLACEHOLDER.fullmatch(piece) else text_part(piece)

    def content(role: str, text: str) -> Any:
        if not conversation.media():
            return text
        if role in ("system", "assistant"):  # a placeholder is only text there
            return [text_part(text)]
        return list(map(part, split_parts(text, media_first=False)))

    return [{"role": role, "content": content(role, text)} for role, text in _turns(conversation)]


def _read(library: MediaLibrary, source: Any) -> Image.Image:
    return library.frames(library.describe("image", source))[0]


def _turns(conversation: Conversation) -> Iterator[tuple[str, str]]:
    if conversation.system:
        yield "system", conversation.system
    for message in conversation.prompt:
        if message.system:
            yield "system", message.system
        yield _ROLES.get(message.role, message.role), message.content
