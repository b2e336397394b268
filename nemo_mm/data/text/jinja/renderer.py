"""Cut the text of a Jinja template into the turns that the processor tokenises."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from nemo_mm.config.data_schema import DataConfig
from nemo_mm.data.conversation import ANSWERING_ROLES, PLACEHOLDERS, Conversation, Message
from nemo_mm.data.text.jinja import sentinels
from nemo_mm.data.text.jinja.boundaries import agreed_length, find_endings
from nemo_mm.data.text.jinja.engine import Engine, TemplateError
from nemo_mm.data.text.jinja.layout import Dialect, Layout, lay_out
from nemo_mm.data.text.jinja.messages import Chat, Style
from nemo_mm.data.text.jinja.traits import ANSWER, QUESTION, SYSTEM, Content, Traits
from nemo_mm.data.text.render import PLACEHOLDER, Piece, Turn, all_messages, pair_sides
from nemo_mm.data.text.templates import BOS, EOS, JinjaTemplate
from nemo_mm.data.text.thoughts import has_thought
from nemo_mm.errors import ConfigError, DataError

_RESERVED = {"messages", "tools", "add_generation_prompt", "prompt", "chat_template"}


def run_variables(data: DataConfig) -> dict[str, Any]:
    """Return the variables that the settings give to the template."""
    switch = {"enable_thinking": False} if data.enable_thinking is False else {}
    return switch | (data.chat_template_kwargs or {})


def markup_of(template: JinjaTemplate, pretrained: Any) -> tuple[str, str]:
    """Return a text with the tokens of a plain chat, and one with all of the template's tokens."""
    engine = Engine(template.source, pretrained.special_tokens_map)
    form = Content(False, False, None, False)
    chat = form.chat(QUESTION, ANSWER)
    plain = engine.attempt(chat) + engine.attempt([form.message("system", SYSTEM), *chat])
    # The source alone is not enough, as a template may put a token together from a role's name.
    whole = plain + engine.attempt([*chat, form.message("tool", ANSWER)]) + template.source
    probes = re.compile("|".join((SYSTEM, QUESTION, ANSWER)))  # they are none of the template's
    return probes.sub(" ", plain), probes.sub(" ", whole)


class JinjaRenderer:
    """Offers what `Renderer` does, for a template that is run rather than described."""

    def __init__(
        self,
        template: JinjaTemplate,
        data: DataConfig,
        pretrained: Any,
        protected: list[str],
        spellings: Mapping[str, str] = {},
    ) -> None:
        """`spellings` has what a published processor expands, for each kind of media."""
        self.template, self.variables = template, run_variables(data)
        if reserved := _RESERVED & self.variables.keys():
            raise ConfigError(f"model.data.chat_template_kwargs cannot set {min(reserved)}.")
        engine = Engine(template.source, pretrained.special_tokens_map | self.variables)
        try:
            traits = Traits.of(engine, spellings)
            endings = find_endings(engine, traits, _any_of(protected), pretrained.eos_token)
        except TemplateError as error:
            raise ConfigError(
                f"model.data.conv_template={template.name} is refused, as {error}; {engine.advice}."
            ) from error
        if template.default_system and not traits.systems.first:
            raise ConfigError(
                f"model.data.default_system is set, but {template.name} has no place for it."
            )
        image, self.own_media = traits.content.image, traits.content.own
        style = Style(
            traits,
            _any_of([*protected, BOS, EOS, *PLACEHOLDERS.values(), *([image] if image else [])]),
            tool_format=data.tool_format or template.tool_format,
            own_tools=data.tool_format is None,
            keeps_thoughts=data.enable_thinking is not False,
            sep_image_conv_front=data.sep_image_conv_front,
        )
        self.dialect = Dialect(engine, style, endings)
        # A processor's tokenizer puts a BOS before a text that opens with none.
        has_processor = image == PLACEHOLDERS["image"] or bool(self.own_media)
        adds_bos = has_processor and pretrained.encode("")[:1] == [pretrained.bos_token_id]
        self._bos: str | None = pretrained.bos_token if adds_bos else None
        self._unspaced = _starts_without_space(pretrained) if adds_bos else None

    def identity(self) -> list[Any]:
        style = self.dialect.style
        options = [style.tool_format, style.own_tools, style.keeps_thoughts]
        variables = json.dumps(self.dialect.engine.variables, sort_keys=True, default=str)
        template = [self.template.source, self.template.default_system]
        opening = f"{self._bos} " if self._unspaced else self._bos
        return [*template, variables, *options, style.sep_image_conv_front, opening]

    def stop_texts(self) -> list[str]:
        """Return texts whose last tokens end an answer."""
        endings = self.dialect.endings
        return [token for token in (*endings.answer, *endings.call) if token]

    def render(self, conversation: Conversation) -> list[Turn]:
        messages = [*conversation.prompt, conversation.response[0]]
        layout = self.layout(self.chat(conversation, messages))
        turns = self._opened(_turns(layout, messages[1::2]), layout)
        closing = layout.text[layout.answers[-1].end :]
        return [*turns, Turn(_pieces(closing), [])] if closing else turns

    def render_prompt(self, conversation: Conversation) -> list[Turn]:
        layout = self.layout(self.chat(conversation, conversation.prompt))
        return self._until(len(layout.text), layout, conversation.prompt[1::2])

    def render_pair(self, conversation: Conversation) -> tuple[list[Turn], list[list[Turn]]]:
        """Render the shared prompt, and the turns of the chosen and of the rejected side."""
        chats = [
            self.chat(conversation, [*conversation.prompt, *side])
            for side in pair_sides(conversation)
        ]
        layouts = list(map(self.layout, chats))
        history = conversation.prompt[1::2]
        prompts = [layout.text[: layout.answers[len(history)].start] for layout in layouts]
        shared = agreed_length(prompts[0], prompts[-1])
        if any(PLACEHOLDER.search(prompt, shared) for prompt in prompts):
            raise DataError(
                "the chat template writes the prompt's media differently for the two sides; "
                + self.dialect.engine.advice
            )
        sides = [
            _turns(layout, chat.messages[1::2], len(history), shared)
            for layout, chat in zip(layouts, chats, strict=True)
        ]
        return self._until(shared, layouts[0], history), sides

    def chat(self, conversation: Conversation, messages: Sequence[Message]) -> Chat:
        """Return some of a conversation's messages, with all else that the template gets."""
        variables = conversation.template_kwargs
        if reserved := _RESERVED & variables.keys():
            raise DataError(f"the record's variables for the template cannot set {min(reserved)}")
        variables = self.thinking_switch(conversation) | variables
        return Chat(
            tuple(messages),
            conversation.system or self.template.default_system,
            conversation.tools,
            json.dumps(variables, default=str) if variables else "{}",
        )

    def thinking_switch(self, conversation: Conversation) -> dict[str, bool]:
        """Return the variables that keep a conversation's thoughts, unless the run sets them."""
        way = self.dialect.style.traits.thoughts
        if not way or not way.switch or way.switch.keys() & self.variables.keys():
            return {}
        answers = (m for m in all_messages(conversation) if m.role in ANSWERING_ROLES)
        return way.switch if any(map(has_thought, answers)) else {}

    def layout(self, chat: Chat) -> Layout:
        try:
            return lay_out(self.dialect, chat)
        except TemplateError as error:
            advice = self.dialect.engine.advice
            if self.dialect.style.passes_tools and uses_tools(chat):
                advice = "set model.data.tool_format=default, which writes tools out as text"
            raise DataError(f"{error}; change the record, or {advice}") from error

    def _until(self, end: int, layout: Layout, answers: Sequence[Message]) -> list[Turn]:
        """Return the turns of the text before `end`, the last one without an answer."""
        count = sum(answer.end <= end for answer in layout.answers[: len(answers)])
        start = layout.answers[count - 1].end if count else 0
        last = Turn(_pieces(layout.text[start:end]), [])
        return self._opened([*_turns(layout, answers[:count]), last], layout)

    def _opened(self, turns: list[Turn], layout: Layout) -> list[Turn]:
        if self._bos and not layout.text.startswith(self._bos):
            is_spaced = self._unspaced and not layout.text.startswith(self._unspaced)
            turns[0].source.insert(0, Piece(f"{BOS} " if is_spaced else BOS))
        return turns


def _starts_without_space(pretrained: Any) -> tuple[str, ...] | None:
    """Return the beginnings of a text that get no space before them, or None if no text does.

    Llama's tokenizer gives one only to the very start. A processor adds its BOS afterwards, but
    ours stands in the text, and so the space has to as well.
    """
    bare, joined, spaced = (
        pretrained.encode(f"{start}a", add_special_tokens=False)
        for start in ("", pretrained.bos_token, f"{pretrained.bos_token} ")
    )
    if joined[1:] != bare == spaced[1:]:
        return (" ", *PLACEHOLDERS.values(), *pretrained.get_added_vocab())
    return None


def uses_tools(chat: Chat) -> bool:
    return bool(chat.tools) or any(m.role in ("function", "observation") for m in chat.messages)


def _turns(
    layout: Layout, answers: Sequence[Message], first: int = 0, position: int = 0
) -> list[Turn]:
    """Return the turns from the answer `first` on. The first source starts at `position`."""
    turns = []
    for message, span in zip(answers[first:], layout.answers[first:], strict=False):
        target = [*_pieces(layout.text[span.start : span.end]), Piece(span.added_end)]
        turn = Turn(_pieces(layout.text[position : span.start]), target)
        turns.append(turn if message.trained else turn.untrained())
        position = span.end
    return turns


def _pieces(text: str) -> list[Piece]:
    return [Piece(part, typed, not typed) for part, typed in sentinels.unescape(text)]


def _any_of(texts: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))))
