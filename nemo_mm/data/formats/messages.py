"""Read lists of messages, as people write them, into `Message`s."""

from collections.abc import Callable
from typing import Any, NamedTuple

from nemo_mm.config.data_schema import Columns
from nemo_mm.data.conversation import ANSWERING_ROLES, PLACEHOLDERS, Message, ToolResult
from nemo_mm.data.formats.calls import read_calls, split_thought
from nemo_mm.data.formats.columns import as_flag, as_json, as_text
from nemo_mm.data.formats.converters import BETWEEN_TOOL_RESULTS
from nemo_mm.data.formats.fields import Fields, Reading, column_name
from nemo_mm.data.formats.media_fields import Slot, media_list
from nemo_mm.data.formats.parts import Content, is_part, join_parts, read_parts, read_result
from nemo_mm.errors import DataError
from nemo_mm.utils.console import quoted

_SPELLINGS = {
    "user": "user human question prompter customer",
    "assistant": "assistant gpt bot model ai chatgpt answer bard bing",
    "observation": "observation tool ipython function_response tool_response function",
    "function": "function_call tool_call",
    "system": "system developer",
}
ROLES = {spelling: role for role, names in _SPELLINGS.items() for spelling in names.split()}
_ROLE_KEYS = ("from", "role", "speaker")
_CONTENT_KEYS = ("value", "content", "text", "parts")
_THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning", "thought")
# The keys of an item that holds a whole round, as in the Cauldron.
_ASKS = ("user", "human", "question", "input")
_ANSWERS = ("assistant", "gpt", "answer", "output")
# A flag's name -> the value with which it keeps an answer trained.
_FLAGS = dict.fromkeys(
    ("weight", "loss", "train", "training", "loss_weight", "loss_scale", "loss_mask"), True
) | {"masked": False}


class Said(NamedTuple):
    """Holds a message with its media. The role may also be `system`."""

    message: Message
    media: tuple[Slot, ...] = ()


def edit_text(message: Message, edit: Callable[[str], str]) -> Message:
    """Apply `edit` once to each text of a message, from left to right."""
    if message.results:
        results = tuple(result._replace(content=edit(result.content)) for result in message.results)
        return observation(results)._replace(system=message.system)
    if message.parts:
        parts = tuple(map(edit, message.parts))
        return message._replace(content=join_parts(parts), parts=parts)
    return message._replace(content=edit(message.content))


def observation(results: tuple[ToolResult, ...]) -> Message:
    content = BETWEEN_TOOL_RESULTS.join(result.content for result in results)
    return Message("observation", content, results=results)


def read_messages(messages: Any, path: str, reading: Reading) -> list[Said]:
    if not isinstance(messages, list):
        raise DataError(f"expected a list of messages, not {quoted(messages)}")
    return [said for message in messages for said in _read_item(message, path, reading)]


def _read_item(item: Any, path: str, reading: Reading) -> list[Said]:
    if not isinstance(item, dict):
        raise DataError(f"a message must be an object, not {quoted(item)}")
    fields, dataset = reading.open(item, path), reading.dataset
    speaker = fields.take(*_keys(dataset.role_tag, _ROLE_KEYS))
    if speaker is not None:
        keys = _keys(dataset.content_tag, _CONTENT_KEYS)
        return [_read_message(_role(str(speaker), dataset), fields, keys, reading)]
    if not fields.find(*_ASKS) or not any(key in fields for key in _ANSWERS):
        raise DataError(
            f"a message has no role among its keys {list(item)}; set model.data.role_tag"
        )
    system = [("system", ("system",))] if fields.find("system") else []
    round_ = [*system, ("user", _ASKS), ("assistant", _ANSWERS)]
    return [_read_message(role, fields, keys, reading) for role, keys in round_]


def _keys(chosen: str | None, usual: tuple[str, ...]) -> tuple[str, ...]:
    return (column_name(chosen),) if chosen else usual


def _role(speaker: str, columns: Columns) -> str:
    for role in _SPELLINGS:
        if speaker == getattr(columns, f"{role}_tag"):
            return role
    if (usual := ROLES.get(speaker.strip().lower())) is None:
        raise DataError(
            f"unknown role {speaker!r}; name it in model.data.user_tag or assistant_tag"
        )
    return usual


def _read_message(role: str, fields: Fields, keys: tuple[str, ...], reading: Reading) -> Said:
    key = next((key for key in keys if fields.peek(key) is not None), keys[0])
    value, path = as_text(fields.take(key)), f"{fields.path}.{key}"
    if role in ANSWERING_ROLES:
        return Said(_read_answer(role, value, path, fields, reading))
    if value is None:
        raise DataError("the text of a message is missing, or is not text: None")
    if not any(key in fields for key in _ANSWERS):  # a whole round's flags are its answer's
        _take_question_flags(fields)
    if role == "observation" and key != "parts":
        text, media = read_result(value, path, reading)
        result = ToolResult(text, fields.take("name"), fields.take("tool_call_id"))
        return Said(observation((result,)), tuple(media))
    content = _read_content(value, path, reading)
    if role == "user":
        _add_own_media(fields, content, reading)
    if content.calls or content.thoughts or (role == "system" and content.media):
        raise DataError(f"a message of the role {role} cannot hold such a content part")
    if content.results:  # Anthropic and Gemini send them as the user
        if any(part.strip() for part in content.parts):
            raise DataError("a message holds both a tool's result and a question")
        return Said(observation(tuple(content.results)), tuple(content.media))
    parts = tuple(content.parts) if isinstance(value, list | dict) else ()
    return Said(Message(role, join_parts(content.parts), parts=parts), tuple(content.media))


def _read_content(value: Any, path: str, reading: Reading) -> Content:
    if isinstance(value, str):
        return Content([value])
    if isinstance(value, list) or is_part(value):
        return read_parts(value if isinstance(value, list) else [value], path, reading)
    if isinstance(value, dict):
        reading.stats.repairs["wrote an object as JSON"] += 1
        return Content([as_json(value, "a message's content")])
    raise DataError(f"the text of a message is missing, or is not text: {quoted(value)}")


def _add_own_media(fields: Fields, content: Content, reading: Reading) -> None:
    """Read the media that stand on a message, as Ollama has them, unless the record has its own."""
    for kind, placeholder in PLACEHOLDERS.items():
        names = (f"{kind}s", kind)
        if not (name := fields.find(*names)) or getattr(reading.dataset, names[0]):
            continue
        is_named = any(slot.kind == kind and slot.reference for slot in content.media)
        if is_named or reading.record.find(*names):
            continue
        items = media_list(reading.take_extra(fields, name), f"{fields.path}.{name}", reading)
        others = [slot for slot in content.media if slot.kind != kind]
        content.media = [*others, *(Slot(kind, item) for item in items)]
        if not any(placeholder in part for part in content.parts):
            content.parts[:0] = [placeholder] * len(items)


def _read_answer(role: str, value: Any, path: str, fields: Fields, reading: Reading) -> Message:
    inline_thought, content = "", Content()
    if role == "function" and not fields.find("tool_calls") and value is not None:
        if isinstance(value, str):
            inline_thought, value = split_thought(value)
        if not isinstance(value, str) or value.strip():
            content.calls = read_calls(value, path, reading)
    elif value is not None:
        content = _read_content(value, path, reading)
    if name := fields.find("tool_calls"):
        content.calls += read_calls(fields.take(name), f"{fields.path}.{name}", reading)
    elif name := fields.find("function_call"):
        content.calls += read_calls(
            reading.take_extra(fields, name), f"{fields.path}.{name}", reading
        )
    if (name := fields.find(*_THOUGHT_KEYS)) and isinstance(fields.peek(name), str):
        content.thoughts.append(reading.take_extra(fields, name))
    if value is None and not content.calls and not content.thoughts:
        raise DataError("the text of a message is missing, or is not text: None")
    if content.media or content.results:
        raise DataError("an answer holds media or a tool's result, which a model cannot write")
    text = join_parts(content.parts)
    answer = Message(
        "assistant",
        text,
        label=(fields.take("label") or None) if isinstance(fields.peek("label"), str) else None,
        trained=_is_trained(fields, reading),
        thought="\n".join(content.thoughts),
        parts=tuple(content.parts) if isinstance(value, list) else (),
    )
    if not content.calls:
        return answer
    calls = inline_thought + as_json(content.calls, "a call of a tool")
    if text.strip():
        reading.stats.corrections["the text beside a call of a tool is kept"] += 1
    return answer._replace(role="function", content=calls, preface=text.strip() and text, parts=())


def _is_trained(fields: Fields, reading: Reading) -> bool:
    """Take an answer's flags. A weight other than 0 or 1 stays unread, and so stops the run."""
    is_trained = True
    for name in fields.names():
        if name in _FLAGS and (flag := as_flag(fields.peek(name))) is not None:
            if flag == _FLAGS[name]:
                fields.take(name)
            else:
                reading.take_extra(fields, name)
                is_trained = False
    return is_trained


def _take_question_flags(fields: Fields) -> None:
    """Take the flags which say that a question is not trained, since none is."""
    for name in fields.names():
        if name in _FLAGS and as_flag(fields.peek(name)) is (not _FLAGS[name]):
            fields.take(name)
