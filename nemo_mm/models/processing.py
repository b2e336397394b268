"""Join a model's tokenizer, chat template and media processor into its `Processor`."""

from dataclasses import replace
from typing import Any

from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.model_spec import ModelSpec
from nemo_mm.data.processor import Processor
from nemo_mm.data.text.template_choice import choose_template
from nemo_mm.data.text.templates import JinjaTemplate, Template
from nemo_mm.data.text.tokenizer_files import load_tokenizer
from nemo_mm.models.family import family_of


def build_processor(
    model: ModelConfig, spec: ModelSpec, tokenizer: Any = None, template: Template | None = None
) -> Processor:
    """Build the processor. A tokenizer or template that is not given follows from the settings."""
    if tokenizer is None:
        tokenizer = load_tokenizer(model.tokenizer, spec.tokenizer)
    family = family_of(spec)
    model = family.fit_settings(model, spec)
    default = family.default_template(spec, tokenizer)
    template = template or choose_template(model, spec, tokenizer, default)
    media = family.media_processor(spec, model.data)
    if isinstance(template, JinjaTemplate):
        template = replace(template, source=media.complete_template(template.source))
    return family.processor_class(spec)(model, spec, media, tokenizer, template)
