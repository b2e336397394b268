"""Define the normal form that every file format is converted to."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from nemo_mm.errors import DataError

ASKING_ROLES = ("user", "observation")
ANSWERING_ROLES = ("assistant", "function")
PLACEHOLDERS = {"image": "<image>", "video": "<video>", "audio": "<audio>"}


class LeftOutError(DataError):
    """A valid record gives no sample: nothing is left to train, or media would be cut."""


class UnwantedError(LeftOutError):
    """A record says itself that it is not to be trained on."""


class ToolResult(NamedTuple):
    content: str
    name: str | None = None
    """The name of the tool, if the record gives it."""
    call_id: str | None = None


class Excerpt(NamedTuple):
    """Refers to the part of a video or an audio clip between two times, in seconds."""

    source: Any
    start: float = 0.0
    end: float | None = None


class Message(NamedTuple):
    role: str
    """`user`, `observation` (tools' results), `assistant` or `function` (calls of tools)."""
    content: str
    """The text. Calls are JSON: objects with a `name`, `arguments` and perhaps an `id`."""
    label: str | None = None
    """SteerLM attributes of an answer."""
    trained: bool = True
    """False keeps an answer in the text, but out of the loss."""
    thought: str = ""
    """The reasoning before an answer, where the record holds it apart from the text."""
    preface: str = ""
    """What the model says before its calls."""
    results: tuple[ToolResult, ...] = ()
    """An observation's results one by one. Without them, `content` is the only result."""
    parts: tuple[str, ...] = ()
    """The record's content parts, each a text or a placeholder. `content` holds them joined."""
    system: str = ""
    """The text of a system message that stands before this question, in mid-conversation."""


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
    """The videos' names, bytes or lists of frames, or an `Excerpt` of one."""
    audios: list[Any] = field(default_factory=list)
    raw: bool = False
    """The text is used as it stands, without the chat template."""
    branches: tuple[list[Message], ...] = ()
    """For a pair whose sides differ in several messages: each side's answers and questions in turn,
    between the prompt and its entry in `response`. They hold no media."""
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    """The record's own variables for a Jinja chat template."""
    ratings: list[Any] = field(default_factory=list)
    """The numbers that came with a pair, as in `Sample.ratings`."""
    is_desirable: bool | None = None
    """For KTO, whether the answer is a good one. It is then scored as one side of a pair is."""
    for_rewards: dict[str, Any] | None = None
    """If set, only the prompt is used, and this holds the record's other columns."""

    @property
    def compares_videos(self) -> bool:
        """Return whether this asks one question about two videos, with ratings but no answer."""
        return bool(self.ratings) and not self.response

    def chosen(self) -> "Conversation":
        """Return a pair's chosen side as a conversation, which changes no single answer."""
        prompt = self.prompt + (self.branches[0] if self.branches else [])
        return replace(self, prompt=prompt, response=self.response[:1], branches=())

    def media(self) -> list[tuple[str, Any]]:
        """Return the kind and the reference of every media item."""
        lists = (self.images, self.videos, self.audios)
        return [
            (kind, item) for kind, items in zip(PLACEHOLDERS, lists, strict=True) for item in items
        ]
