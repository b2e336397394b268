"""Describe the adapters that a run starts from: a run's, a `.nemo` file's or PEFT's."""

import logging
import math
from dataclasses import replace
from typing import NamedTuple

from nemo_mm.checkpoint import nemo
from nemo_mm.checkpoint.manifest import export_manifest, find_checkpoint, is_run, stored_spec
from nemo_mm.checkpoint.peft import read_lora
from nemo_mm.checkpoint.whole_models import pinned
from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.model_spec import LoraSpec, ModelSpec, WeightSource
from nemo_mm.config.peft_schema import LoraConfig, PeftConfig
from nemo_mm.engine.machine import is_installed
from nemo_mm.engine.quantization import GET_BITSANDBYTES
from nemo_mm.errors import ConfigError
from nemo_mm.models.lora_targets import resolve_lora
from nemo_mm.utils.hub import ModelFiles, locate

log = logging.getLogger(__name__)
_KEY = "model.peft.restore_from_path"
_BITS = "model.peft.quantization_bit"


class _Stored(NamedTuple):
    kind: str
    source: ModelFiles
    lora: LoraSpec | None
    is_ours: bool = True
    quantization_bit: int | None = None
    """That of the base on which they were trained, if we know it."""


def resolve_adapters(model: ModelConfig, spec: ModelSpec, origin: str) -> ModelSpec:
    """Return the model with the adapters that the settings ask for, and their weight source.

    Stored adapters bring their own shape, unless they are ours and `peft_scheme` is set.
    """
    peft, location = model.peft, model.peft.restore_from_path or ""
    stored = _open(location, _KEY, model, spec) if location else None
    if stored and stored.lora and not (stored.is_ours and peft.peft_scheme):
        _check_rank_and_scale(peft.lora_tuning, stored.lora, location)
        log.info("LoRA takes its rank, scale and target modules from the adapter in %s.", location)
        lora: LoraSpec | None = stored.lora
    else:
        lora = resolve_lora(peft.lora_tuning, spec) if peft.peft_scheme else spec.lora
    if spec.lora and spec.lora != lora:
        raise ConfigError(
            f"{origin} has other adapters than model.peft.lora_tuning asks for: {spec.lora}."
        )
    spec = replace(spec, lora=lora, quantization_bit=_bits_of_base(peft, lora, stored))
    _note_dequantized_base(spec)
    sources = [_as_source(stored, location, _KEY, spec)] if stored else []
    return replace(spec, origins=sources + spec.origins)


def _bits_of_base(peft: PeftConfig, lora: LoraSpec | None, stored: _Stored | None) -> int | None:
    """Return how the base is quantised. Stored adapters bring that as they bring their shape."""
    bits, trained_on = peft.quantization_bit, stored.quantization_bit if stored else None
    if bits and not lora:
        raise ConfigError(
            f"{_BITS}={bits} needs LoRA, as quantised weights cannot train. Set "
            "model.peft.peft_scheme=lora, or remove the key."
        )
    if trained_on and not (bits or peft.peft_scheme):
        log.info("The base is in %d bits, as it was for %s.", trained_on, peft.restore_from_path)
        return trained_on
    if trained_on and trained_on != bits:
        log.warning(
            "%s was trained on a base in %d bits. For the same weights, set %s=%d.",
            *(peft.restore_from_path, trained_on, _BITS, trained_on),
        )
    # Importing it takes seconds, which the commands that read no weight need not spend.
    if bits == 4 and not is_installed("bitsandbytes"):
        raise ConfigError(f"{_BITS}=4 needs bitsandbytes. {GET_BITSANDBYTES}")
    return bits


def _note_dequantized_base(spec: ModelSpec) -> None:
    base = spec.origin_of("llm")
    if spec.quantization_bit or not base or base.kind not in ("transformers", "module"):
        return
    if "quantization_config" in (base.source.read("config.json") or {}):
        log.info(
            "%s is dequantised as it loads, and takes a dense model's memory. With LoRA, %s=4 or "
            "8 keeps it small.",
            *(base.source.name, _BITS),
        )


def _check_rank_and_scale(settings: LoraConfig, lora: LoraSpec, location: str) -> None:
    alpha = lora.scale * lora.rank
    if settings.adapter_dim not in (LoraConfig().adapter_dim, lora.rank) or not math.isclose(
        settings.alpha or alpha, alpha
    ):
        raise ConfigError(
            f"{_KEY}={location} has the rank {lora.rank} and the alpha {alpha:g}. Remove "
            "adapter_dim and alpha from model.peft.lora_tuning, or set them to match."
        )


def adapter_origin(location: str, key: str, model: ModelConfig, spec: ModelSpec) -> WeightSource:
    """Return the weight source of adapters, and of the small parts that trained beside them."""
    return _as_source(_open(location, key, model, spec), location, key, spec)


def _as_source(stored: _Stored, location: str, key: str, spec: ModelSpec) -> WeightSource:
    if stored.lora is None or stored.lora != spec.lora:
        raise ConfigError(
            f"{key}={location} has {stored.lora or 'no adapters'}, but model.peft asks for "
            f"{spec.lora or 'none'}. Set peft_scheme=lora, and lora_tuning to match."
        )
    small = [part for part in spec.parts() if part.endswith(("projector", "head"))]
    parts = ["adapter", "new_rows", *small]
    return WeightSource(kind=stored.kind, source=stored.source, parts=parts)


def _open(location: str, key: str, model: ModelConfig, spec: ModelSpec) -> _Stored:
    if is_run(location):
        source = pinned(location)
        saved = find_checkpoint(source.name).spec
        return _Stored("run_adapter", source, saved.lora, quantization_bit=saved.quantization_bit)
    if nemo.is_archive(location):
        archive = nemo.Archive(location, key, model)
        return _Stored("nemo", archive.source, archive.lora(spec.decoder))
    source = locate(location, key)
    if manifest := export_manifest(source):
        saved = stored_spec(manifest)
        return _Stored("peft", source, saved.lora, quantization_bit=saved.quantization_bit)
    return _Stored("peft", source, read_lora(source, spec), is_ours=False)
