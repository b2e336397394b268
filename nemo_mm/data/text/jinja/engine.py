"""Run a Jinja chat template as `apply_chat_template` does, on a fixed date."""

import re
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

from nemo_mm.errors import DataError, first_line

ChatMessage = dict[str, Any]
"""A message as `apply_chat_template` takes it."""

# Some templates print today's date, which would change the data from day to day.
FIXED_DATE = datetime(2024, 7, 26)
_DATE_DIRECTIVE = re.compile(r"%-?[aAbBdDeFHIjmMpSTyYzZ]")
# A built-in template is offered only if the source holds all the marks of its format.
_LOOKALIKES = {
    "qwen3": ("<|im_start|>", "<think>"),
    "chatml": ("<|im_start|>",),
    "llama_3": ("<|start_header_id|>",),
    "llama_2": ("<<SYS>>",),
    "mistral": ("[INST]",),
}


class TemplateError(DataError):
    """The chat template fails on some messages, or writes them in a way that cannot be followed."""


@dataclass(frozen=True, eq=False)
class Engine:
    source: str
    variables: dict[str, Any]
    """The tokenizer's named tokens, and the run's own variables."""

    def render(self, messages: list[ChatMessage], prompt: bool = False, **variables: Any) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        given = self.variables | variables
        try:
            texts, _ = render_jinja_template(
                [messages], chat_template=self._dated_source, add_generation_prompt=prompt, **given
            )
        except Exception as error:  # a template may raise anything
            raise TemplateError(f"the chat template fails with '{first_line(error)}'") from error
        return texts[0]

    @cached_property
    def _dated_source(self) -> str:
        """Return the source with its own `strftime_now`, as transformers passes in no function."""
        if "strftime_now" not in self.source:
            return self.source
        filters = "".join(
            f" | replace({directive!r}, {FIXED_DATE.strftime(directive)!r})"
            for directive in sorted(set(_DATE_DIRECTIVE.findall(self.source)))
        )
        macro = "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"
        return macro + self.source

    def attempt(self, messages: list[ChatMessage], prompt: bool = False, **variables: Any) -> str:
        """Return the text, or an empty one if the template rejects the messages."""
        try:
            return self.render(messages, prompt, **variables)
        except TemplateError:
            return ""

    @property
    def advice(self) -> str:
        """Return how to choose another template that fits the model."""
        for name, marks in _LOOKALIKES.items():
            if all(mark in self.source for mark in marks):
                return f"set model.data.conv_template={name}, or name an edited .jinja file there"
        return "name an edited copy of the template in model.data.conv_template=FILE.jinja"
