"""Render conversations, marking what is trained on the way, so nothing is searched for later."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from nemo_mm.data.conversation import PLACEHOLDERS, Conversation, Message
from nemo_mm.data.text.templates import CONTENT, RAW, Template
from nemo_mm.data.text.tools import TOOL_FORMATS, read_calls, read_schemas
from nemo_mm.errors import DataError

_PLACEHOLDER = re.compile(f"({'|'.join(PLACEHOLDERS.values())})")
_PART = re.compile(f"\n?{_PLACEHOLDER.pattern}\n?")
_IMAGE = PLACEHOLDERS["image"]
_THOUGHT = re.compile(r"<think>.*?</think>\n*", re.DOTALL)
EMPTY_THOUGHT = "<think>\n\n</think>\n\n"


class Piece(NamedTuple):
    text: str
    typed: bool = False
    """Whether the text is from a record, not the template. Protected tokens in it stay text."""
    holds_media: bool = False
    """Whether placeholders in the text stand for media items."""
    media_index: int | None = None
    """For a token of a media block, the index of its media item. `text` is then that one token."""
    repeat: int = 1
    overwritten: bool = False
    """Whether media features take the place of its embeddings."""


class Turn(NamedTuple):
    source: list[Piece]
    target: list[Piece]


def text_of(turns: list[Turn]) -> str:
    return "".join(piece.text * piece.repeat for turn in turns for side in turn for piece in side)


@dataclass(frozen=True)
class Renderer:
    template: Template
    tool_format: str | None = None
    enable_thinking: bool | None = True
    sep_image_conv_front: bool = False

    def render(self, conversation: Conversation) -> list[Turn]:
        """Render every round of a conversation with one last answer."""
        if conversation.raw:
            return self._render_raw(conversation)
        turns = self._rounds(conversation, conversation.response[0], train_history=True)
        return [*turns, Turn([Piece(self.template.end)], [])] if self.template.end else turns

    def render_prompt(self, conversation: Conversation, label: str | None = None) -> list[Turn]:
        """Render the text that a model continues, which is a prefix of the training text."""
        if self.template.layout == "document":
            return self._render_raw(replace(conversation, response=[]))
        # Only a thought that every answer gets belongs in the prompt.
        renderer = replace(self, enable_thinking=self.enable_thinking is not False)
        *turns, last = renderer._rounds(conversation, Message("assistant", "", label), True)
        return [*turns, Turn(last.source, [])]

    def render_pair(self, conversation: Conversation) -> tuple[list[Turn], list[list[Piece]]]:
        """Render the shared prompt, and the chosen and the rejected answer."""
        renderer = self
        if self.enable_thinking is None and any(
            "<think>" in a.content for a in conversation.response
        ):
            renderer = replace(self, enable_thinking=True)  # both sides need the same prompt
        sides = [
            self._render_raw(replace(conversation, response=[answer]))
            if conversation.raw
            else renderer._rounds(conversation, answer, train_history=False)
            for answer in conversation.response
        ]
        *history, last = sides[0]
        return [*history, Turn(last.source, [])], [side[-1].target for side in sides]

    def chat_messages(self, conversation: Conversation) -> list[dict[str, Any]]:
        """Return the conversation with its tools written out, as `apply_chat_template` takes it."""
        system = self._system_text(conversation)
        messages = [("system", [system])] if system else []
        for position, message in enumerate([*conversation.prompt, *conversation.response[:1]]):
            if position % 2:
                messages.append(("assistant", [self._answer_text(message)]))
            else:
                messages.append(("user", self._parts(self._question(message, position)[1])))
        if self.template.image is None:
            return [{"role": role, "content": text} for role, (text,) in messages]
        return [
            {"role": role, "content": list(map(content_part, parts))} for role, parts in messages
        ]

    def _parts(self, question: str) -> list[str]:
        if self.template.image is None:
            return [question]
        parts = _PART.split(question)
        if self.template.media_first:
            return [*parts[1::2], " ".join(filter(None, parts[::2]))]
        return [part for part in parts if part] or [""]

    def _ask(self, before: list[Piece], pattern: str, question: str) -> list[Piece]:
        parts, spelling = self._parts(question), self.template.image or _IMAGE
        text = "".join(
            spelling.replace(_IMAGE, p) if _PLACEHOLDER.fullmatch(p) else p for p in parts
        )
        *opening, typed, closing = [*before, *_fill(pattern, text, holds_media=True)]
        if self.template.joins_media and _PLACEHOLDER.fullmatch(parts[0]):
            *opening, last = (piece for piece in opening if piece.text)
            opening.append(last._replace(text=last.text.removesuffix(" ")))
        return [*opening, typed, closing]

    def _render_raw(self, conversation: Conversation) -> list[Turn]:
        source = [Piece(m.content, True, True) for m in conversation.prompt]
        pattern = CONTENT if self.template.layout == "document" else RAW.answer
        is_document = not source and bool(conversation.media())
        target = [_fill(pattern, answer.content, is_document) for answer in conversation.response]
        return [Turn(source, target[0] if target else [])]

    def _rounds(self, conversation: Conversation, last: Message, train_history: bool) -> list[Turn]:
        template, messages = self.template, [*conversation.prompt, last]
        self._check_layout(conversation)
        turns, source = [], self._opening(conversation)
        for position in range(0, len(messages), 2):
            answer = messages[position + 1]
            is_last = position + 2 == len(messages)
            source = self._ask(source, *self._question(messages[position], position))
            if template.label and (label := answer.label or template.default_label):
                source += _fill(template.label, label)
            thought, text = self._think(self._answer_text(answer), train_history or is_last)
            target = _fill(template.answer, text)
            turns.append(Turn([*source, Piece(thought)], target))
            source = []
            if not is_last:
                (target if template.trains_separator else source).append(Piece(template.separator))
        return turns

    def _check_layout(self, conversation: Conversation) -> None:
        name, layout = self.template.name, self.template.layout
        if layout == "document":
            raise DataError(f"the template {name} takes one text, not a conversation")
        if layout == "caption" and (len(conversation.prompt) > 1 or conversation.tools):
            raise DataError(
                f"the template {name} takes one question and one answer, without tools; "
                "choose another model.data.conv_template"
            )

    def _system_text(self, conversation: Conversation) -> str:
        system = conversation.system or self.template.default_system
        if conversation.tools and (schemas := read_schemas(conversation.tools)):
            tools = TOOL_FORMATS[self._tool_format].describe(schemas)
            return f"{system.rstrip()}\n\n{tools}".lstrip()
        return system

    def _opening(self, conversation: Conversation) -> list[Piece]:
        system = self._system_text(conversation)
        if system and self.template.system:
            return _fill(self.template.system, system.strip() if self._strips_all else system)
        return [Piece(self.template.start)]

    @property
    def _strips_all(self) -> bool:
        return self.template.strips_questions and self.template.strips_answers

    @property
    def _tool_format(self) -> str:
        return self.tool_format or self.template.tool_format

    def _question(self, message: Message, position: int) -> tuple[str, str]:
        """Return the pattern for a question, and its content."""
        template, content = self.template, message.content
        if message.role == "observation":
            if template.observation and self._tool_format == template.tool_format:
                return template.observation, content
            content = TOOL_FORMATS[self._tool_format].write_result(content)
        placeholders = "".join(_PLACEHOLDER.findall(content))
        if placeholders and template.layout == "caption":
            content = placeholders
        elif placeholders and self.sep_image_conv_front and position == 0:
            content = f"{placeholders} USER: {_PLACEHOLDER.sub('', content).strip()}"
        pattern = (position == 0 and template.first_user) or template.user
        return pattern, content.strip() if template.strips_questions else content

    def _answer_text(self, message: Message) -> str:
        if message.role == "function":
            thought = match[0] if (match := _THOUGHT.match(message.content)) else ""
            calls = read_calls(message.content.removeprefix(thought))
            return thought + TOOL_FORMATS[self._tool_format].write_calls(calls)
        return message.content.strip() if self.template.strips_answers else message.content

    def _think(self, answer: str, keep_thoughts: bool) -> tuple[str, str]:
        """Return the untrained thought that ends the source, and the answer to train."""
        if not self.template.reasoning:
            return "", answer
        if not keep_thoughts or self.enable_thinking is False:
            return EMPTY_THOUGHT if keep_thoughts else "", _THOUGHT.sub("", answer)
        if _THOUGHT.search(answer):
            return "", answer
        return ("", EMPTY_THOUGHT + answer) if self.enable_thinking else (EMPTY_THOUGHT, answer)


def content_part(text: str) -> dict[str, str]:
    """Return a text or a placeholder as a content part. Videos and audio are written as images."""
    return {"type": "image"} if _PLACEHOLDER.fullmatch(text) else {"type": "text", "text": text}


def as_images(text: str) -> str:
    return _PLACEHOLDER.sub(_IMAGE, text)


def _fill(pattern: str, content: str, holds_media: bool = False) -> list[Piece]:
    before, _, after = pattern.partition(CONTENT)
    return [Piece(before), Piece(content, True, holds_media), Piece(after)]


def expand_media(turns: list[Turn], blocks: list[tuple[str, list[Piece]]]) -> list[Turn]:
    """Put each media item's block, given with its kind, in the place of its placeholder."""
    waiting = {
        placeholder: [block for its_kind, block in reversed(blocks) if its_kind == kind]
        for kind, placeholder in PLACEHOLDERS.items()
    }

    def expand(pieces: list[Piece]) -> Iterator[Piece]:
        for piece in pieces:
            if not piece.holds_media:
                yield piece
                continue
            for part in _PLACEHOLDER.split(piece.text):
                yield from waiting[part].pop() if waiting.get(part) else [Piece(part, typed=True)]

    return [Turn(list(expand(source)), list(expand(target))) for source, target in turns]
