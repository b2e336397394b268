"""Warn when stored adapters meet other tiles, pixel limits or prompts than they were trained on.

`model.peft.restore_from_path` brings only weights, so the processor follows from the base model and
the settings. A later stage may mean to change it, which is why this is no error.
"""

import logging
from dataclasses import replace

from nemo_mm.checkpoint.manifest import export_manifest, find_checkpoint, stored_spec
from nemo_mm.config.model_spec import ModelSpec
from nemo_mm.data.processor import Processor
from nemo_mm.data.text.templates import Template

log = logging.getLogger(__name__)


def warn_of_other_inputs(processor: Processor) -> None:
    """Compare with the manifest of the adapters' run or export. PEFT's own adapters have none."""
    origin = processor.spec.origin_of("adapter")
    if origin is None or origin.kind not in ("run_adapter", "peft"):
        return
    source, is_run = origin.source, origin.kind == "run_adapter"
    manifest = find_checkpoint(source.name).manifest if is_run else export_manifest(source)
    if manifest is None:
        return
    template = Template.from_record(manifest["template"])
    differences = []
    if _media_settings(stored_spec(manifest)) != _media_settings(processor.spec):
        differences.append("other tiles or image sizes")
    if replace(template, name=processor.template.name) != processor.template:
        differences.append(f"another chat template or system text (its own is {template.name})")
    if differences:
        log.warning(
            "%s was trained with %s, so its answers will change. Repeat its run's settings under "
            "model.data. To export or evaluate it as it was trained, name it in the base's place.",
            *(source.name, " and ".join(differences)),
        )


def _media_settings(spec: ModelSpec) -> list[object]:
    """Return all that a family's `configure` and `image_aspect_ratio` may change."""
    return [
        spec.published and spec.published.processor,
        spec.tower and spec.tower.aspect,
        spec.extra,
    ]
