"""Choose the chat template that a run uses."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.model_spec import ModelSpec
from nemo_mm.data.text.templates import TEMPLATES, JinjaTemplate, Template
from nemo_mm.errors import ConfigError, look_up

log = logging.getLogger(__name__)
# A mark in a Jinja source -> the format in which tools are written out, if they must be.
_TOOL_MARKS = {"<tool_call>": "qwen", "[TOOL_CALLS]": "mistral"}


def choose_template(
    model: ModelConfig, spec: ModelSpec, tokenizer: Any, default: Template | None = None
) -> Template:
    """Return the template. `auto` means `default`, if given, for a tokenizer without its own."""
    data = model.data
    key = "model.data.conv_template" if data.conv_template else "model.mm_cfg.llm.model_type"
    choice = data.conv_template or model.mm_cfg.llm.model_type or spec.template or "auto"
    if isinstance(choice, dict):
        template = Template.from_record(choice)
    elif choice.endswith(".jinja"):
        template = _from_file(Path(choice).expanduser())
    elif choice == "auto" and default and not tokenizer.chat_template:
        log.info("The tokenizer has no chat template, so chats are written as %s.", default.name)
        template = default
    else:
        template = look_up({**TEMPLATES, "auto": None}, choice, key) or _of_tokenizer(tokenizer)
    if data.default_system is None:
        return template
    if template.system is None and not isinstance(template, JinjaTemplate):
        raise ConfigError(
            f"model.data.default_system is set, but {template.name} has no place for it."
        )
    return replace(template, default_system=data.default_system)


def _from_source(name: str, source: str) -> JinjaTemplate:
    tool_format = next((form for mark, form in _TOOL_MARKS.items() if mark in source), "default")
    return JinjaTemplate(name=name, source=source, tool_format=tool_format)


def _from_file(path: Path) -> JinjaTemplate:
    try:
        return _from_source(path.name, path.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"model.data.conv_template={path} cannot be read: {error}") from error


def _of_tokenizer(tokenizer: Any) -> JinjaTemplate:
    sources = tokenizer.chat_template
    sources = sources if isinstance(sources, dict) else {"default": sources}
    if not sources.get("default"):
        raise ConfigError(
            "model.data.conv_template=auto needs a tokenizer with a chat template, and this one "
            "has none. Choose a built-in one, such as model.data.conv_template=v1."
        )
    if "tool_use" not in sources:
        return _from_source("auto", sources["default"])
    # `apply_chat_template` takes the template of this name whenever it is given tools.
    tools, plain = (sources[name].removesuffix("\n") for name in ("tool_use", "default"))
    return _from_source("auto", f"{{% if tools %}}\n{tools}{{% else %}}\n{plain}{{% endif %}}")
