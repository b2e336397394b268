"""Keep a processor of transformers as plain settings, so that a checkpoint can build it again."""

import inspect
import json
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any

from nemo_mm.config.model_spec import ModelSpec, PublishedSpec
from nemo_mm.errors import ConfigError, first_line
from nemo_mm.utils.hub import ModelFiles

# A processor's part -> the file in which older libraries look for its settings.
PART_FILES = {
    "image_processor": "preprocessor_config.json",
    "video_processor": "video_preprocessor_config.json",
}


def read_published(files: ModelFiles, has_processor: bool = True) -> PublishedSpec:
    return PublishedSpec(
        config=files.model_config(),
        processor=_read_processor(files) if has_processor else {},
        generation=files.read("generation_config.json") or {},
    )


def _read_processor(files: ModelFiles) -> dict[str, Any]:
    from transformers import AutoProcessor, ProcessorMixin

    try:
        processor = AutoProcessor.from_pretrained(files.folder(), trust_remote_code=False)
    except Exception as error:  # each part raises its own kinds
        raise ConfigError(
            f"Cannot load the processor of {files.name}: {first_line(error)}. Its folder needs "
            "the files that `AutoProcessor.save_pretrained` writes."
        ) from error
    if not isinstance(processor, ProcessorMixin):
        raise ConfigError(f"{files.name} has no processor for its media. Add the publisher's.")
    return dict(json.loads(processor.to_json_string()))


def resizes_with_pillow(settings: Mapping[str, Any]) -> bool:
    """Return whether `AutoProcessor` would resize these images with Pillow.

    It does for SmolVLM and a few others if torchvision is older than 0.27, which has no Lanczos
    filter and would take the bicubic one instead.
    """
    from transformers.models.auto import image_processing_auto

    names = getattr(image_processing_auto, "DEFAULT_TO_PIL_BACKEND_IMAGE_PROCESSORS", ())
    return settings.get("image_processor", {}).get("image_processor_type") in names


def build_hf_processor(settings: Mapping[str, Any], tokenizer: Any, with_pillow: bool) -> Any:
    import transformers

    kind, values = getattr(transformers, settings["processor_class"]), deepcopy(dict(settings))
    if with_pillow:
        values["image_processor"]["image_processor_type"] += "Pil"
    parts = {
        name: tokenizer if name == "tokenizer" else _build_part(values.get(name))
        for name in kind.get_attributes()
    }
    accepted = inspect.signature(kind.__init__).parameters
    return kind(**{name: value for name, value in values.items() if name in accepted} | parts)


def _build_part(values: dict[str, Any] | None) -> Any:
    import transformers

    if values is None:
        return None
    name = next(name for key, name in values.items() if key.endswith(("or_type", "er_type")))
    return getattr(transformers, name).from_dict(values)


def published_of(spec: ModelSpec) -> PublishedSpec:
    assert spec.published is not None
    return spec.published


def with_settings(spec: ModelSpec, part: str, **values: Any) -> ModelSpec:
    """Return the model with other settings for one part of its processor. None changes nothing."""
    published = published_of(spec)
    given = {name: value for name, value in values.items() if value is not None}
    if not given or part not in published.processor:
        return spec
    processor = published.processor | {part: published.processor[part] | given}
    return replace(spec, published=replace(published, processor=processor))
