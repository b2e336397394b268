"""Read a message's content parts, in the forms of OpenAI, transformers, Anthropic and Gemini."""

import base64
import binascii
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from nemo_mm.data.conversation import PLACEHOLDERS, ToolResult
from nemo_mm.data.formats.calls import Call, read_calls
from nemo_mm.data.formats.columns import as_json, as_text
from nemo_mm.data.formats.fields import Fields, Reading
from nemo_mm.data.formats.media_fields import Slot, take_time_range
from nemo_mm.errors import DataError
from nemo_mm.utils.console import quoted

_THOUGHTS = ("thinking", "reasoning", "think")
_CALLS = ("tool_use", "tool_call", "function_call")
_RESULTS = ("tool_result", "tool_response")
# Gemini's parts have no type, and are told apart by their one key.
_GEMINI_MEDIA = ("inline_data", "inlinedata", "file_data", "filedata")
_GEMINI_CALLS = ("function_call", "functioncall")
_GEMINI_RESULTS = ("function_response", "functionresponse")


@dataclass(slots=True)
class Content:
    """Collects what a message holds."""

    parts: list[str] = field(default_factory=list)
    """Texts and placeholders."""
    media: list[Slot] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    results: list[ToolResult] = field(default_factory=list)


def join_parts(parts: Iterable[str]) -> str:
    """Join content parts, one per line, as the chat templates that we export do."""
    text = ""
    for part in parts:
        is_apart = not text or not part or text.endswith("\n") or part.startswith("\n")
        text += part if is_apart else f"\n{part}"
    return text


def is_part(value: Any) -> bool:
    """Tell a content part from an object that is itself the content, such as a tool's result."""
    if not isinstance(value, dict) or not isinstance(name := value.get("type"), str):
        return isinstance(value, str)
    kind = _kind(name)
    return kind in PLACEHOLDERS or (kind == "text" and bool(value.keys() & {"text", "value"}))


def read_parts(parts: list[Any], path: str, reading: Reading) -> Content:
    content = Content()
    for part in parts:
        if isinstance(part, str):
            content.parts.append(part)
        elif isinstance(part, dict):
            _read_part(part, path, reading, content)
        else:
            raise DataError(f"a content part of the type {type(part).__name__!r} cannot be read")
    return content


def read_result(value: Any, path: str, reading: Reading) -> tuple[str, list[Slot]]:
    """Return a tool's result as text, with the media that it holds."""
    if isinstance(value, list) and all(map(is_part, value)):
        content = read_parts(value, path, reading)
        return join_parts(content.parts), content.media
    return value if isinstance(value, str) else as_json(value, "a tool's result"), []


def _kind(name: str) -> str:
    return name.removeprefix("input_").removeprefix("output_").removesuffix("_url")


def _read_part(part: dict[str, Any], path: str, reading: Reading, content: Content) -> None:
    fields = reading.open(part, path)
    name = str(fields.take("type") or _implied_type(fields))
    kind = _kind(name)
    if kind in PLACEHOLDERS:
        _add_media(kind, _reference(fields, name, kind, reading), fields, reading, content)
    elif kind in ("text", "refusal", *_THOUGHTS):
        is_thought = kind in _THOUGHTS or (
            fields.peek("thought") is True and fields.take("thought")
        )
        text = as_text(fields.take(kind, "text", "value", "content"))
        if not isinstance(text, str):
            raise DataError(f"a content part of the type {name!r} holds no text")
        (content.thoughts if is_thought else content.parts).append(text)
    elif name in _GEMINI_MEDIA:
        _add_gemini_media(fields, name, reading, content)
    elif name in (*_CALLS, *_GEMINI_CALLS):
        call = fields.take(name, "value") or {key: fields.take(key) for key in fields.names()}
        content.calls += read_calls(call, path, reading)
    elif name in (*_RESULTS, *_GEMINI_RESULTS):
        if isinstance(fields.peek(name), dict):
            fields = reading.open(fields.take(name), f"{path}.{name}")
        result = fields.take("content", "response", "value")
        text, media = read_result("" if result is None else result, f"{path}.content", reading)
        content.results.append(
            ToolResult(text, fields.take("name"), fields.take("tool_use_id", "id"))
        )
        content.media += media
    else:
        raise DataError(
            f"a content part of the type {name!r} cannot be read; remove it, or rewrite it with "
            "model.data.pre_tokenization_hook"
        )


def _implied_type(fields: Fields) -> str | None:
    known = (*_GEMINI_MEDIA, *_GEMINI_CALLS, *_GEMINI_RESULTS, *PLACEHOLDERS)
    return fields.find(*known) or ("text" if "text" in fields else None)


def _add_media(
    kind: str, reference: Any, fields: Fields, reading: Reading, content: Content
) -> None:
    times = take_time_range(fields, kind, reading, in_part=True)
    content.media.append(Slot(kind, reference, times, fields))
    content.parts.append(PLACEHOLDERS[kind])


def _reference(fields: Fields, name: str, kind: str, reading: Reading) -> Any:
    """Return what names a part's media item. Without it, the item is in the record's column."""
    key = fields.find(name, kind, f"{kind}_url", "url", "path")
    key = key or fields.find("source", "value", "base64", "data")
    if key is None or (key in ("source", "value") and fields.peek(key) in PLACEHOLDERS.values()):
        return None
    reference = fields.take(key)
    if not isinstance(reference, dict):
        return reference
    inner = reading.open(reference, f"{fields.path}.{key}")
    return inner.take("url") or _decode(inner.take("data")) or inner.take("bytes", "path") or {}


def _add_gemini_media(fields: Fields, name: str, reading: Reading, content: Content) -> None:
    if not isinstance(fields.peek(name), dict):
        raise DataError(f"{fields.full_name(name)!r} must be an object")
    inner = reading.open(fields.take(name), f"{fields.path}.{name}")
    mime_type = str(inner.take("mime_type", "mimetype"))
    if (kind := mime_type.partition("/")[0]) not in PLACEHOLDERS:
        raise DataError(f"a content part holds {quoted(mime_type)}, not an image, a video or audio")
    reference = _decode(inner.take("data")) or inner.take("file_uri", "fileuri")
    _add_media(kind, reference, fields, reading, content)


def _decode(data: Any) -> bytes | None:
    try:
        return base64.b64decode(data) if isinstance(data, str) else None
    except (binascii.Error, ValueError) as error:
        raise DataError(f"embedded media is not valid base64 ({error})") from error
