"""Define the normal form that every file format is converted to."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nemo_mm.errors import DataError

ASKING_ROLES = ("user", "observation")
ANSWERING_ROLES = ("assistant", "function")
PLACEHOLDERS = {"image": "<image>", "video": "<video>", "audio": "<audio>"}


class LeftOutError(DataError):
    """A valid record gives no sample: nothing is left to train, or media would be cut."""


class Message(NamedTuple):
    role: str
    """`user`, `observation` (a tool's result), `assistant` or `function` (a call of a tool)."""
    content: str
    label: str | None = None
    """SteerLM attributes of an answer."""


@dataclass(kw_only=True, slots=True)
class Conversation:
    prompt: list[Message]
    """Questions and answers in turn, ending with a question. Empty for a plain text."""
    response: list[Message]
    """The last answer, or a chosen and a rejected one."""
    system: str = ""
    tools: str = ""
    """Function schemas, as JSON."""
    images: list[Any] = field(default_factory=list)
    """The images' names or bytes, in the order of their placeholders."""
    videos: list[Any] = field(default_factory=list)
    """The videos' names, bytes or lists of frames."""
    audios: list[Any] = field(default_factory=list)
    raw: bool = False
    """The text is used as it stands, without the chat template."""

    ratings: list[Any] = field(default_factory=list)
    """The numbers that came with a pair, as in `Sample.ratings`."""

    @property
    def compares_videos(self) -> bool:
        """Return whether this asks one question about two videos, with ratings but no answer."""
        return bool(self.ratings) and not self.response

    def media(self) -> list[tuple[str, Any]]:
        """Return the kind and the reference of every media item."""
        lists = (self.images, self.videos, self.audios)
        return [
            (kind, item) for kind, items in zip(PLACEHOLDERS, lists, strict=True) for item in items
        ]
