"""Write a template record as a Jinja chat template, for transformers and for servers."""

import json
from typing import Any

from nemo_mm.data.text.render import Renderer
from nemo_mm.data.text.templates import BOS, CONTENT, EOS, Template
from nemo_mm.data.text.thoughts import EMPTY_THOUGHT

# `t` holds the record's texts. A message's parts are joined as the data reader joins them.
_BODY = """
{%- macro text(message, only_media=false) -%}
  {%- set s = namespace(text='') -%}
  {%- set content = message.content -%}
  {%- set parts = [{'type': 'text', 'text': content}] if content is string else content -%}
  {%- for part in parts -%}
    {%- set medium = t.video if part.type == 'video' else t.image -%}
    {%- set piece = part.text if part.type == 'text' else medium -%}
    {%- if only_media -%}
      {%- set s.text = s.text ~ t.image * piece.count(t.image) -%}
    {%- else -%}
      {%- set apart = s.text[-1:] in '\\n' or piece[:1] in '\\n' -%}
      {%- set s.text = s.text ~ ('' if apart else '\\n') ~ piece -%}
    {%- endif -%}
  {%- endfor -%}
  {{- s.text -}}
{%- endmacro -%}
{%- set has_system = messages[0].role == 'system' -%}
{%- set system = text(messages[0]) if has_system else t.default_system -%}
{%- set turns = messages[1:] if has_system else messages -%}
{{- t.leading_space -}}
{%- if system and t.system -%}
  {{- t.system[0] ~ (system | trim if t.strips[0] and t.strips[1] else system) ~ t.system[1] -}}
{%- else -%}
  {{- t.start -}}
{%- endif -%}
{%- for message in turns -%}
  {%- if message.role == 'assistant' -%}
    {%- set answer = text(message) | trim if t.strips[1] else text(message) -%}
    {%- if t.thought and not t.prompt_thought and message.reasoning_content -%}
      {%- set thought = message.reasoning_content | trim -%}
      {%- set answer = '<think>\\n' ~ thought ~ '\\n</think>\\n\\n' ~ answer -%}
    {%- endif -%}
    {{- t.answer[0] ~ (t.thought if '<think>' not in answer else '') ~ answer ~ t.answer[1] -}}
    {{- t.end if loop.last else t.separator -}}
  {%- elif message.role == 'system' -%}
    {{- t.system_turn[0] ~ text(message) ~ t.system_turn[1] if t.system_turn -}}
  {%- else -%}
    {%- set around = t.first_user if loop.first else t.user -%}
    {%- set question = (t.is_caption and text(message, true)) or text(message) -%}
    {%- if t.media_in_front and loop.first and t.image in question -%}
      {%- set question = text(message, true) ~ ' USER: ' ~ question.replace(t.image, '') | trim -%}
    {%- endif -%}
    {{- around[0] -}}
    {%- if not loop.first and loop.previtem.role == 'system' and not t.system_turn -%}
      {{- text(loop.previtem) ~ '\\n\\n' -}}
    {%- endif -%}
    {{- (question | trim if t.strips[0] else question) ~ around[1] ~ t.label -}}
    {{- t.prompt_thought if loop.last -}}
  {%- endif -%}
{%- endfor -%}
"""


def jinja_template(
    renderer: Renderer, tokenizer: Any, image: str, leading_space: bool, video: str | None = None
) -> str:
    """Return the Jinja source of the renderer's template.

    `image` and `video` are what a processor expands. Tools and SteerLM labels are left out.
    """
    template: Template = renderer.template

    def spelt(text: str) -> str:
        return text.replace(BOS, tokenizer.bos_token or "").replace(EOS, tokenizer.eos_token)

    def around(pattern: str | None) -> list[str]:
        return spelt(pattern).split(CONTENT) if pattern else []

    has_label = template.label and template.default_label
    has_prompt_thought = template.reasoning and renderer.enable_thinking is False
    texts = {
        "leading_space": " " if leading_space else "",
        "image": image,
        "video": video or image,
        "default_system": template.default_system,
        **{name: spelt(getattr(template, name)) for name in ("start", "separator", "end")},
        **{name: around(getattr(template, name)) for name in ("system", "user", "answer")},
        "system_turn": around(renderer.system_turn),
        "first_user": around(template.first_user or template.user),
        "label": template.default_label.join(around(template.label)) if has_label else "",
        "strips": [template.strips_questions, template.strips_answers],
        "is_caption": template.layout == "caption",
        "media_in_front": renderer.sep_image_conv_front,
        "thought": EMPTY_THOUGHT if template.reasoning else "",
        "prompt_thought": EMPTY_THOUGHT if has_prompt_thought else "",
    }
    return f"{{%- set t = {json.dumps(texts, ensure_ascii=False)} -%}}{_BODY}"
