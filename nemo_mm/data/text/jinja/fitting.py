"""Fit conversations to a Jinja template, and count all that it changes or leaves out."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from nemo_mm.data.conversation import ANSWERING_ROLES, PLACEHOLDERS, Conversation, Message
from nemo_mm.data.read_stats import ReadStats
from nemo_mm.data.text import losses
from nemo_mm.data.text.jinja.engine import TemplateError
from nemo_mm.data.text.jinja.layout import Dialect, Layout
from nemo_mm.data.text.jinja.messages import Chat, Field, MessageWriter
from nemo_mm.data.text.jinja.renderer import JinjaRenderer, uses_tools
from nemo_mm.data.text.jinja.traits import Thoughts
from nemo_mm.data.text.render import all_messages, pair_sides
from nemo_mm.data.text.thoughts import has_thought
from nemo_mm.errors import DataError

_REASONING = ("thought", "text beside a call")
_SPLIT = (
    "split a record into one sample for each thought, as the template drops earlier thoughts "
    "from the prompt"
)


@dataclass
class Fitter:
    renderer: JinjaRenderer
    splits: bool
    """Whether earlier answers are trained, so that they may need samples of their own."""
    rare_tokens: list[str]
    """The protected tokens that the template writes in no plain chat, such as those of tools."""

    def __post_init__(self) -> None:
        self._prompt_advice: dict[str, str] = {}
        self._rare = re.compile("|".join(map(re.escape, self.rare_tokens)))

    def adapt(self, conversation: Conversation, stats: ReadStats) -> list[Conversation]:
        is_single = len(conversation.response) == 1
        pieces = list(self._split(conversation)) if is_single and self.splits else [conversation]
        if len(pieces) > 1:
            stats.repairs[_SPLIT] += 1
            stats.corrections["thoughts that the template drops get samples of their own"] += 1
        for piece in pieces:
            for side in pair_sides(piece):
                chat = self.renderer.chat(piece, [*piece.prompt, *side])
                first_trained = 0 if is_single and self.splits else len(piece.prompt)
                self._count_losses(chat, self.renderer.layout(chat), first_trained, stats)
        self._count_record(conversation, stats)
        return pieces

    def _split(self, conversation: Conversation) -> Iterator[Conversation]:
        """Yield samples in which each trained answer still has its thought."""
        messages = [*conversation.prompt, *conversation.response]

        def dropped(last: int) -> list[Field]:
            chat = self.renderer.chat(conversation, messages[: last + 1])
            return self.renderer.layout(chat).dropped

        first, final = 1, len(messages) - 1
        for field in dropped(final):
            last = field.message
            if field.kind not in _REASONING or not first <= last < final:
                continue
            if not messages[last].trained or field in dropped(last):
                continue
            while field not in dropped(last + 2):  # a thought may last through calls of tools
                last += 2
            yield _section(conversation, messages, first, last)
            first = last + 2
        if first == 1:
            yield conversation
        elif any(answer.trained for answer in messages[first::2]):
            yield _section(conversation, messages, first, final)

    def _count_losses(
        self, chat: Chat, layout: Layout, first_trained: int, stats: ReadStats
    ) -> None:
        def is_trained(field: Field) -> bool:
            return field.message >= first_trained and chat.messages[field.message].trained

        for field in layout.dropped:
            if field.kind not in _REASONING or is_trained(field):
                losses.count_dropped(field.kind, stats)
        for field in filter(is_trained, layout.displaced):
            stats.warnings[
                f"The chat template moves a {field.kind} out of its turn. To train it there, set "
                "model.data.tool_format=default."
            ] += 1
        for field in layout.edited:
            stats.warnings[
                f"The chat template changes or removes words of some {field.kind}s. "
                "`nemo-mm data show` has the result."
            ] += 1
        if unused := layout.answers[-1].unused_prompt.strip(" "):
            if unused not in self._prompt_advice:
                self._prompt_advice[unused] = self._advise_on_prompt(chat)
            advice = self._prompt_advice[unused]
            stats.warnings[
                f"The chat template's generation prompt ends with {unused[-40:]!r}, which it does "
                f"not write before some answers. To generate as trained, {advice}."
            ] += 1

    def _advise_on_prompt(self, chat: Chat) -> str:
        """Return a change that makes the generation prompt a prefix of this chat's text."""
        for value in (False, True):
            variables = json.dumps(json.loads(chat.variables) | {"enable_thinking": value})
            with suppress(DataError):
                layout = self.renderer.layout(chat._replace(variables=variables))
                if not layout.answers[-1].unused_prompt.strip(" "):
                    return (
                        f"set model.data.chat_template_kwargs.enable_thinking={json.dumps(value)}"
                    )
        has_thoughts = self.renderer.dialect.style.traits.thoughts is not None
        if has_thoughts and not has_thought(chat.messages[-1]):
            return "give every answer a thought"
        return "name a copy of the template without it in model.data.conv_template=FILE.jinja"

    def _count_record(self, conversation: Conversation, stats: ReadStats) -> None:
        style = self.renderer.dialect.style
        traits, sides = style.traits, pair_sides(conversation)
        chat = self.renderer.chat(conversation, all_messages(conversation))
        losses.count_thoughts(chat.messages, bool(traits.thoughts), style.keeps_thoughts, stats)
        if traits.thoughts and style.keeps_thoughts:
            _count_rescued_thoughts(traits.thoughts, conversation, stats)
        if not traits.systems.later:
            losses.count_joined_systems(chat.messages[1:], stats)
        if not traits.systems.first and chat.system:
            stats.repairs["joined the system text to the first question"] += 1
            stats.corrections["a system text that the template drops joins the question"] += 1
        if switch := self.renderer.thinking_switch(conversation):
            stats.warnings[
                f"The chat template writes thoughts only with {min(switch)}, so records with "
                "thoughts get it. To generate with it, set it in model.data.chat_template_kwargs."
            ] += 1
        if uses_tools(chat) and style.own_tools:
            self._count_tools(chat, stats)
        if sides:
            self._count_corrections(conversation, [*conversation.prompt, *sides[0]], stats)

    def _count_tools(self, chat: Chat, stats: ReadStats) -> None:
        style = self.renderer.dialect.style
        if not style.passes_tools:
            stats.repairs["wrote tools out as text, as the template knows none"] += 1
        elif chat.tools and not style.traits.lists_tools:
            losses.count_dropped("list of tools", stats)
        elif not style.calls and any(message.role == "function" for message in chat.messages):
            stats.warnings[
                "The chat template lists tools, but does not write both calls and results. They "
                f"are written as by model.data.tool_format={style.tool_format}."
            ] += 1

    def _count_corrections(
        self, conversation: Conversation, messages: list[Message], stats: ReadStats
    ) -> None:
        """Count where runs that derived a pattern from the template read the record otherwise."""
        dialect, chat = self.renderer.dialect, self.renderer.chat(conversation, messages)
        if not dialect.endings.is_first_token:
            stats.corrections["answers end as the chat template ends them"] += 1
        if self.rare_tokens and any(self._rare.search(message.content) for message in messages):
            stats.corrections["all of the chat template's tokens stay text in a message"] += 1
        if not dialect.style.calls:
            losses.count_written_results(messages, dialect.style.tool_format, stats)
        has_own_tools = uses_tools(chat) and dialect.style.passes_tools
        if has_own_tools and self._differs(self._writing_tools_out, chat, chat):
            stats.corrections["tools are written as the chat template writes them"] += 1
        if dialect.style.traits.content.takes_parts and any(len(m.parts) > 1 for m in messages):
            joined = chat._replace(messages=tuple(m._replace(parts=()) for m in messages))
            if self._differs(dialect, joined, chat):
                stats.corrections["the chat template joins content parts itself"] += 1
        has_variables = bool(conversation.template_kwargs)
        if has_variables and self._differs(dialect, chat._replace(variables="{}"), chat):
            stats.corrections["a record's variables reach the chat template"] += 1

    @cached_property
    def _writing_tools_out(self) -> Dialect:
        dialect = self.renderer.dialect
        return replace(dialect, style=replace(dialect.style, own_tools=False))

    def _differs(self, dialect: Dialect, before: Chat, now: Chat) -> bool:
        try:
            text = dialect.text(MessageWriter(dialect.style, before), is_prompt=False)
        except TemplateError:  # such a record was refused, and is new to the data
            return True
        return text != self.renderer.layout(now).text


def _count_rescued_thoughts(way: Thoughts, conversation: Conversation, stats: ReadStats) -> None:
    """Count the thoughts that are trained only since the template did not get them as they were."""
    if way.stripped and any(map(has_thought, conversation.response)):
        stats.repairs["kept the last answer's thought, which the template removes"] += 1
        stats.corrections["the last answer keeps the thought that the template removes"] += 1
    answers = (m for m in all_messages(conversation) if m.role in ANSWERING_ROLES)
    if not way.reads_inline and any(has_thought(m._replace(thought="")) for m in answers):
        stats.repairs["moved a thought between <think> tags to the template's own field"] += 1
        stats.corrections["thoughts between tags are written as the chat template writes them"] += 1


def _section(
    conversation: Conversation, messages: list[Message], first: int, last: int
) -> Conversation:
    """Return the conversation up to the message `last`, trained from the message `first` on."""
    *prompt, answer = (
        message._replace(trained=False) if at % 2 and at < first else message
        for at, message in enumerate(messages[: last + 1])
    )
    counts = {
        kind: sum(question.content.count(placeholder) for question in prompt[::2])
        for kind, placeholder in PLACEHOLDERS.items()
    }
    return replace(
        conversation,
        prompt=prompt,
        response=[answer],
        images=conversation.images[: counts["image"]],
        videos=conversation.videos[: counts["video"]],
        audios=conversation.audios[: counts["audio"]],
    )
