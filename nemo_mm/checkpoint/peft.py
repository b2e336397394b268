"""Translate between our adapters and PEFT's files, whoever wrote them."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nemo_mm.checkpoint.hf import TransformersReader, hf_rows, split_rows
from nemo_mm.checkpoint.weight_files import Slices, WeightFiles, check_shape, save_tensors
from nemo_mm.config.model_spec import LoraSpec, ModelSpec, Vocabulary, part_of
from nemo_mm.engine.shards import Shape
from nemo_mm.errors import ConfigError
from nemo_mm.models.family import family_of
from nemo_mm.models.lora_targets import joined_layers, linear_layers, lora_on, short_name
from nemo_mm.models.weight_list import list_weights
from nemo_mm.models.weight_map import RowMapping, WeightMap
from nemo_mm.utils.console import counted
from nemo_mm.utils.files import write_json
from nemo_mm.utils.hub import ModelFiles

CONFIG_FILE = "adapter_config.json"
_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_MATRICES = {"down": "lora_A.weight", "up": "lora_B.weight"}
# With any of these settings, or any `use_…` or `…_config`, an adapter is more than scale x B x A.
_VARIANTS = (
    *("rank_pattern", "alpha_pattern", "lora_bias", "layer_replication", "target_parameters"),
    *("trainable_token_indices", "alora_invocation_tokens"),
)
_HARMLESS = ("use_rslora", "runtime_config", "eva_config", "megatron_config")
# Other ways to start, such as PiSSA, also change the base model's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_WAY_OUT = "Merge it with PEFT's `merge_and_unload`, and give that as model.restore_from_path."


def _peft_rows(spec: ModelSpec, key: str, rows: int) -> list[RowMapping]:
    """Map the rows of an adapter's matrix to PEFT's tensors, by the names of a `WeightMap`."""
    lora, (module, matrix) = spec.lora, key.split(".lora.")
    assert lora is not None
    mappings = [RowMapping(module, 0, 0, rows)]
    if module not in lora.others:
        members = lora.members(module)
        joined = joined_layers(spec, module, rows)
        mappings = [row for row in joined if not members or short_name(row.name) in members]
        if matrix == "down":  # [members x rank, inputs], or one [rank, inputs] that all share
            mappings = [
                RowMapping(name, at * lora.rank * bool(members), 0, lora.rank)
                for at, name in enumerate(dict.fromkeys(row.name for row in mappings))
            ]
    return [row._replace(name=f"{row.name}.{_MATRICES[matrix]}") for row in mappings]


def peft_tensors(
    spec: ModelSpec, tensors: Iterable[tuple[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    """Turn our adapters, and any whole weights beside them, into PEFT's tensors."""
    for key, tensor in tensors:
        rows_of = _peft_rows if part_of(key) == "adapter" else hf_rows
        yield from split_rows(tensor, rows_of(spec, key, len(tensor)))


def write_adapter(
    folder: Path, spec: ModelSpec, tensors: dict[str, Tensor], base: ModelFiles
) -> None:
    """Write PEFT's two files. The tensors have the names of the modules in the loaded base."""
    lora = spec.lora
    assert lora is not None
    modules = {name.rpartition(".")[0] for name in tensors}
    # PEFT loads a bare weight of the whole model by its name, and cannot wrap a module twice.
    adapted = [name for name in modules if "lora_" in name]
    whole = {m for m in modules if not any(f"{a}.".startswith(f"{m}.") for a in adapted)}
    outermost = [m for m in whole if not any(m.startswith(f"{other}.") for other in whole)]
    settings = {
        "peft_type": "LORA",
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "r": lora.rank,
        "fan_in_fan_out": any(family_of(spec).is_transposed(spec, x) for x in lora.others),
        "lora_alpha": lora.scale * lora.rank,
        "target_modules": sorted(
            name.removesuffix(".lora_A") for name in modules if name.endswith("lora_A")
        ),
        "modules_to_save": sorted(outermost) or None,
    }
    write_json(folder / CONFIG_FILE, settings)
    save_tensors({f"base_model.model.{name}": t for name, t in tensors.items()}, folder / _FILES[0])


class _StoredNames:
    """This finds a tensor in an adapter, under the names of any version of transformers."""

    def __init__(self, files: WeightFiles, names: WeightMap) -> None:
        self._stored, self._names = {_plain(name): name for name in files.names()}, names

    def find(self, name: str) -> str | None:
        spellings = map(_plain, self._names.spellings(name))
        return next((self._stored[known] for known in spellings if known in self._stored), None)


def _plain(name: str) -> str:
    name = name.removeprefix("base_model.model.")
    return name.replace("vision_tower.vision_model.", "vision_tower.")


class PeftReader(TransformersReader):
    file_patterns = _FILES

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._names = _StoredNames(self.files, self._map)

    def holds(self, key: str) -> bool:
        """Return whether the file has the weight. The others are in the adapters' base model."""
        if part_of(key) == "projector":
            return self._projector_name(key) is not None
        return part_of(key) == "adapter"

    def read(self, key: str, shape: Shape, slices: Slices) -> Tensor:
        if part_of(key) != "adapter":
            return super().read(key, shape, slices)
        whole = torch.zeros(shape)  # the rows of a joined layer without an adapter stay zero
        mappings = _peft_rows(self._spec, key, shape[0])
        for name in dict.fromkeys(row.name for row in mappings):
            rows = [row for row in mappings if row.name == name]
            its_shape = (sum(row.rows for row in rows), shape[1])
            stored = self._adapter_name(name)
            check_shape(stored, self.files.shape(stored), its_shape, self.files.origin)
            tensor = self.files.read(stored)
            whole = whole.to(tensor.dtype)
            for _, ours, theirs, count in rows:
                whole[ours : ours + count] = tensor[theirs : theirs + count]
        return whole[slices]

    def _adapter_name(self, name: str) -> str:
        """A language model's adapter may also come from the same decoder in another family."""
        ending = name.removeprefix("model.")
        return self._names.find(name) or self.files.find(ending, without="vision") or name


def is_adapter(source: ModelFiles) -> bool:
    return isinstance(source.read(CONFIG_FILE), dict) and not source.read("config.json")


def base_model_of(source: ModelFiles) -> str | None:
    """Return the model that an adapter names as its base, if these files are one and it does."""
    settings = source.read(CONFIG_FILE) if is_adapter(source) else None
    return (settings or {}).get("base_model_name_or_path")


def read_lora(source: ModelFiles, spec: ModelSpec) -> LoraSpec:
    """Describe an adapter that another tool wrote. Each of its tensors must have a place."""
    settings = source.read(CONFIG_FILE)
    if not isinstance(settings, dict) or settings.get("peft_type") != "LORA":
        raise ConfigError(f"{source.name} has no {CONFIG_FILE} of a LoRA adapter. Give PEFT's.")
    if variant := _variant(settings):
        raise ConfigError(
            f"The adapter {source.name} has {variant}={settings[variant]}, so it is no plain LoRA. "
            + _WAY_OUT
        )
    files = WeightFiles(source.weight_files(_FILES), source.name)
    names, layers = _StoredNames(files, family_of(spec).weight_map(spec)), linear_layers(spec)
    stored = {
        layer: [names.find(f"{layer.name}.{matrix}") for matrix in _MATRICES.values()]
        for layer in layers
    }
    chosen = {layer for layer, matrices in stored.items() if all(matrices)}
    placed = {name for layer in chosen for name in stored[layer]}
    if strays := _strays([name for name in files.names() if name not in placed], names, spec):
        raise ConfigError(
            f"The adapter {source.name} has {counted(len(strays), 'tensor')} for which this model "
            f"has no place, such as {strays[0]}. Check that it belongs to this model. Embeddings, "
            f"the output layer and experts take no adapters here. {_WAY_OUT}"
        )
    rank = settings.get("r", 8)
    scale = settings.get("lora_alpha", 8) / (
        math.sqrt(rank) if settings.get("use_rslora") else rank
    )
    if not chosen or not (lora := lora_on(chosen, layers, rank, scale)):
        raise ConfigError(
            f"The adapter {source.name} does not adapt the same modules in each of its decoder "
            f"layers. {_WAY_OUT}"
        )
    return lora


def _strays(others: list[str], names: _StoredNames, spec: ModelSpec) -> list[str]:
    """Keep the tensors that are neither the projector's nor on a tower layer that never runs."""
    family, vocabulary = family_of(spec), Vocabulary(size=spec.decoder.vocab_size)
    weights, table = (
        list_weights(replace(spec, lora=None), vocabulary).all(),
        family.weight_map(spec),
    )
    projector = {names.find(key) for key in weights if part_of(key) == "projector"}
    towers = tuple(map(_plain, table.spellings("tower.")))
    running = {_block(key) for key in weights}

    def is_idle(name: str) -> bool:
        prefix = next((prefix for prefix in towers if name.startswith(prefix)), "")
        key = f"tower.{name.removeprefix(prefix)}"
        is_left_out = family.is_unused(key) or family.is_carried_over(spec, table.file_name(key))
        return bool(prefix) and is_left_out and _block(key) not in running

    return [name for name in others if name not in projector and not is_idle(_plain(name))]


def _block(key: str) -> str:
    """Cut a weight's name after the number of its layer."""
    return re.sub(r"(\.\d+)\..*", r"\1", key)


def _variant(settings: dict[str, Any]) -> str | None:
    """Return the first setting that makes an adapter compute more than plain LoRA does."""
    if settings.get("bias", "none") != "none":
        return "bias"
    if settings.get("init_lora_weights", True) not in _PLAIN_STARTS:
        return "init_lora_weights"
    suspects = (
        name
        for name, value in settings.items()
        if value and (name in _VARIANTS or name.startswith("use_") or name.endswith("_config"))
    )
    return next((name for name in suspects if name not in _HARMLESS), None)
