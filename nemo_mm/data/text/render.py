"""Render conversations, marking what is trained on the way, so nothing is searched for later."""

import re
from dataclasses import asdict, dataclass, replace
from functools import cache, cached_property
from itertools import chain
from typing import Any, NamedTuple

from nemo_mm.data.conversation import PLACEHOLDERS, Conversation, Message
from nemo_mm.data.read_stats import ReadStats
from nemo_mm.data.text import losses
from nemo_mm.data.text.templates import CONTENT, Template
from nemo_mm.data.text.thoughts import EMPTY_THOUGHT, OPEN, THOUGHT, inline_thought
from nemo_mm.data.text.tools import (
    TOOL_FORMATS,
    results_of,
    with_tools,
    write_answer,
    write_results,
)
from nemo_mm.errors import DataError

PLACEHOLDER = re.compile(f"({'|'.join(PLACEHOLDERS.values())})")
_PART = re.compile(f"\n?{PLACEHOLDER.pattern}\n?")
_IMAGE = PLACEHOLDERS["image"]
_TAG = re.compile("<[^<>]+>")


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
    untrained: bool = False
    """Whether it opens an answer that stays out of the loss."""


class Turn(NamedTuple):
    source: list[Piece]
    target: list[Piece]

    @property
    def is_untrained(self) -> bool:
        """Return whether the turn has an answer that stays out of the loss."""
        return bool(self.target) and self.target[0].untrained

    def untrained(self) -> "Turn":
        return Turn(self.source, [Piece("", untrained=True), *self.target]) if self.target else self


def text_of(turns: list[Turn]) -> str:
    return "".join(piece.text * piece.repeat for turn in turns for side in turn for piece in side)


@dataclass(frozen=True)
class Renderer:
    template: Template
    tool_format: str | None = None
    enable_thinking: bool | None = True
    sep_image_conv_front: bool = False

    def identity(self) -> dict[str, Any]:
        return asdict(self)

    def stop_texts(self) -> list[str]:
        """Return texts whose last tokens end an answer."""
        return [self.template.answer.partition(CONTENT)[2]]

    def adapt(self, conversation: Conversation, stats: ReadStats) -> list[Conversation]:
        """Count what the template cannot hold."""
        messages = all_messages(conversation)
        has_thoughts, are_wanted = self.template.reasoning, self.enable_thinking is not False
        losses.count_thoughts(messages, has_thoughts, are_wanted, stats)
        losses.count_written_results(messages, self._tool_format, stats)
        if not self.system_turn:
            losses.count_joined_systems(messages, stats)
        if conversation.system and not self.template.system:
            losses.count_dropped("system text", stats)
        return [conversation]

    def render(self, conversation: Conversation) -> list[Turn]:
        """Render every round of a conversation with one last answer."""
        turns = self._rounds(conversation, conversation.response[:1], train_history=True)
        return [*turns, Turn([Piece(self.template.end)], [])] if self.template.end else turns

    def render_prompt(self, conversation: Conversation, label: str | None = None) -> list[Turn]:
        """Render the text that a model continues, which is a prefix of the training text."""
        # Only a thought that every answer gets belongs in the prompt.
        renderer = replace(self, enable_thinking=self.enable_thinking is not False)
        *turns, last = renderer._rounds(conversation, [Message("assistant", "", label)], True)
        return [*turns, Turn(last.source, [])]

    def render_pair(self, conversation: Conversation) -> tuple[list[Turn], list[list[Turn]]]:
        """Render the shared prompt, and the turns of the chosen and of the rejected side."""
        renderer, sides = self, pair_sides(conversation)
        if self.enable_thinking is None and any(
            side[0].thought or OPEN in side[0].preface + side[0].content for side in sides
        ):
            renderer = replace(self, enable_thinking=True)  # both sides need the same prompt
        rounds = [renderer._rounds(conversation, side, train_history=False) for side in sides]
        at = len(conversation.prompt) // 2
        prompt = [*rounds[0][:at], Turn(rounds[0][at].source, [])]
        return prompt, [[Turn([], side[at].target), *side[at + 1 :]] for side in rounds]

    @cached_property
    def system_turn(self) -> str | None:
        """Return the pattern for a later system message, if that is a turn like a question's."""
        template = self.template
        turn = (template.system or "").removeprefix(template.start)
        is_turn = "system" in turn and template.user.startswith(turn.replace("system", "user"))
        return turn if is_turn and CONTENT in turn else None

    def _ask(self, before: list[Piece], pattern: str, question: str) -> list[Piece]:
        """Return `before`, and the three pieces of a question."""
        template = self.template
        if template.image is None:
            return [*before, *_fill(pattern, question, holds_media=True)]
        parts = split_parts(question, template.media_first) or [""]
        text = "".join(
            template.image.replace(_IMAGE, p) if PLACEHOLDER.fullmatch(p) else p for p in parts
        )
        *opening, typed, closing = [*before, *_fill(pattern, text, holds_media=True)]
        if template.joins_media and PLACEHOLDER.fullmatch(parts[0]):
            *opening, last = (piece for piece in opening if piece.text)
            opening.append(last._replace(text=last.text.removesuffix(" ")))
        return [*opening, typed, closing]

    def _rounds(
        self, conversation: Conversation, side: list[Message], train_history: bool
    ) -> list[Turn]:
        """Render the prompt and then `side`, which begins and ends with an answer."""
        template, messages = self.template, [*conversation.prompt, *side]
        self._check_layout(conversation, len(messages) // 2)
        turns, source = [], self._opening(conversation)
        for position in range(0, len(messages), 2):
            answer = messages[position + 1]
            source = self._source(source, messages[position], position)
            if template.label and (label := answer.label or template.default_label):
                source += _fill(template.label, label)
            keeps_thoughts = train_history or position + 1 >= len(conversation.prompt)
            thought, text = self._think(self._answer_text(answer), keeps_thoughts)
            if thought:
                source.append(Piece(thought))
            turn, source = Turn(source, _fill(template.answer, text)), []
            if template.separator and position + 2 < len(messages):
                after = turn.target if template.trains_separator else source
                after.append(Piece(template.separator))
            turns.append(turn if answer.trained else turn.untrained())
        return turns

    def _source(self, before: list[Piece], message: Message, position: int) -> list[Piece]:
        """Return `before`, followed by all that stands between it and the message's answer."""
        template = self.template
        if message.system and (system_turn := self.system_turn):
            before = [*before, *_fill(system_turn, message.system)]
        has_own_format = self._tool_format == template.tool_format
        if message.role == "observation" and template.observation and has_own_format:
            return self._observe(before, template.observation, message)
        pieces = self._ask(before, *self._question(message, position))
        if message.system:
            pieces[-2:-2] = self._joined_system(message)
        return pieces

    def _joined_system(self, message: Message) -> list[Piece]:
        is_joined = message.system and not self.system_turn
        return [Piece(f"{message.system}\n\n", typed=True)] if is_joined else []

    def _observe(self, before: list[Piece], pattern: str, message: Message) -> list[Piece]:
        """Write each result in its own turn. Only the last is followed by the answer's header."""
        opening, _, closing = pattern.partition(CONTENT)
        turn_token = _TAG.match(opening)
        own_closing = closing.partition(turn_token[0])[0] if turn_token else closing
        pieces = [*before, Piece(opening), *self._joined_system(message)]
        for at, result in enumerate(results_of(message)):
            pieces += [Piece(own_closing + opening if at else ""), Piece(result, True, True)]
        return [*pieces, Piece(closing)]

    def _check_layout(self, conversation: Conversation, rounds: int) -> None:
        name, layout = self.template.name, self.template.layout
        if layout == "document":
            raise DataError(f"the template {name} takes one text, not a conversation")
        if layout == "caption" and (rounds > 1 or conversation.tools):
            raise DataError(
                f"the template {name} takes one question and one answer, without tools; "
                "choose another model.data.conv_template"
            )

    def _opening(self, conversation: Conversation) -> list[Piece]:
        system = conversation.system or self.template.default_system
        system = with_tools(system, conversation.tools, TOOL_FORMATS[self._tool_format])
        if system and self.template.system:
            return _fill(self.template.system, system.strip() if self._strips_all else system)
        return [Piece(self.template.start)]

    @property
    def _strips_all(self) -> bool:
        return self.template.strips_questions and self.template.strips_answers

    @cached_property
    def _tool_format(self) -> str:
        return self.tool_format or self.template.tool_format

    def _question(self, message: Message, position: int) -> tuple[str, str]:
        """Return the pattern for a question, and its content."""
        template, content = self.template, message.content
        if message.role == "observation":
            content = write_results(message, TOOL_FORMATS[self._tool_format])
        placeholders = "".join(PLACEHOLDER.findall(content))
        if placeholders and template.layout == "caption":
            content = placeholders
        elif placeholders and self.sep_image_conv_front and position == 0:
            content = media_in_front(content)
        pattern = (position == 0 and template.first_user) or template.user
        return pattern, content.strip() if template.strips_questions else content

    def _answer_text(self, message: Message) -> str:
        text = write_answer(message, TOOL_FORMATS[self._tool_format])
        if message.thought and self.template.reasoning:
            text = inline_thought(message.thought) + text
        return text.strip() if self.template.strips_answers else text

    def _think(self, answer: str, keep_thoughts: bool) -> tuple[str, str]:
        """Return the untrained thought that ends the source, and the answer to train."""
        if not self.template.reasoning:
            return "", answer
        if not keep_thoughts or self.enable_thinking is False:
            return EMPTY_THOUGHT if keep_thoughts else "", THOUGHT.sub("", answer)
        if THOUGHT.search(answer):
            return "", answer
        return ("", EMPTY_THOUGHT + answer) if self.enable_thinking else (EMPTY_THOUGHT, answer)


def pair_sides(conversation: Conversation) -> list[list[Message]]:
    """Return, for each last answer, all messages that follow the prompt."""
    branches = conversation.branches or [list[Message]() for _ in conversation.response]
    return [[*branch, last] for branch, last in zip(branches, conversation.response, strict=False)]


def all_messages(conversation: Conversation) -> list[Message]:
    return [*conversation.prompt, *chain(*conversation.branches), *conversation.response]


def split_parts(question: str, media_first: bool) -> list[str]:
    """Split a string into content parts. Line ends beside a placeholder only part it from text."""
    parts = _PART.split(question)
    if media_first:
        return [*parts[1::2], " ".join(filter(None, parts[::2]))]
    return [part for part in parts if part]


def media_in_front(question: str) -> str:
    placeholders = "".join(PLACEHOLDER.findall(question))
    return f"{placeholders} USER: {PLACEHOLDER.sub('', question).strip()}"


def _fill(pattern: str, content: str, holds_media: bool = False) -> list[Piece]:
    before, after = _around(pattern)
    return [before, Piece(content, True, holds_media), after]


@cache
def _around(pattern: str) -> tuple[Piece, Piece]:
    before, _, after = pattern.partition(CONTENT)
    return Piece(before), Piece(after)


def expand_media(turns: list[Turn], blocks: list[tuple[str, list[Piece]]]) -> list[Turn]:
    """Put each media item's block, given with its kind, in the place of its placeholder."""
    waiting = {
        placeholder: [block for its_kind, block in reversed(blocks) if its_kind == kind]
        for kind, placeholder in PLACEHOLDERS.items()
    }

    def expand(pieces: list[Piece]) -> list[Piece]:
        expanded: list[Piece] = []
        for piece in pieces:
            if not piece.holds_media or "<" not in piece.text:
                expanded.append(piece)
                continue
            for part in PLACEHOLDER.split(piece.text):
                expanded += waiting[part].pop() if waiting.get(part) else [Piece(part, piece.typed)]
        return expanded

    return [Turn(expand(source), expand(target)) for source, target in turns]
