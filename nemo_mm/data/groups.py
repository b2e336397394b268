"""Define what a reward function is told about one prompt and its completions."""

from dataclasses import dataclass
from typing import Any

from nemo_mm.data.conversation import Conversation
from nemo_mm.data.media.library import MediaLibrary
from nemo_mm.data.sample import Ids


@dataclass(frozen=True, kw_only=True)
class Group:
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
