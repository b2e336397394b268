"""Derive a template record from the tokenizer's own Jinja template, for `conv_template=auto`."""

import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from nemo_mm.data.conversation import Conversation, Message
from nemo_mm.data.text.render import Renderer, as_images, content_part
from nemo_mm.data.text.templates import BOS, CONTENT, EOS, Template
from nemo_mm.errors import ConfigError, DataError, first_line

# Some templates print today's date, which would change the data from day to day.
_FIXED_DATE = datetime(2024, 7, 26)
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_MARKERS = ["Zq0system", "Zq1question", "Zq2answer", "Zq3question", "Zq4answer"]
# A mark in the Jinja source -> the built-in template to offer.
_LOOKALIKES = {
    "<think>": "qwen3",
    "<|im_start|>": "chatml",
    "<|start_header_id|>": "llama_3",
    "<<SYS>>": "llama_2",
    "[INST]": "mistral",
}


_TOOL_MARKS = {"<tool_call>": "qwen", "[TOOL_CALLS]": "mistral"}


def derive_template(tokenizer: Any) -> Template:
    """Render marker contents, read the text between them, and check the result."""
    if not tokenizer.chat_template:
        raise ConfigError(
            "model.data.conv_template=auto needs a tokenizer with a chat template, and this one "
            "has none. Choose a built-in one, such as model.data.conv_template=v1."
        )
    try:
        probe = _Probe(tokenizer)
        template = probe.with_bos(probe.with_media(probe.with_system(probe.from_markers())))
        for question, answer in (("Why?", "So."), (" Why?\n", "\nSo. "), ("<image>\nWhy?", "So.")):
            round_ = [Message("user", question), Message("assistant", answer)]
            for rounds in (1, 3):
                *prompt, last = round_ * rounds
                check(Renderer(template), tokenizer, Conversation(prompt=prompt, response=[last]))
    except DataError as error:
        raise ConfigError(f"model.data.conv_template=auto is refused: {error}.") from error
    return template


def check(renderer: Renderer, tokenizer: Any, conversation: Conversation) -> None:
    """Raise unless we write exactly what the tokenizer's template writes."""
    # The stand-ins are ours: an end marker that the template lacks, a BOS that a processor adds.
    pieces = (piece for turn in renderer.render(conversation) for side in turn for piece in side)
    ours = "".join(
        p.text if p.typed else p.text.removesuffix(EOS).removeprefix(BOS) for p in pieces
    )
    if as_images(ours) != as_images(_apply(tokenizer, renderer.chat_messages(conversation))):
        raise _refusal(tokenizer, "its text depends on the messages in a way that we cannot follow")


def _apply(tokenizer: Any, messages: list[dict[str, Any]], prompt: bool = False) -> str:
    try:
        return tokenizer.apply_chat_template(
            messages,
            chat_template=_TODAY.sub(_fixed_date, tokenizer.get_chat_template()),
            tokenize=False,
            add_generation_prompt=prompt,
        )
    except Exception as error:  # a template may raise anything
        raise _refusal(tokenizer, f"it fails with '{first_line(error)}'") from error


def _fixed_date(call: re.Match[str]) -> str:
    return repr(_FIXED_DATE.strftime(call[2]))


def _refusal(tokenizer: Any, cause: str) -> DataError:
    source = str(tokenizer.chat_template)
    built_in = next((name for mark, name in _LOOKALIKES.items() if mark in source), "v1")
    return DataError(
        f"the tokenizer's chat template cannot be used, as {cause}; "
        f"set model.data.conv_template={built_in}"
    )


class _Probe:
    """Renders markers. The template of a vision-language model gets them as lists of parts."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._takes_parts = tokenizer, True
        try:
            self._takes_parts = "<image>" in self._render([["<image>", _MARKERS[1]]])
        except DataError:
            self._takes_parts = False

    def _render(
        self, contents: Sequence[str | list[str]], system: str = "", prompt: bool = False
    ) -> str:
        roles = ["user", "assistant"] * len(contents)
        if system:
            roles, contents = ["system", *roles], [system, *contents]
        messages = []
        for role, content in zip(roles, contents, strict=False):
            parts = map(content_part, [content] if isinstance(content, str) else content)
            messages.append(
                {"role": role, "content": list(parts) if self._takes_parts else content}
            )
        return _apply(self._tokenizer, messages, prompt)

    def from_markers(self) -> Template:
        markers, source = _MARKERS[1:], str(self._tokenizer.chat_template)
        between = re.split("|".join(markers), self._render(markers))
        header = self._render(markers[:1], prompt=True).partition(markers[0])[2]
        if len(between) != 5 or between[1] != between[3] or not between[1].startswith(header):
            raise _refusal(self._tokenizer, "it writes earlier and later rounds differently")
        start, before_answer, after_answer, _, closing = between
        end_marker = _end_marker(after_answer, closing, self._tokenizer)
        spaced = self._render([f" {marker} " for marker in markers[:2]])
        plain = self._render(markers[:2])
        return Template(
            name="auto",
            start=start,
            first_user=CONTENT + header,
            user=after_answer.removeprefix(end_marker) + CONTENT + header,
            answer=before_answer.removeprefix(header) + CONTENT + (end_marker or EOS),
            end=closing.removeprefix(end_marker),
            strips_questions=spaced.startswith(start + markers[0]),
            strips_answers=spaced.endswith(plain.partition(markers[0])[2].removeprefix(header)),
            tool_format=next(
                (name for mark, name in _TOOL_MARKS.items() if mark in source), "default"
            ),
        )

    def with_system(self, template: Template) -> Template:
        """Add the pattern for system texts.

        A template that rejects system texts, or moves them, fails the check of such a record.
        """
        try:
            text = self._render(_MARKERS[1:3], system=_MARKERS[0])
        except DataError:
            return template
        before, marker, after = text.partition(_MARKERS[1])[0].partition(_MARKERS[0])
        if not marker:
            return template
        default = re.fullmatch(
            f"{re.escape(before)}(.+){re.escape(after)}", template.start, re.DOTALL
        )
        return replace(
            template, system=before + CONTENT + after, default_system=default[1] if default else ""
        )

    def with_media(self, template: Template) -> Template:
        if not self._takes_parts:
            return template
        opening, closing = (
            self._render([parts]) for parts in (["<image>", _MARKERS[1]], [_MARKERS[1], "<image>"])
        )
        joins = not opening.startswith(template.start)
        image = opening.partition(_MARKERS[1])[0][len(template.start) - joins :]
        return replace(template, image=image, media_first=opening == closing, joins_media=joins)

    def with_bos(self, template: Template) -> Template:
        """Add the BOS that a processor's tokenizer puts before a text that opens with none."""
        tokenizer = self._tokenizer
        adds_bos = self._takes_parts and tokenizer.encode("")[:1] == [tokenizer.bos_token_id]
        if not adds_bos or template.start.startswith(tokenizer.bos_token):
            return template
        return replace(
            template, start=BOS + template.start, system=template.system and BOS + template.system
        )


def _end_marker(after_answer: str, closing: str, tokenizer: Any) -> str:
    """Return what follows every answer, up to and including its first special token."""
    tokens = [token for token in tokenizer.get_added_vocab() if token.strip() and token in closing]
    ends = [closing.index(token) + len(token) for token in tokens]
    marker = closing[: min(ends, default=0)]
    return marker if after_answer.startswith(marker) else ""
