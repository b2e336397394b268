"""Bring lists of messages, as people write them, to the form that the strict converter wants."""

import base64
import binascii
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from nemo_mm.config.data_schema import Columns
from nemo_mm.data.conversation import ASKING_ROLES, PLACEHOLDERS, LeftOutError
from nemo_mm.errors import DataError

RawMessage = dict[str, Any]  # role, content and perhaps label or tool_calls

_SPELLINGS = {
    "user": "user human question prompter customer",
    "assistant": "assistant gpt bot model ai chatgpt answer bard bing",
    "observation": "observation tool ipython function_response tool_response",
    "function": "function_call tool_call",
    "system": "system developer",
}
_ROLES = {spelling: role for role, names in _SPELLINGS.items() for spelling in names.split()}
_ROLE_KEYS = ("from", "role", "speaker")
_CONTENT_KEYS = ("value", "content", "text")
_IMG_TAG = re.compile(
    r"""<img\b[^<>]*?\ssrc\s*=\s*(?:"([^"]*)"|'([^']*)'|([^\s<>]+))[^<>]*>""", re.I
)


def as_text(value: Any) -> Any:
    """Convert a number to text, since an answer such as 4 is often stored as a number."""
    return str(value) if type(value) in (int, float) else value


def read_turns(messages: Any, columns: Columns, media: dict[str, list[Any]]) -> list[RawMessage]:
    """Normalise the messages' keys and roles, and add media named in content parts to `media`."""
    if not isinstance(messages, list):
        raise DataError(f"expected a list of messages, not {messages!r:.60}")
    return [_read_turn(message, columns, media) for message in messages]


def _read_turn(message: Any, columns: Columns, media: dict[str, list[Any]]) -> RawMessage:
    if not isinstance(message, dict):
        raise DataError(f"a message must be an object, not {message!r:.60}")
    speaker = _first(message, columns.role_tag, _ROLE_KEYS)
    if speaker is None:
        raise DataError(
            f"a message has no role among its keys {list(message)}; set model.data.role_tag"
        )
    content = as_text(_first(message, columns.content_tag, _CONTENT_KEYS))
    if isinstance(content, list):
        content = join_parts(_read_part(part, media) for part in content)
    calls = message.get("tool_calls")
    if not isinstance(content, str) and not calls:
        raise DataError(f"the text of a message is missing, or is not text: {content!r:.60}")
    role = _role(str(speaker), columns)
    return {"role": role, "content": content, "label": message.get("label"), "tool_calls": calls}


def join_parts(parts: Iterable[str]) -> str:
    """Join content parts, one per line, as the chat templates that we export do."""
    text = ""
    for part in parts:
        is_apart = not text or not part or text.endswith("\n") or part.startswith("\n")
        text += part if is_apart else f"\n{part}"
    return text


def _first(message: dict[str, Any], chosen: str | None, usual: tuple[str, ...]) -> Any:
    for key in [chosen] if chosen else usual:
        if message.get(key) is not None:
            return message[key]
    wanted = [chosen.lower()] if chosen else usual
    return next((item for key, item in message.items() if key.strip().lower() in wanted), None)


def _role(speaker: str, columns: Columns) -> str:
    for role in _SPELLINGS:
        if speaker == getattr(columns, f"{role}_tag"):
            return role
    if (role := _ROLES.get(speaker.strip().lower(), "")) == "":
        raise DataError(
            f"unknown role {speaker!r}; name it in model.data.user_tag or assistant_tag"
        )
    return role


def _read_part(part: Any, media: dict[str, list[Any]]) -> str:
    if isinstance(part, str):
        return part
    name = str(part.get("type")) if isinstance(part, dict) else type(part).__name__
    kind = name.removeprefix("input_").removeprefix("output_").removesuffix("_url")
    if kind == "text" and isinstance(part.get("text"), str):
        return part["text"]
    if kind not in PLACEHOLDERS:
        raise DataError(f"a content part of the type {name!r} cannot be read")
    keys = (name, kind, f"{kind}_url", "url", "path")
    reference = next((part[key] for key in keys if part.get(key)), None)
    if isinstance(reference, dict):
        reference = reference.get("url") or _decode(reference.get("data")) or reference
    if reference is not None:  # else it stands in the record's own media column
        media[kind].append(reference)
    return PLACEHOLDERS[kind]


def _decode(data: Any) -> bytes | None:
    try:
        return base64.b64decode(data) if isinstance(data, str) else None
    except (binascii.Error, ValueError) as error:
        raise DataError(f"embedded media is not valid base64 ({error})") from error


def take_img_tags(turns: list[RawMessage]) -> list[str]:
    """Replace SteerLM's `<img src>` tags by placeholders, and return the files' base names."""
    names = []

    def take(tag: re.Match[str]) -> str:
        source = tag[1] or tag[2] or (tag[3] or "").removesuffix("/")
        names.append(source.replace("\\", "/").rpartition("/")[2])
        return PLACEHOLDERS["image"]

    for turn in turns:
        if turn["role"] in ASKING_ROLES and turn["content"]:
            turn["content"] = _IMG_TAG.sub(take, turn["content"])
    return names


def repair_order(
    turns: list[RawMessage], ends_with_answer: bool, repairs: Counter[str]
) -> list[RawMessage]:
    """Make questions and answers alternate, counting each repair."""
    kept: list[RawMessage] = []
    for turn in turns:
        answers = turn["role"] not in (*ASKING_ROLES, "system")
        if answers and not turn["content"].strip():
            repairs["dropped an empty answer"] += 1
        elif answers and all(earlier["role"] == "system" for earlier in kept):
            repairs["dropped a leading answer"] += 1
        elif kept and kept[-1]["role"] == turn["role"] != "function":
            kept[-1] = kept[-1] | {"content": f"{kept[-1]['content']}\n{turn['content']}"}
            repairs["joined a repeated speaker"] += 1
        else:
            kept.append(turn)
    if not ends_with_answer:
        return kept
    if all(turn["role"] in (*ASKING_ROLES, "system") for turn in kept):
        raise LeftOutError(
            "nothing to learn: no answer follows a question, or only an empty answer"
        )
    while kept[-1]["role"] in ASKING_ROLES:
        question = kept.pop()["content"]
        if any(placeholder in question for placeholder in PLACEHOLDERS.values()):
            raise DataError("the last question has a placeholder but no answer")
        repairs["dropped a trailing question"] += 1
    return kept
