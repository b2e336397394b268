"""Describe the adapters that a run starts from."""

from nemo_mm.checkpoint import nemo
from nemo_mm.checkpoint.manifest import export_manifest, find_checkpoint, is_run, stored_spec
from nemo_mm.checkpoint.whole_models import pinned
from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.model_spec import LoraSpec, ModelSpec, WeightSource
from nemo_mm.errors import ConfigError
from nemo_mm.utils.hub import locate

_KEY = "model.restore_from_path"


def adapter_origins(model: ModelConfig, spec: ModelSpec) -> list[WeightSource]:
    """Return the weight source that `peft.restore_from_path` names, if any."""
    key, location = "model.peft.restore_from_path", model.peft.restore_from_path
    return [adapter_origin(location, key, model, spec)] if location else []


def adapter_origin(location: str, key: str, model: ModelConfig, spec: ModelSpec) -> WeightSource:
    """Return the weight source of adapters, and of the small parts that trained beside them."""
    stored_lora: LoraSpec | None
    if is_run(location):
        kind, source = "run_adapter", pinned(location)
        stored_lora = find_checkpoint(source.name).spec.lora
    elif nemo.is_archive(location):
        archive = nemo.Archive(location, key, model)
        kind = "nemo"
        source = archive.source
        stored_lora = archive.lora(spec.decoder)
    else:
        kind, source = "peft", locate(location, key)
        if not (manifest := export_manifest(source)):
            raise ConfigError(
                f"{key}={location} was not written by `nemo-mm export --adapter`. Our adapters "
                "share one down matrix for q, k and v, and others do not: merge those with PEFT, "
                f"and give the result as {_KEY}."
            )
        stored_lora = stored_spec(manifest).lora
    if stored_lora is None or stored_lora != spec.lora:
        raise ConfigError(
            f"{key}={location} has {stored_lora or 'no adapters'}, but model.peft asks for "
            f"{spec.lora or 'none'}. Set peft_scheme=lora, and lora_tuning to match."
        )
    small = [part for part in spec.parts() if part.endswith(("projector", "head"))]
    return WeightSource(kind=kind, source=source, parts=["adapter", "new_rows", *small])
