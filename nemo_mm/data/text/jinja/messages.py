"""Write a conversation as the messages that a template reads, with the record's text escaped."""

import json
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from nemo_mm.data.conversation import Message, ToolResult
from nemo_mm.data.text.jinja import sentinels
from nemo_mm.data.text.jinja.engine import ChatMessage
from nemo_mm.data.text.jinja.traits import Calls, Traits, call_id, text_part
from nemo_mm.data.text.render import PLACEHOLDER, media_in_front, split_parts
from nemo_mm.data.text.thoughts import CLOSE, inline_thought, split_thought
from nemo_mm.data.text.tools import (
    TOOL_FORMATS,
    read_calls,
    read_schemas,
    split_calls,
    with_tools,
    wrapped,
    write_answer,
    write_results,
)

# Templates find a thought by its closing tag. The opening one must stay, to match the prompt's.
_THOUGHT_END = re.compile(CLOSE)


class Chat(NamedTuple):
    """Holds all that a record gives to the template."""

    messages: tuple[Message, ...]
    """Questions and answers in turn. If a question is last, the generation prompt follows."""
    system: str
    tools: str
    variables: str
    """The template's variables as JSON, so that a chat can be the key of a cache."""


class Field(NamedTuple):
    """Names one text of a chat, which the template should write."""

    message: int
    kind: str
    """`system text`, `question`, `result`, `thought`, `text beside a call`, `call` or `answer`."""


@dataclass(frozen=True, eq=False)
class Style:
    """Says how chats are handed to one template."""

    traits: Traits
    protected: re.Pattern[str]
    """Finds the tokens and placeholders that stay text when a record holds them."""
    tool_format: str
    own_tools: bool
    """False writes tools out in `tool_format`, even if the template has a way of its own."""
    keeps_thoughts: bool
    sep_image_conv_front: bool

    @property
    def calls(self) -> Calls | None:
        return self.traits.calls if self.own_tools else None

    @property
    def passes_tools(self) -> bool:
        return self.own_tools and (self.traits.lists_tools or self.traits.calls is not None)


class MessageWriter:
    """Writes one chat. With `marks`, each text ends in a mark: its index in `fields`."""

    def __init__(self, style: Style, chat: Chat, marks: bool = False) -> None:
        self._style, self._chat, self._marks = style, chat, marks
        self._content = style.traits.content
        self._open_calls: list[dict[str, Any]] = []
        self._call_count = 0
        self.fields: list[Field] = []
        self.texts: list[str] = []
        """The text of each field, without its media."""
        self.placeholders: list[str] = []
        """The placeholders of the media, in order."""

    def variables(self) -> dict[str, Any]:
        variables = json.loads(self._chat.variables)
        if self._chat.tools and self._style.passes_tools:
            variables["tools"] = wrapped(read_schemas(self._chat.tools)) or None
        return self._escaped(variables)

    def messages(self) -> list[ChatMessage]:
        written = []
        for at, message in enumerate(self._chat.messages):
            written += [self._answer(at, message)] if at % 2 else self._question(at, message)
        return written

    def _system_text(self, at: int, message: Message) -> tuple[str, bool]:
        """Return the system text before a question, and whether it is a message of its own."""
        style, chat, systems = self._style, self._chat, self._style.traits.systems
        if at:
            return message.system, systems.later
        text = "\n\n".join(filter(None, [chat.system, message.system]))
        stands_alone = systems.first or (systems.rejected and bool(text))
        if chat.tools and not style.passes_tools:
            text = with_tools(text or systems.default, chat.tools, TOOL_FORMATS[style.tool_format])
        return text, stands_alone

    def _question(self, at: int, message: Message) -> list[ChatMessage]:
        system, stands_alone = self._system_text(at, message)
        system = system and self._marked(self._escaped(system), at, "system text")
        opening = [self._content.message("system", system)] if system and stands_alone else []
        lead = f"{system}\n\n" if system and not stands_alone else ""
        if message.role == "observation" and self._style.calls:
            first, *others = message.results or [ToolResult(message.content)]
            opening.append(self._result(at, first, lead))
            return [*opening, *(self._result(at, result, "") for result in others)]
        text, parts = message.content, message.parts
        if message.role == "observation":
            text, parts = write_results(message, TOOL_FORMATS[self._style.tool_format]), ()
        if self._style.sep_image_conv_front and not at and PLACEHOLDER.search(text):
            text, parts = media_in_front(text), ()
        content = self._asked(Field(at, "question"), text, parts, lead)
        return [*opening, {"role": "user", "content": content}]

    def _asked(self, field: Field, text: str, parts: tuple[str, ...], lead: str) -> Any:
        """Return the content of a question or a result, after the escaped text `lead`."""
        form, placeholders = self._content, PLACEHOLDER.findall(text)
        self.placeholders += placeholders
        if form.takes_parts and parts and (form.image or not placeholders):
            split = [piece for part in parts for piece in PLACEHOLDER.split(part) if piece]
        elif form.prefers_parts and form.image:
            split = split_parts(text, form.media_first)
        else:
            stretches = PLACEHOLDER.split(text)
            stretches[::2] = map(self._escaped, stretches[::2])
            if not self._style.traits.keeps_placeholders:
                stretches[1::2] = [sentinels.MEDIA] * len(placeholders)
            text = lead + self._marked("".join(stretches), *field)
            return [text_part(text)] if form.prefers_parts else text
        return ([text_part(lead)] if lead else []) + self._parts(field, split, holds_media=True)

    def _parts(self, field: Field, parts: list[str], holds_media: bool) -> list[dict[str, str]]:
        """Return content parts. A kind that the template lacks takes the place of an image."""
        written, before = [], ""
        for part in parts:
            if holds_media and PLACEHOLDER.fullmatch(part):
                written.append({"type": part[1:-1] if part[1:-1] in self._content.own else "image"})
                continue
            text = self._escaped(part)
            if before and self._style.protected.search(before + text.lstrip()):
                # The template would join the halves of a protected token.
                text = sentinels.escape_matches(text, re.compile(r"(?<!\S)\D"))
            before += text.strip()
            written.append(text_part(self._marked(text, *field)))
        return written

    def _result(self, at: int, result: ToolResult, lead: str) -> ChatMessage:
        name, identifier = self._escaped([result.name, result.call_id])
        if self._style.calls and self._style.calls.needs_ids and self._open_calls:
            matching = (call for call in self._open_calls if call["id"] == identifier)
            call = next(matching, self._open_calls[0])
            self._open_calls.remove(call)
            name, identifier = name or call["name"], identifier or call["id"]
        content = self._asked(Field(at, "result"), result.content, (), lead)
        named = {"name": name, "tool_call_id": identifier}
        return {"role": "tool", "content": content} | {k: v for k, v in named.items() if v}

    def _answer(self, at: int, message: Message) -> ChatMessage:
        calls = self._style.calls if message.role == "function" else None
        if calls:
            text, kind = split_calls(message)[0], "text beside a call"
        else:
            text, kind = write_answer(message, TOOL_FORMATS[self._style.tool_format]), "answer"
        inline, fields, rest = self._thought(at, message.thought, text)
        written: ChatMessage = {"role": "assistant", **fields}
        is_whole = not inline and rest == message.content
        if is_whole and len(message.parts) > 1 and self._content.takes_parts:
            written["content"] = self._parts(Field(at, kind), [*message.parts], holds_media=False)
        elif calls and not inline and not rest:
            written["content"] = calls.empty_content
        else:
            text = inline + self._marked(self._escaped(rest), at, kind)
            written = self._content.message("assistant", text, **fields)
        if calls:
            written["tool_calls"] = self._calls(at, split_calls(message)[1], calls)
        return written

    def _thought(self, at: int, thought: str, text: str) -> tuple[str, dict[str, str], str]:
        """Return the thought as the start of the content or as a field, and the text after it."""
        way = self._style.traits.thoughts
        opening, inner, closing, rest = split_thought(text)
        if way is None:  # the thought is marked all the same, as the template may remove it
            return opening + self._marked(self._escaped(inner), at, "thought") + closing, {}, rest
        if not self._style.keeps_thoughts:
            return "", {}, rest
        if thought or (inner.strip() and not way.reads_inline):
            inner = "\n".join(filter(None, [thought, inner.strip()]))
            inner = self._marked(self._escaped(inner), at, "thought")
            if way.key:
                return "", {way.key: inner}, rest
            inline = inline_thought(inner)
        else:
            inline = opening + self._marked(self._escaped(inner), at, "thought") + closing
        if way.stripped and at + 1 == len(self._chat.messages):
            inline = sentinels.escape_matches(inline, _THOUGHT_END)  # so that the thought stays
        return inline, {}, rest

    def _calls(self, at: int, text: str, way: Calls) -> list[dict[str, Any]]:
        written, self._open_calls = [], self._escaped(read_calls(text))
        for call in self._open_calls:
            self._call_count += 1
            if way.needs_ids and not call["id"]:
                call["id"] = call_id(self._call_count)
            arguments = call["arguments"]
            if way.arguments_as_text:
                arguments = json.dumps(arguments, ensure_ascii=False)
            function = {"name": self._marked(call["name"], at, "call"), "arguments": arguments}
            identified = {"id": call["id"]} if call["id"] else {}
            written.append({"type": "function", "function": function, **identified})
        return written

    def _escaped(self, value: Any) -> Any:
        return sentinels.escape_matches(value, self._style.protected)

    def _marked(self, text: str, at: int, kind: str) -> str:
        if not self._marks or not text.strip():
            return text
        self.fields.append(Field(at, kind))
        self.texts.append(PLACEHOLDER.sub(" ", text.replace(sentinels.MEDIA, " ")))
        return sentinels.mark(text, len(self.fields) - 1)
