"""Render a chat, and find each answer in the text.

A chat is rendered twice: as it is, which gives the text, and with a mark after each of its texts,
which shows where the template put them and which it left out.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from nemo_mm.data.conversation import PLACEHOLDERS
from nemo_mm.data.text.jinja import sentinels
from nemo_mm.data.text.jinja.boundaries import Endings, Header, agreed_length, find_header
from nemo_mm.data.text.jinja.engine import Engine, TemplateError
from nemo_mm.data.text.jinja.messages import Chat, Field, MessageWriter, Style
from nemo_mm.data.text.render import PLACEHOLDER
from nemo_mm.data.text.templates import EOS
from nemo_mm.utils.console import counted

_ESSENTIAL = ("question", "result", "call", "answer")
_QUOTED = ("result", "call")  # templates may write these as JSON, with escapes
_CONTEXT = 24  # characters that identify a place in a text


class Answer(NamedTuple):
    """Holds the span of the text that the model generates."""

    start: int
    end: int
    added_end: str
    """The token that ends the answer, if the template writes none."""
    unused_prompt: str
    """The end of the generation prompt that the text does not hold before this answer."""


class Layout(NamedTuple):
    text: str
    """The template's text, with the record's protected tokens still escaped."""
    answers: list[Answer]
    dropped: list[Field]
    """The texts that the template left out."""
    displaced: list[Field]
    """The texts of answers that it wrote outside of their turn."""
    edited: list[Field]
    """The texts of which it changed or removed more than white space."""


@dataclass(frozen=True, eq=False)
class Dialect:
    """Holds all that is known about one template."""

    engine: Engine
    style: Style
    endings: Endings

    def text(self, writer: MessageWriter, is_prompt: bool) -> str:
        """Render a chat, with a placeholder for each media item."""
        text = self.engine.render(writer.messages(), is_prompt, **writer.variables())
        if not writer.placeholders:
            return text
        content = self.style.traits.content
        for kind, spelling in (content.own or {"image": content.image or ""}).items():
            text = text.replace(spelling, PLACEHOLDERS[kind]) if spelling else text
        stretches = PLACEHOLDER.split(text.replace(sentinels.MEDIA, PLACEHOLDERS["image"]))
        if (count := len(stretches) // 2) != len(writer.placeholders):
            raise TemplateError(
                f"the chat template writes {count} of "
                f"{counted(len(writer.placeholders), 'media item')}"
            )
        if not content.own or sorted(stretches[1::2]) != sorted(writer.placeholders):
            stretches[1::2] = writer.placeholders  # else it may have put images before videos
        return "".join(stretches)


@lru_cache(maxsize=8)  # fitting a record and tokenising it ask for the same layouts
def lay_out(dialect: Dialect, chat: Chat) -> Layout:
    is_prompt = len(chat.messages) % 2 == 1
    text = dialect.text(MessageWriter(dialect.style, chat), is_prompt)
    writer = MessageWriter(dialect.style, chat, marks=True)
    unmarked, positions = sentinels.take_marks(dialect.text(writer, is_prompt))
    edited = [
        writer.fields[number]
        for number, position in positions.items()
        if _is_edited(writer.fields[number], writer.texts[number].strip(), unmarked, position)
    ]
    if unmarked != text:
        positions = _carry_over(positions, unmarked, text)
    dropped = [field for number, field in enumerate(writer.fields) if number not in positions]
    if lost := next((field for field in dropped if field.kind in _ESSENTIAL), None):
        raise TemplateError(f"the chat template leaves out a {lost.kind} of message {lost.message}")
    placed = [(writer.fields[number], position) for number, position in positions.items()]
    ends = {field.message: position for field, position in placed if field.kind in _ESSENTIAL}
    first_ends = {field.message: position for field, position in reversed(placed)}
    answers = _AnswerFinder(dialect, chat, text, ends, first_ends).find_all()
    displaced = [
        field
        for field, position in placed
        if field.message % 2
        and not (span := answers[field.message // 2]).start <= position <= span.end
    ]
    return Layout(text, answers, dropped, displaced, edited)


def _is_edited(field: Field, given: str, text: str, end: int) -> bool:
    """Return whether any word of a field is missing before its mark."""
    if text.endswith(given, 0, end) or field.kind in _QUOTED:
        return False
    return not all(word in text for word in given.split())


def _carry_over(positions: dict[int, int], unmarked: str, text: str) -> dict[int, int]:
    """Find the marks' places in `text`, for a template that reacts to how a message ends."""
    found, before, cursor = {}, 0, 0
    for number, position in positions.items():
        context = unmarked[max(before, position - _CONTEXT) : position]
        if (start := text.find(context, cursor)) < 0:
            raise TemplateError("the chat template rewrites a message, so its end cannot be found")
        before, cursor = position, start + len(context)
        found[number] = cursor
    return found


@dataclass(frozen=True)
class _AnswerFinder:
    dialect: Dialect
    chat: Chat
    text: str
    ends: dict[int, int]
    """For each message that is not blank, where its last text ends."""
    first_ends: dict[int, int]
    """Where its first text ends, which may be a system text before it."""

    def find_all(self) -> list[Answer]:
        answers: list[Answer] = []
        for at in range(1, len(self.chat.messages), 2):
            earliest = answers[-1].end if answers else 0
            start, unused_prompt = self._start(at, earliest)
            answers.append(Answer(start, *self._end(at, start), unused_prompt))
        return answers

    def _header(self, at: int) -> Header:
        style = self.dialect.style
        follows_result = self.chat.messages[at - 1].role == "observation" and bool(style.calls)
        return find_header(self.dialect.engine, style.traits, follows_result, self.chat.variables)

    def _start(self, at: int, earliest: int) -> tuple[int, str]:
        """Return where the generation prompt ends, and what the text lacks of it."""
        header, latest = self._header(at), self.ends.get(at, len(self.text))
        after_question = max(earliest, self.ends.get(at - 1, 0))
        prompt, constant = header.prompt.lstrip(), header.constant.lstrip()
        opening = self.text.find(constant, after_question, latest) if constant else -1
        if opening < 0:  # this header is not the usual one, so the real prompt is needed
            asked = self.chat._replace(messages=self.chat.messages[:at])
            opening, prompt = 0, self.dialect.text(MessageWriter(self.dialect.style, asked), True)
        length = agreed_length(prompt, self.text[opening : opening + len(prompt)])
        if not after_question <= opening + length <= latest:
            raise TemplateError(f"the chat template's prompt for message {at} is not in its text")
        return opening + length, prompt[length:]

    def _end(self, at: int, start: int) -> tuple[int, str]:
        """Return where the turn ends, and the token to add there."""
        message, endings = self.chat.messages[at], self.dialect.endings
        is_call = message.role == "function" and self.dialect.style.calls
        ending = endings.call if is_call else endings.answer
        is_last = at + 1 == len(self.chat.messages)
        after_text = self.ends.get(at, start)
        latest = self.ends.get(at + 1, len(self.text))
        if not is_last and self.chat.messages[at + 1].system:
            latest = self.first_ends.get(at + 1, latest)
        # A call that no result follows may end as an answer does.
        tokens = [ending.last, ending.earlier] if is_last else [*ending, *endings.answer]
        for token in filter(None, tokens):
            if (position := self.text.find(token, after_text, latest)) >= 0:
                return position + len(token), ""
        if is_call and is_last:
            return len(self.text.rstrip()), ending.earlier or EOS
        # Where the token that opens the next turn ends this one, it differs from role to role.
        opener = self.dialect.style.protected.search(self.text, after_text, latest)
        if opener and ending.earlier:
            return opener.end(), ""
        if is_call:
            raise TemplateError(f"the chat template ends the call in message {at} with no token")
        if is_last and ending.earlier:
            return len(self.text.rstrip()), ending.earlier
        return after_text + self._kept_space(message.content, after_text), EOS

    def _kept_space(self, content: str, position: int) -> int:
        """Return the length of the white space that ends an answer, unless it was trimmed."""
        space = content[len(content.rstrip()) :]
        return len(space) if self.text.startswith(space, position) else 0
