"""Wrap a Jinja template, so that an export writes without our settings what training saw."""

from nemo_mm.data.conversation import PLACEHOLDERS
from nemo_mm.data.text.jinja.renderer import JinjaRenderer

# `nemo_mm` holds the texts. Parts that the template cannot take are joined as the reader does it.
_REWRITE_MESSAGES = """
{%- set rewritten = namespace(messages=[], text='') -%}
{%- if nemo_mm.system and messages[0].role != 'system' -%}
  {%- set rewritten.messages = [nemo_mm.system] -%}
{%- endif -%}
{%- for message in messages -%}
  {%- set rewritten.text = message.content -%}
  {%- set parts = message.content if message.content and message.content is not string else [] -%}
  {%- set has_media = parts | rejectattr('type', 'eq', 'text') | list -%}
  {%- if parts and (nemo_mm.joins_text or (nemo_mm.joins_media and has_media)) -%}
    {%- set rewritten.text = '' -%}
    {%- for part in parts -%}
      {%- set medium = nemo_mm.video if part.type == 'video' else nemo_mm.image -%}
      {%- set piece = part.text if part.type == 'text' else medium -%}
      {%- set apart = rewritten.text[-1:] in '\\n' or piece[:1] in '\\n' -%}
      {%- set rewritten.text = rewritten.text ~ ('' if apart else '\\n') ~ piece -%}
    {%- endfor -%}
  {%- endif -%}
  {%- if rewritten.text is string and nemo_mm.media_in_front and nemo_mm.image in rewritten.text
      and not rewritten.messages | selectattr('role', 'eq', 'user') | list -%}
    {%- set rewritten.text = nemo_mm.image * rewritten.text.count(nemo_mm.image) ~ ' USER: '
        ~ rewritten.text.replace(nemo_mm.image, '') | trim -%}
  {%- endif -%}
  {%- set end = nemo_mm.added_last_end if loop.last else nemo_mm.added_end -%}
  {%- if rewritten.text is string and message.role == 'assistant' -%}
    {%- set rewritten.text = rewritten.text ~ end -%}
  {%- elif parts and message.role == 'assistant' and parts[-1].type == 'text' -%}
    {%- set ended = dict(parts[-1], text=parts[-1].text ~ end) -%}
    {%- set rewritten.text = parts[:-1] + [ended] -%}
  {%- endif -%}
  {%- set changed = dict(message, content=rewritten.text) if message.content else message -%}
  {%- set rewritten.messages = rewritten.messages + [changed] -%}
{%- endfor -%}
{%- set messages = rewritten.messages %}
"""


def fits_as_it_is(renderer: JinjaRenderer, has_media: bool) -> bool:
    """Return whether the template and its tokenizer already write the model's media."""
    return not has_media or renderer.dialect.style.traits.content.image == PLACEHOLDERS["image"]


def exported_source(
    renderer: JinjaRenderer, eos: str, image: str | None, lead: str = "", video: str | None = None
) -> str:
    """Return the template, with the run's variables and system text as its defaults.

    `image` and `video` are what a processor expands, if the template does not write it by itself.
    """
    template, style = renderer.template, renderer.dialect.style
    form, source = style.traits.content, template.source
    defaults = "".join(
        f"{{%- set {name} = {name} if {name} is defined else {value!r} %}}\n"
        for name, value in renderer.variables.items()
    )
    if image is None and not template.default_system:
        return defaults + source
    ending = renderer.dialect.endings.answer
    texts = {
        "system": template.default_system and form.message("system", template.default_system),
        "image": image or PLACEHOLDERS["image"],
        "video": video or image or PLACEHOLDERS["image"],
        "joins_text": not form.takes_parts,
        "joins_media": form.image is None and not form.prefers_parts,
        "media_in_front": style.sep_image_conv_front,
        "added_end": eos if image and not ending.earlier else "",
        "added_last_end": eos if image and not any(ending) else "",
    }
    if image and form.image:
        body = source.removesuffix("\n")  # as Jinja drops the last line end of a whole template
        source = f"{{% filter replace({form.image!r}, {image!r}) %}}\n{body}{{% endfilter %}}"
    return (
        f"{{{{ {lead!r} }}}}{{%- set nemo_mm = {texts!r} -%}}{_REWRITE_MESSAGES}{defaults}{source}"
    )
