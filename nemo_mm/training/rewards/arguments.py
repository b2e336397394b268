"""Write a group of completions as the keywords that TRL passes to a reward function."""

import inspect
from collections.abc import Callable, Collection, Iterator
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

from PIL import Image

from nemo_mm.data.conversation import Message
from nemo_mm.data.groups import Group
from nemo_mm.data.media.library import MediaLibrary
from nemo_mm.data.text.render import PLACEHOLDER, split_parts
from nemo_mm.errors import DataError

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
    record = {name: deepcopy(group.columns.get(name)) for name in column_names} | {
        "image": images[0] if images else None,
        "images": images,
        "videos": list(conversation.videos),
        "audios": list(conversation.audios),
        "prompts": _messages(group, iter(images)) if group.is_chat else prompt_text(group),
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
    """Return a prompt that is one text as it stands, and a chat as lines that begin with the role."""
    if not group.is_chat:
        return group.conversation.prompt[-1].content
    return "\n".join(f"{role}: {text}" for role, text in _turns(group))


def _read(library: MediaLibrary, source: Any) -> Image.Image:
    return library.frames(library.describe("image", source))[0]


def _turns(group: Group) -> Iterator[tuple[str, str]]:
    system = Message("system", group.conversation.system)
    for message in [system, *group.conversation.prompt]:
        if message.system:
            yield "system", message.system
        if message is not system or message.content:
            yield _ROLES.get(message.role, message.role), message.content


def _messages(group: Group, images: Iterator[Image.Image]) -> list[dict[str, Any]]:
    """As in TRL, the contents are lists of parts if the record has media, and else strings."""
    if not group.conversation.media():
        return [{"role": role, "content": text} for role, text in _turns(group)]

    def part(text: str) -> dict[str, Any]:
        if not PLACEHOLDER.fullmatch(text):
            return {"type": "text", "text": text}
        kind = text[1:-1]
        return {"type": kind, "image": next(images, None)} if kind == "image" else {"type": kind}

    return [
        {
            "role": role,
            "content": [part(piece) for piece in split_parts(text, media_first=False)]
            if role in ("user", "tool")
            else [{"type": "text", "text": text}],
        }
        for role, text in _turns(group)
    ]
