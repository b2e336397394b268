"""Read a record as a prompt. It needs no answer, and its other columns are kept for the rewards."""

from typing import Any

from nemo_mm.data.conversation import Conversation, Message
from nemo_mm.data.formats import converters
from nemo_mm.data.formats.columns import RecordColumns
from nemo_mm.data.formats.fields import Reading, column_name
from nemo_mm.data.formats.recognise import to_conversation
from nemo_mm.data.formats.unread import UnreadField
from nemo_mm.data.read_stats import ReadStats
from nemo_mm.errors import DataError

_STAND_IN = "(no answer)"
_PROMPT_ROLES = ("messages", "prompt", "history", "images", "videos", "audios")
_SOLUTIONS = ("solution", "answer")


def to_prompt(record: dict[Any, Any], reading: Reading) -> tuple[Conversation, str, Reading]:
    """Return the conversation, its format's name, and the reading that has noted its fields.

    The record is read by the formats of training, with a stand-in for the answer. The
    conversation's response is then the expected answer, which may be empty.
    """
    if reading.dataset.formatting in converters.CONVERTERS.registered:
        conversation, name = to_conversation(record, reading)
        return _with_columns(conversation, record, set(), is_chat=True), name, reading
    columns = RecordColumns(Reading(record, reading.dataset, ReadStats()), takes_pairs=False)
    answers = {columns.names.get(role) for role in ("response", "chosen", "rejected")}
    answered = {key: value for key, value in record.items() if column_name(key) not in answers}
    answered[columns.name("response")] = _STAND_IN
    reading = Reading(answered, reading.dataset, reading.stats)
    conversation, name = to_conversation(answered, reading)
    reading.record.take(column_name(columns.name("response")))  # a chat may have its own answer
    if not conversation.prompt:
        raise DataError("it is a plain text, with no question to answer")
    if (answer := conversation.response[-1].content) == _STAND_IN:
        given = columns.peek("response")
        conversation.response = [Message("assistant", given if isinstance(given, str) else "")]
    elif answer.endswith(_STAND_IN):
        raise DataError(
            "its prompt ends with the start of an answer, which completions cannot continue; end "
            "it with a question"
        )
    conversation.raw = False
    is_chat = columns.names.get("prompt") != "prompt" or not isinstance(columns.peek("prompt"), str)
    used = {columns.names[role] for role in _PROMPT_ROLES if role in columns}
    return _with_columns(conversation, record, used, is_chat), name, reading


def _with_columns(
    conversation: Conversation, record: dict[Any, Any], used: set[str], is_chat: bool
) -> Conversation:
    """Attach the columns that are no part of the prompt. An answer is also the `solution`."""
    columns = {str(key): value for key, value in record.items() if column_name(key) not in used}
    answer = conversation.response[0].content if conversation.response else ""
    solutions = [columns[name] for name in _SOLUTIONS if columns.get(name) is not None]
    if answer and not solutions:
        columns["solution"] = answer
    expected = solutions[0] if solutions else answer
    is_text = type(expected) in (str, int, float)
    conversation.response = [Message("assistant", str(expected) if is_text else answer)]
    conversation.branches = ()
    conversation.for_rewards = {"columns": columns, "is_chat": is_chat}
    return conversation


def still_unread(fields: set[UnreadField]) -> set[UnreadField]:
    """Drop the columns that reach the rewards. Those that the model should have seen remain."""
    return {
        field
        for field in fields
        if "." in field.name or (field.level == "stop" and "trained" not in field.cause)
    }
