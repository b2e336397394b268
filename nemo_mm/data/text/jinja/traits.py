"""Find out, by rendering marker texts, which form of a message a template reads."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from nemo_mm.data.conversation import PLACEHOLDERS
from nemo_mm.data.text.jinja.engine import ChatMessage, Engine, TemplateError
from nemo_mm.data.text.thoughts import CLOSE, OPEN, inline_thought

SYSTEM, QUESTION, ANSWER = "Zq0system", "Zq1question", "Zq2answer"
NEXT_QUESTION, NEXT_ANSWER = "Zq3question", "Zq4answer"
THOUGHT, TOOL, ARGUMENT, RESULT = "Zq5thought", "zq6tool", "Zq7argument", "Zq8result"

_IMAGE = PLACEHOLDERS["image"]
_ALL_MEDIA = "".join(PLACEHOLDERS.values())
_TAG = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")
_THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning", "thought")
_THINKING_SWITCHES: tuple[dict[str, bool], ...] = ({}, {"enable_thinking": True})
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "X."}}}
_SCHEMA = {"name": "zq9listed", "description": "A tool.", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _SCHEMA}]


class Content(NamedTuple):
    """Says in which form a template takes the content of a message."""

    takes_parts: bool
    prefers_parts: bool
    """Whether a record's string is split into parts too."""
    image: str | None
    """What the template writes for an image part."""
    media_first: bool
    own: Mapping[str, str] = {}
    """For the kinds of part that it writes as the model's processor expects, that text."""

    def message(self, role: str, text: str, **fields: Any) -> ChatMessage:
        content = [text_part(text)] if self.prefers_parts else text
        return {"role": role, "content": content, **fields}

    def chat(self, *texts: str) -> list[ChatMessage]:
        """Return questions and answers in turn."""
        return [self.message(("user", "assistant")[at % 2], text) for at, text in enumerate(texts)]


class Systems(NamedTuple):
    first: bool
    """Whether a system message that opens the conversation is written."""
    rejected: bool
    later: bool
    default: str
    """The system text that the template writes when it is given none."""


class Thoughts(NamedTuple):
    key: str | None
    """The field that the template reads. None means between tags, in the content."""
    switch: dict[str, bool]
    """The variables without which it writes no thought."""
    reads_inline: bool = True
    stripped: bool = False
    """Whether it removes every thought, even the last, although the model generates one."""


class Calls(NamedTuple):
    arguments_as_text: bool
    empty_content: str | None
    needs_ids: bool
    """Whether every call needs an id, and every result that id and the tool's name."""

    def probe(self, content: Content) -> list[ChatMessage]:
        """Return a question, a call, its result and an answer."""
        arguments = {"x": ARGUMENT}
        written = json.dumps(arguments) if self.arguments_as_text else arguments
        call = {"type": "function", "function": {"name": TOOL, "arguments": written}}
        result = content.message("tool", RESULT)
        if self.needs_ids:
            call["id"] = call_id(0)
            result |= {"tool_call_id": call_id(0), "name": TOOL}
        question, answer = content.chat(QUESTION, ANSWER)
        calling = {"role": "assistant", "content": self.empty_content, "tool_calls": [call]}
        return [question, calling, result, answer]


@dataclass(frozen=True, eq=False)
class Traits:
    content: Content
    systems: Systems
    thoughts: Thoughts | None
    calls: Calls | None
    lists_tools: bool
    keeps_placeholders: bool
    """Whether the placeholders in a question's string come out unchanged."""

    @classmethod
    def of(cls, engine: Engine, spellings: Mapping[str, str] = {}) -> "Traits":
        content = _with_own_media(_content(engine), engine, spellings)
        calls = _calls(engine, content)
        return cls(
            content,
            _systems(engine, content),
            _thoughts(engine, content) or _thoughts_of_calls(engine, content, calls),
            calls,
            str(_SCHEMA["name"]) in engine.attempt(content.chat(QUESTION), True, tools=_TOOLS),
            _ALL_MEDIA in engine.attempt(content.chat(_ALL_MEDIA), True),
        )


def text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def call_id(number: int) -> str:
    """Return an id of nine letters and digits, as the strictest templates demand."""
    return f"call{number:05d}"


def _content(engine: Engine) -> Content:
    def asking(*parts: dict[str, str]) -> str:
        return engine.attempt([{"role": "user", "content": list(parts)}], True)

    question, image = text_part(QUESTION), {"type": "image"}
    plain = asking(question)
    # A template that knows no parts prints the list itself.
    takes_parts = QUESTION in plain and not re.search(f"""text['"]: ['"]{QUESTION}""", plain)
    as_string = [{"role": "user", "content": QUESTION}]
    if not takes_parts:
        if QUESTION not in engine.render(as_string, True):
            raise TemplateError("the chat template does not write the question")
        return Content(False, False, None, False)
    opening = asking(image, question)
    spelling = _image_spelling(opening, plain)
    prefers_parts = spelling == _IMAGE or QUESTION not in engine.attempt(as_string, True)
    return Content(True, prefers_parts, spelling, opening == asking(question, image))


def _with_own_media(content: Content, engine: Engine, spellings: Mapping[str, str]) -> Content:
    def writes(kind: str) -> bool:
        question = {"role": "user", "content": [{"type": kind}, text_part(QUESTION)]}
        return engine.attempt([question], True).count(spellings[kind]) == 1

    own = {kind: spellings[kind] for kind in spellings if content.takes_parts and writes(kind)}
    if "image" not in own:
        return content
    return content._replace(image=own["image"], prefers_parts=True, own=own)


def _image_spelling(with_image: str, without: str) -> str | None:
    tags = Counter(_TAG.findall(with_image)) - Counter(_TAG.findall(without))
    if _IMAGE in tags:
        return _IMAGE
    runs = re.findall(f"(?:{'|'.join(map(re.escape, tags))})+", with_image) if tags else []
    return runs[0] if len(runs) == 1 else None


def _systems(engine: Engine, content: Content) -> Systems:
    system = content.message("system", SYSTEM)
    rounds = content.chat(QUESTION, ANSWER, NEXT_QUESTION, NEXT_ANSWER)
    first = engine.attempt([system, *rounds[:2]])
    later = engine.attempt([*rounds[:2], system, *rounds[2:]])
    before, found, after = first.partition(SYSTEM)
    pattern = f"{re.escape(before)}(.+){re.escape(after)}"
    default = found and re.fullmatch(pattern, engine.attempt(rounds[:2]), re.DOTALL)
    return Systems(
        first=bool(found),
        rejected=not first,
        later=SYSTEM in later.partition(ANSWER)[2] and NEXT_ANSWER in later,
        default=default[1] if default else "",
    )


def _thoughts(engine: Engine, content: Content) -> Thoughts | None:
    def answered(text: str, switch: dict[str, bool], **fields: str) -> str:
        messages = [*content.chat(QUESTION), content.message("assistant", text, **fields)]
        return engine.attempt(messages, False, **switch).partition(QUESTION)[2]

    for switch in _THINKING_SWITCHES:
        inline = answered(inline_thought(THOUGHT) + ANSWER, switch)
        reads_inline = THOUGHT in inline and inline.count(CLOSE) <= 1
        for key in _THOUGHT_KEYS:
            if THOUGHT in answered(ANSWER, switch, **{key: THOUGHT}):
                return Thoughts(key, switch, reads_inline)
    if OPEN not in engine.source and CLOSE not in engine.source:
        return None
    inline = answered(inline_thought(THOUGHT) + ANSWER, {})
    if THOUGHT in inline:
        return Thoughts(None, {}) if inline.count(CLOSE) == 1 else None
    # Where the template writes a tag of its own before the answer, a thought has no place.
    return None if OPEN in inline or CLOSE in inline else Thoughts(None, {}, stripped=True)


def _thoughts_of_calls(engine: Engine, content: Content, calls: Calls | None) -> Thoughts | None:
    """Find the field of a template that writes a thought only before a call."""
    if calls is None:
        return None
    question, call, *_ = calls.probe(content)
    for key in _THOUGHT_KEYS:
        if THOUGHT in engine.attempt([question, call | {key: THOUGHT}]):
            return Thoughts(key, {})
    return None


def _calls(engine: Engine, content: Content) -> Calls | None:
    for needs_ids, as_text, empty in product((False, True), (False, True), ("", None)):
        calls = Calls(as_text, empty, needs_ids)
        text = engine.attempt(calls.probe(content), tools=_TOOLS)
        if all(marker in text for marker in (TOOL, ARGUMENT, RESULT, ANSWER)):
            return calls
    return None
