"""Decide which linear layers get LoRA adapters, from our names for them or from PEFT's."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_mm.config.model_spec import LoraSpec, ModelSpec, Vocabulary, part_of
from nemo_mm.config.peft_schema import LoraConfig
from nemo_mm.errors import ConfigError
from nemo_mm.models.family import family_of, language_family_of
from nemo_mm.models.weight_list import list_weights, split_axis
from nemo_mm.models.weight_map import RowMapping
from nemo_mm.utils.console import counted

_KEY = "model.peft.lora_tuning"
_ROLES = ("attention_qkv", "attention_dense", "mlp_fc1", "mlp_fc2")
_OUR_NAMES = {
    "all": _ROLES,
    "attention": _ROLES[:2],
    "mlp": _ROLES[2:],
    **{role: (role,) for role in _ROLES},
}
_PEFT_ALL = "all-linear"
# What transformers' models call the layer that ends an attention block or an MLP.
_OUTPUT_LAYERS = re.compile(
    r"(^|\.)(o_proj|out_proj|c_proj|down_proj|o|wo|w2|fc2|fc_out|dense|dense_4h_to_h)$"
)


class Linear(NamedTuple):
    """This is one linear layer of transformers' model that can take an adapter."""

    name: str
    """Its name as a `WeightMap` takes it, such as `model.layers.0.self_attn.q_proj`."""
    module: str
    """The whole name of our module that holds it, perhaps joined with others."""
    is_parallel: bool
    """Whether that module is Megatron's."""

    @property
    def layer(self) -> int | None:
        number = re.search(r"\.(\d+)\.", self.module)
        return int(number[1]) if number else None

    @property
    def role(self) -> str | None:
        """Return our name for this kind of layer. Only the language model's layers have one."""
        if part_of(self.module) != "llm":
            return None
        if self.is_parallel:
            is_output = split_axis(f"{self.module}.weight") == 1
        else:
            is_output = bool(_OUTPUT_LAYERS.search(self.module))
        is_mlp = not re.search("attn|attention", self.module, re.IGNORECASE)
        return _ROLES[2 * is_mlp + is_output]


def linear_layers(spec: ModelSpec) -> list[Linear]:
    """List the layers that can take adapters. Experts and the output layer take none."""
    spec = replace(spec, lora=None)
    whole = [Linear(name, name, False) for name in family_of(spec).linear_layers(spec)]
    if any(layer.role for layer in whole):  # the language model is transformers' own module
        return whole
    listed = list_weights(spec, Vocabulary(size=spec.decoder.vocab_size))
    modules = {
        key.removesuffix(".weight"): shape[0]
        for layer in listed.layers
        for key, shape in layer.items()
        if len(shape) == 2 and split_axis(key) is not None and ".experts." not in key
    }
    return whole + [
        Linear(name, module, True)
        for module, outputs in modules.items()
        for name in dict.fromkeys(row.name for row in joined_layers(spec, module, outputs))
    ]


def joined_layers(spec: ModelSpec, module: str, outputs: int) -> list[RowMapping]:
    """Say which layer of transformers each output of one of Megatron's linear layers belongs to."""
    rows = language_family_of(spec.decoder).decoder_rows(spec.decoder, f"{module}.weight", outputs)
    return [row._replace(name=row.name.removesuffix(".weight")) for row in rows]


def adapter_rows(spec: ModelSpec, module: str, outputs: int) -> Tensor | None:
    """Return [outputs, adapters], true where an output of the module takes from that adapter.

    It is None for a module with one adapter for all its outputs.
    """
    assert spec.lora is not None
    if not (members := spec.lora.members(module)):
        return None
    takes = torch.zeros(outputs, len(members), dtype=torch.bool, device="cpu")
    for row in joined_layers(spec, module, outputs):
        if (member := short_name(row.name)) in members:
            takes[row.our_start : row.our_start + row.rows, members.index(member)] = True
    return takes


def short_name(name: str) -> str:
    return name.rpartition(".")[2]


def resolve_lora(settings: LoraConfig, spec: ModelSpec) -> LoraSpec:
    count, rank = spec.decoder.num_layers, settings.adapter_dim
    numbers = sorted(set(settings.layer_selection or range(1, count + 1)))
    if not settings.target_modules or numbers[-1] > count:
        raise ConfigError(
            f"{_KEY} needs at least one of target_modules, and a layer_selection within the "
            f"model's {counted(count, 'layer')}."
        )
    selected = {number - 1 for number in numbers}
    layers = [
        layer
        for layer in linear_layers(spec)
        if not (layer.role and settings.layer_selection) or layer.layer in selected
    ]
    chosen, shared = set[Linear](), set[str]()
    for target in settings.target_modules:
        found = [layer for layer in layers if _matches(target, layer)]
        if not found:
            raise _no_such_target(target, layers, spec)
        chosen.update(found)
        if target in _OUR_NAMES:
            shared.update(layer.module for layer in found)
    lora = lora_on(chosen, layers, rank, (settings.alpha or rank) / rank, shared)
    if lora is None:
        raise ConfigError(
            f"{_KEY}.target_modules must name the same modules in every decoder layer. Choose "
            "layers with layer_selection."
        )
    return lora


def lora_on(
    chosen: Collection[Linear],
    layers: Sequence[Linear],
    rank: int,
    scale: float,
    shared: Collection[str] = (),
) -> LoraSpec | None:
    """Describe adapters on the chosen layers, or return None if the decoder's layers differ.

    In each of our modules that is `shared`, the joined layers get one adapter between them.
    """
    # The order of the targets is part of what checkpoints store and compare.
    parallel = sorted(
        (layer for layer in layers if layer.is_parallel and layer in chosen),
        key=lambda layer: _ROLES.index(str(layer.role)),
    )
    joined = {layer.module for at, layer in enumerate(layers) if _follows_its_like(layers, at)}
    split: dict[str, list[str]] = {}
    for layer in parallel:
        if layer.module in joined and layer.module not in shared:
            members = split.setdefault(_within_layer(layer), [])
            if short_name(layer.name) not in members:
                members.append(short_name(layer.name))
    lora = LoraSpec(
        rank=rank,
        scale=scale,
        targets=list(dict.fromkeys(map(_within_layer, parallel))),
        layers=sorted({layer.layer or 0 for layer in parallel}),
        split=split,
        others=[layer.module for layer in layers if layer in chosen and not layer.is_parallel],
    )
    return lora if {layer for layer in layers if _is_adapted(layer, lora)} == set(chosen) else None


def _follows_its_like(layers: Sequence[Linear], at: int) -> bool:
    return at > 0 and layers[at - 1].module == layers[at].module


def _within_layer(layer: Linear) -> str:
    return layer.module.split(".", 3)[3]


def _is_adapted(layer: Linear, lora: LoraSpec) -> bool:
    members = lora.members(layer.module)
    return bool(lora.rank_of(layer.module)) and (not members or short_name(layer.name) in members)


def _matches(target: str, layer: Linear) -> bool:
    """A name of PEFT's means the language model alone, although a tower has a `q_proj` too."""
    if target in _OUR_NAMES:
        return layer.role in _OUR_NAMES[target]
    part, _, ending = target.partition(".")
    if part_of(target) == "llm":
        part, ending = "llm", "" if target == _PEFT_ALL else target
    return part_of(layer.module) == part and (not ending or f".{layer.name}".endswith(f".{ending}"))


def _no_such_target(target: str, layers: Sequence[Linear], spec: ModelSpec) -> ConfigError:
    ours = [name for name, roles in _OUR_NAMES.items() if any(x.role in roles for x in layers)]
    theirs = (
        short_name(layer.name) if layer.role else f"{part_of(layer.name)}.{short_name(layer.name)}"
        for layer in layers
    )
    parts = (part_of(layer.name) for layer in layers if not layer.role)
    names = dict.fromkeys([*ours, _PEFT_ALL, *parts, *theirs])
    return ConfigError(
        f"{_KEY}.target_modules has {target!r}, which matches no layer that can take an adapter. "
        + ("Experts take no adapters. " if spec.decoder.num_moe_experts else "")
        + f"Choose from: {', '.join(names)}."
    )
