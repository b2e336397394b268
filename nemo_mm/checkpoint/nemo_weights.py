"""Read the weights in a `.nemo` archive, as NeMo saved them with or without Megatron-Core."""

import re
from pathlib import Path

from torch import Tensor

from nemo_mm.checkpoint import nemo_unpacking
from nemo_mm.checkpoint.reader import Reader, surplus_error
from nemo_mm.checkpoint.weight_files import Slices, WeightFiles, check_shape
from nemo_mm.config.model_spec import ModelSpec, WeightSource, part_of
from nemo_mm.engine.shards import Shape
from nemo_mm.engine.tensor_files import StoredTensors
from nemo_mm.errors import WeightsError
from nemo_mm.models.weight_list import EMBEDDING, OUTPUT

# Patterns in NeMo's names, with and without Megatron-Core -> ours.
_NEMO_NAMES = {
    r"^model\.(module\.)?(language_model\.)?": "",
    r"^embedding\..*\.mm_projector\.(module\.)?": "projector.",
    r"^projector\.(?=weight|bias)": "projector.0.",
    r"^embedding\.word_embeddings\.vision_encoder\.(vision_model\.)?": "tower.",
    r"^encoder\.": "decoder.",
    r"query_key_value\.": "linear_qkv.",
    r"self_attention\.dense\.": "self_attention.linear_proj.",
    r"dense_h_to_4h\.": "linear_fc1.",
    r"dense_4h_to_h\.": "linear_fc2.",
    r"input_layernorm\.": "self_attention.linear_qkv.layer_norm_",
    r"(post_attention|pre_mlp)_layernorm\.": "mlp.linear_fc1.layer_norm_",
    r"adapter_layer\.lora_kqv_adapter\.": "linear_qkv.lora.",
    r"adapter_layer\.lora_dense_attention_adapter\.": "linear_proj.lora.",
    r"adapter_layer\.lora_hto4h_adapter\.": "linear_fc1.lora.",
    r"adapter_layer\.lora_4htoh_adapter\.": "linear_fc2.lora.",
    r"linear_in\.weight": "down",
    r"linear_out\.weight": "up",
}


class NemoReader(Reader):
    def __init__(self, origin: WeightSource, spec: ModelSpec, cache: Path) -> None:
        super().__init__(origin, spec, cache)
        folder = nemo_unpacking.unpack_weights(Path(origin.source.name), cache)
        self._name = origin.source.name
        self._stored: WeightFiles | StoredTensors
        if (folder / "model_weights/.metadata").exists():
            self._stored = StoredTensors(folder / "model_weights")
        elif (folder / "model_weights.ckpt").exists():
            self._stored = WeightFiles([folder / "model_weights.ckpt"], self._name)
        else:
            raise WeightsError(f"{self._name} holds neither model_weights.ckpt nor model_weights/.")
        self._names = {_from_nemo(name): name for name in self._stored.names()}
        self._parts = set(map(part_of, self._names))

    def holds(self, key: str) -> bool:
        return part_of(key) in self._parts

    def read(self, key: str, shape: Shape, slices: Slices) -> Tensor:
        depth = self._spec.projector.linear_layers + self._spec.projector.norm
        if part_of(key) == "projector" and (
            surplus := self._names.get(f"projector.{2 * depth}.weight")
        ):
            raise surplus_error(surplus, self.origin)
        layer = re.match(r"decoder\.layers\.(\d+)\.", key)
        if key not in self._names and layer:  # all layers are stacked on a first axis
            key, at = key.replace(layer[0], "decoder.layers."), int(layer[1])
            stacked = (self._spec.decoder.num_layers, *shape)
            return self._read(key, stacked, (slice(at, at + 1), *slices))[0]
        return self._read(key, shape, slices)

    def _read(self, key: str, shape: Shape, slices: Slices) -> Tensor:
        if (name := self._names.get(key)) is None:
            raise WeightsError(f"The weight {key} is missing from {self._name}.")
        stored_shape = self._stored.shape(name)
        if key in (EMBEDDING, OUTPUT):  # with padding rows
            stored_shape = (min(stored_shape[0], shape[0]), *stored_shape[1:])
        check_shape(name, stored_shape, shape, self._name)
        return self._stored.read(name, slices)


def _from_nemo(name: str) -> str:
    for pattern, ours in _NEMO_NAMES.items():
        name = re.sub(pattern, ours, name)
    return name
