"""`conv_template=auto`: derive a template record from the tokenizer's own Jinja template."""

import re
from dataclasses import replace
from datetime import datetime
from typing import Any

from nemo_mm.data.conversation import Conversation, Message
from nemo_mm.data.text.render import Renderer, text_of
from nemo_mm.data.text.templates import CONTENT, EOS, Template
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


def derive_template(tokenizer: Any) -> Template:
    """Render marker contents, read the text between them, and check the result."""
    if not tokenizer.chat_template:
        raise ConfigError(
            "model.data.conv_template=auto needs a tokenizer with a chat template, and this one "
            "has none. Choose a built-in one, such as model.data.conv_template=v1."
        )
    try:
        template = _with_system(_from_markers(tokenizer), tokenizer)
        for question, answer in (("Why?", "So."), (" Why?\n", "\nSo. ")):
            round_ = [Message("user", question), Message("assistant", answer)]
            for rounds in (1, 3):
                *prompt, last = round_ * rounds
                check(Renderer(template), tokenizer, Conversation(prompt=prompt, response=[last]))
    except DataError as error:
        raise ConfigError(f"model.data.conv_template=auto is refused: {error}.") from error
    return template


def check(renderer: Renderer, tokenizer: Any, conversation: Conversation) -> None:
    """Raise unless we write exactly what the tokenizer's template writes."""
    # An EOS stand-in is ours: it is added where the template gives answers no end marker.
    turns = [
        turn._replace(
            target=[
                p if p.typed else p._replace(text=p.text.removesuffix(EOS)) for p in turn.target
            ]
        )
        for turn in renderer.render(conversation)
    ]
    if text_of(turns) != _apply(tokenizer, renderer.chat_messages(conversation)):
        raise _refusal(tokenizer, "its text depends on the messages in a way that we cannot follow")


def _apply(tokenizer: Any, messages: list[dict[str, str]], prompt: bool = False) -> str:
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


def _chat(contents: list[str], system: str | None = None) -> list[dict[str, str]]:
    roles = ["user", "assistant"] * len(contents)
    opening = [{"role": "system", "content": system}] if system else []
    return opening + [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]


def _from_markers(tokenizer: Any) -> Template:
    markers = _MARKERS[1:]
    between = re.split("|".join(markers), _apply(tokenizer, _chat(markers)))
    header = _apply(tokenizer, _chat(markers[:1]), prompt=True).partition(markers[0])[2]
    if len(between) != 5 or between[1] != between[3] or not between[1].startswith(header):
        raise _refusal(tokenizer, "it writes earlier and later rounds differently")
    start, before_answer, after_answer, _, closing = between
    end_marker = _end_marker(after_answer, closing, tokenizer)
    spaced = _apply(tokenizer, _chat([f" {marker} " for marker in markers[:2]]))
    plain = _apply(tokenizer, _chat(markers[:2]))
    source = str(tokenizer.chat_template)
    return Template(
        name="auto",
        start=start,
        first_user=CONTENT + header,
        user=after_answer.removeprefix(end_marker) + CONTENT + header,
        answer=before_answer.removeprefix(header) + CONTENT + (end_marker or EOS),
        end=closing.removeprefix(end_marker),
        strips_questions=spaced.startswith(start + markers[0]),
        strips_answers=spaced.endswith(plain.partition(markers[0])[2].removeprefix(header)),
        tool_format=(
            "qwen"
            if "<tool_call>" in source
            else "mistral"
            if "[TOOL_CALLS]" in source
            else "default"
        ),
    )


def _end_marker(after_answer: str, closing: str, tokenizer: Any) -> str:
    """What follows every answer, up to and with its first special token."""
    tokens = [token for token in tokenizer.get_added_vocab() if token.strip() and token in closing]
    ends = [closing.index(token) + len(token) for token in tokens]
    marker = closing[: min(ends, default=0)]
    return marker if after_answer.startswith(marker) else ""


def _with_system(template: Template, tokenizer: Any) -> Template:
    """A template that rejects system texts, or moves them, fails the check of such a record."""
    try:
        text = _apply(tokenizer, _chat(_MARKERS[1:3], system=_MARKERS[0]))
    except DataError:
        return template
    before, found, after = text.partition(_MARKERS[1])[0].partition(_MARKERS[0])
    if not found:
        return template
    own = re.fullmatch(f"{re.escape(before)}(.+){re.escape(after)}", template.start, re.DOTALL)
    return replace(template, system=before + CONTENT + after, default_system=own[1] if own else "")
