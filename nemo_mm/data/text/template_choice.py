"""Choose the chat template that a run uses."""

from dataclasses import replace
from typing import Any

from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.model_spec import ModelSpec
from nemo_mm.data.text.auto_template import derive_template
from nemo_mm.data.text.templates import TEMPLATES, Template
from nemo_mm.errors import ConfigError, look_up


def choose_template(model: ModelConfig, spec: ModelSpec, tokenizer: Any) -> Template:
    data = model.data
    key = "model.data.conv_template" if data.conv_template else "model.mm_cfg.llm.model_type"
    choice = data.conv_template or model.mm_cfg.llm.model_type or spec.template or "auto"
    if isinstance(choice, dict):
        template = Template.from_record(choice)
    else:
        template = look_up({**TEMPLATES, "auto": None}, choice, key) or derive_template(tokenizer)
    if data.default_system is None:
        return template
    if template.system is None:
        raise ConfigError(
            f"model.data.default_system is set, but {template.name} has no place for it."
        )
    return replace(template, default_system=data.default_system)
