"""Convert records to the normal form. These converters are strict, and repair nothing."""

import json
from collections.abc import Callable
from typing import Any

from nemo_mm.config.data_schema import Columns
from nemo_mm.data.conversation import ANSWERING_ROLES, ASKING_ROLES, Conversation, Message
from nemo_mm.errors import DataError
from nemo_mm.utils.console import quoted
from nemo_mm.utils.registry import Registry

Record = dict[str, Any]
Converter = Callable[[Record, Columns], Conversation]
BETWEEN_TOOL_RESULTS = "\n</tool_response>\n<tool_response>\n"


def alpaca(record: Record, columns: Columns) -> Conversation:
    prompt = []
    for pair in _column(record, columns.history) or []:
        if not isinstance(pair, list) or len(pair) != 2:
            raise DataError(f"{columns.history!r} must be a list of [question, answer] pairs")
        prompt += [
            Message("user", _text(pair[0], "a question in the history")),
            Message("assistant", _text(pair[1], "an answer in the history")),
        ]
    names = (columns.prompt or "instruction", columns.query or "input")
    parts = [_text(record[name], repr(name)) for name in names if record.get(name)]
    if not parts:
        raise DataError(f"the question is missing: {names[0]!r} and {names[1]!r} are both empty")
    prompt.append(Message("user", "\n".join(parts)))
    answers = _pair_columns(columns) if columns.ranking else [columns.response or "output"]
    response = [Message("assistant", _text(record.get(name), repr(name))) for name in answers]
    return _finish(record, columns, prompt, response)


def sharegpt(record: Record, columns: Columns) -> Conversation:
    messages = [_message(item, columns) for item in _message_list(record, columns)]
    system = messages.pop(0).content if messages and messages[0].role == "system" else None
    if columns.ranking:
        answers = [_pair_answer(record, name, columns) for name in _pair_columns(columns)]
    else:
        messages, answers = messages[:-1], messages[-1:]
    for answer in answers:
        check_order([*messages, answer])
    if not answers or len(messages) % 2 == 0:
        raise DataError("the conversation must end with a question and its answer")
    return _finish(record, columns, messages, answers, system)


def openai(record: Record, columns: Columns) -> Conversation:
    folded = {
        columns.messages or "conversations": fold_tools(_message_list(record, columns), columns)
    }
    return sharegpt(record | folded, columns)


def text(record: Record, columns: Columns) -> Conversation:
    name = columns.prompt or "text"
    document = Message("assistant", _text(record.get(name), repr(name)))
    return _finish(record, columns, [], [document], raw=True)


def fold_tools(messages: list[Any], columns: Columns) -> list[Any]:
    """Turn OpenAI's `tool_calls` into function messages, and runs of results into observations."""
    role, content = columns.role_tag or "from", columns.content_tag or "value"
    observation = columns.observation_tag or "observation"
    folded: list[Any] = []
    for message in messages:
        if not isinstance(message, dict):
            raise DataError(f"a message must be an object, not {quoted(message)}")
        if calls := message.get("tool_calls"):
            function = columns.function_tag or "function_call"
            folded.append({role: function, content: _calls_as_json(calls)})
        elif folded and message.get(role) == folded[-1].get(role) == observation:
            results = (
                _text(item.get(content), "a tool's result") for item in (folded[-1], message)
            )
            folded[-1] = {role: observation, content: BETWEEN_TOOL_RESULTS.join(results)}
        else:
            folded.append(message)
    return folded


BUILT_IN: dict[str, Converter] = {
    "alpaca": alpaca,
    "sharegpt": sharegpt,
    "llava": sharegpt,
    "steerlm": sharegpt,
    "openai": openai,
    "text": text,
}
CONVERTERS: Registry[Converter] = Registry("converter", lambda: BUILT_IN)


def register_converter(name: str, converter: Converter) -> None:
    """Make `model.data.formatting=name` call `converter(record, dataset_settings)`."""
    CONVERTERS.register(name, converter)


def _column(record: Record, name: str | None) -> Any:
    return record.get(name) if name else None


def _pair_columns(columns: Columns) -> list[str]:
    return [columns.chosen or "chosen", columns.rejected or "rejected"]


def _text(value: object, what: str) -> str:
    if value is None:
        raise DataError(f"{what} is missing or null")
    if not isinstance(value, str):
        raise DataError(f"{what} must be text, not {quoted(value)}")
    return value


def _calls_as_json(calls: object) -> str:
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        raise DataError("'tool_calls' must be a list of objects")
    return json.dumps([call.get("function", call) for call in calls], ensure_ascii=False)


def _message_list(record: Record, columns: Columns) -> list[Any]:
    name = columns.messages or "conversations"
    if not isinstance(messages := record.get(name), list):
        raise DataError(f"{name!r} is missing, or is not a list of messages")
    return messages


def _message(item: object, columns: Columns) -> Message:
    if not isinstance(item, dict):
        raise DataError(f"a message must be an object, not {quoted(item)}")
    roles = {
        columns.user_tag or "human": "user",
        columns.assistant_tag or "gpt": "assistant",
        columns.observation_tag or "observation": "observation",
        columns.function_tag or "function_call": "function",
        columns.system_tag or "system": "system",
    }
    speaker = str(item.get(columns.role_tag or "from"))
    if speaker not in roles:
        raise DataError(
            f"unknown role {speaker!r}; name it in model.data.user_tag or assistant_tag"
        )
    content = _text(item.get(columns.content_tag or "value"), "a message's text")
    label = item.get("label")
    return Message(roles[speaker], content, label if label and isinstance(label, str) else None)


def _pair_answer(record: Record, name: str, columns: Columns) -> Message:
    if record.get(name) is None:
        raise DataError(f"{name!r} is missing or null")
    return _message(record[name], columns)


def check_order(messages: list[Message]) -> None:
    for position, message in enumerate(messages):
        expected = ANSWERING_ROLES if position % 2 else ASKING_ROLES
        if message.role not in expected:
            raise DataError(
                f"message {position + 1} has the role {message.role}, where "
                f"{' or '.join(expected)} is due"
            )


def _media(value: object) -> list[Any]:
    items = value if isinstance(value, list) else [value]
    return [item for item in items if item is not None and item != ""]


def _finish(
    record: Record,
    columns: Columns,
    prompt: list[Message],
    response: list[Message],
    system: str | None = None,
    raw: bool = False,
) -> Conversation:
    tools = _column(record, columns.tools) or ""
    return Conversation(
        prompt=prompt,
        response=response,
        system=system or _text(_column(record, columns.system) or "", "the system text"),
        tools=tools if isinstance(tools, str) else json.dumps(tools, ensure_ascii=False),
        images=_media(_column(record, columns.images)),
        videos=_media(_column(record, columns.videos)),
        audios=_media(_column(record, columns.audios)),
        raw=raw,
    )
