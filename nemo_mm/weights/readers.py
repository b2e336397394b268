"""For each kind of origin, a reader that gives weights by our names."""

import re
from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar

from torch import Tensor

from nemo_mm import archives
from nemo_mm.config.architecture import Architecture, Origin, part_of
from nemo_mm.config.weight_list import EMBEDDING, OUTPUT, Shape
from nemo_mm.engine.tensor_files import StoredTensors
from nemo_mm.errors import WeightsError
from nemo_mm.hub import WEIGHT_FILES
from nemo_mm.weights import names
from nemo_mm.weights.files import Slices, WeightFiles, check_shape


class Reader(ABC):
    file_patterns: ClassVar[tuple[str, ...]] = WEIGHT_FILES

    def __init__(self, origin: Origin, architecture: Architecture, cache: Path) -> None:
        self.origin, self._architecture, self._cache = origin, architecture, cache
        self.known_tokens = architecture.decoder.vocab_size
        """The rows of the embedding that it has."""

    def digest(self) -> str:
        source = self.origin.source
        return source.digest(source.weight_files(self.file_patterns), self._cache)

    def holds(self, key: str) -> bool:
        """False lets the next origin have its turn."""
        return True

    @abstractmethod
    def read(self, key: str, shape: Shape, slices: Slices) -> Tensor:
        """A box of the weight that has this name and whole shape, in the type it is stored in."""

    def _files(self) -> WeightFiles:
        source = self.origin.source
        return WeightFiles(source.weight_files(self.file_patterns), source.name)


# A part -> the name of one of its weights, by which the part's prefix is found.
_ANCHORS = {
    "tower": "embeddings.patch_embedding.weight",
    "audio_tower": "conv1.weight",
    "llm": "embed_tokens.weight",
}


class TransformersReader(Reader):
    def __init__(self, origin: Origin, architecture: Architecture, cache: Path) -> None:
        super().__init__(origin, architecture, cache)
        self.files = self._files()
        self.prefixes = {
            part: (self.files.find(name) or name).removesuffix(name)
            for part, name in _ANCHORS.items()
        }

    def read(self, key: str, shape: Shape, slices: Slices) -> Tensor:
        return self.files.gather(self._stripes(key, shape[0]), shape, slices)

    def _stripes(self, key: str, rows: int) -> list[names.Stripe]:
        part, decoder = part_of(key), self._architecture.decoder
        if part in ("llm", "adapter"):
            stripes = names.decoder_stripes(key, rows, decoder)
            return [stripe._replace(name=self._in_decoder(stripe.name)) for stripe in stripes]
        if part in self.prefixes:
            return names.whole(self.prefixes[part] + key.removeprefix(f"{part}."), rows)
        spellings = self._spellings(key) if part == "projector" else [key]
        return names.whole(self.files.find(*spellings) or spellings[0], rows)

    def _in_decoder(self, name: str) -> str:
        if name.startswith("model."):
            return self.prefixes["llm"] + name.removeprefix("model.")
        return self.files.find(name) or name

    def _spellings(self, key: str) -> list[str]:
        number, kind = key.split(".")[1:]
        depth = self._architecture.projector.linear_layers + self._architecture.projector.norm
        stems = (f"projector.{2 * depth}", f"mm_projector.{2 * depth}", f"linear_{depth + 1}")
        if surplus := self.files.find(*(f"{stem}.weight" for stem in stems)):
            raise _surplus(surplus, self.origin)
        single = [f"mm_projector.{kind}", f"modality_projection.proj.{kind}"] * (number == "0")
        return [
            key,
            f"mm_{key}",
            f"multi_modal_projector.linear_{int(number) // 2 + 1}.{kind}",
            *single,
        ]


def _surplus(name: str, origin: Origin) -> WeightsError:
    return WeightsError(
        f"{origin.source.name} has the weight {name}, for which this projector has no place. "
        "Set model.mm_cfg.mm_mlp_adapter_type to match."
    )


class PeftReader(TransformersReader):
    file_patterns = ("adapter_model.safetensors",)

    def holds(self, key: str) -> bool:
        """The rest is in the model that the adapters belong to."""
        is_projector = part_of(key) == "projector" and self.files.find(*self._spellings(key))
        return part_of(key) == "adapter" or bool(is_projector)

    def _in_decoder(self, name: str) -> str:
        return self.files.find(name.removeprefix("model.")) or name


_OPEN_CLIP_NAMES = {
    "embeddings.class_embedding": "class_embedding",
    "embeddings.patch_embedding.": "conv1.",
    "embeddings.position_embedding.weight": "positional_embedding",
    "pre_layrnorm.": "ln_pre.",
    "encoder.layers.": "transformer.resblocks.",
    "layer_norm": "ln_",
    "self_attn.": "attn.",
    "mlp.fc1.": "mlp.c_fc.",
    "mlp.fc2.": "mlp.c_proj.",
}


class OpenClipReader(Reader):
    file_patterns = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")

    def __init__(self, origin: Origin, architecture: Architecture, cache: Path) -> None:
        super().__init__(origin, architecture, cache)
        self.files = self._files()

    def read(self, key: str, shape: Shape, slices: Slices) -> Tensor:
        name = key.replace("tower.", "visual.")
        for ours, theirs in _OPEN_CLIP_NAMES.items():
            name = name.replace(ours, theirs)
        if not (joined := re.search(r"\b([qkv])_proj\.", name)):
            return self.files.gather(
                names.whole(self.files.find(name) or name, shape[0]), shape, slices
            )
        name = name.replace(joined[0], "in_proj_")
        name = self.files.find(name) or name
        check_shape(name, self.files.shape(name), (3 * shape[0], *shape[1:]), self.files.origin)
        return self.files.read(name).chunk(3)["qkv".index(joined[1])][slices]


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
    def __init__(self, origin: Origin, architecture: Architecture, cache: Path) -> None:
        super().__init__(origin, architecture, cache)
        folder = archives.unpack_weights(Path(origin.source.name), cache)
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
        depth = self._architecture.projector.linear_layers + self._architecture.projector.norm
        if part_of(key) == "projector" and (
            surplus := self._names.get(f"projector.{2 * depth}.weight")
        ):
            raise _surplus(surplus, self.origin)
        layer = re.match(r"decoder\.layers\.(\d+)\.", key)
        if key not in self._names and layer:  # all layers are stacked on a first axis
            key, at = key.replace(layer[0], "decoder.layers."), int(layer[1])
            stacked = (self._architecture.decoder.num_layers, *shape)
            return self._read(key, stacked, (slice(at, at + 1), *slices))[0]
        return self._read(key, shape, slices)

    def _read(self, key: str, shape: Shape, slices: Slices) -> Tensor:
        if (name := self._names.get(key)) is None:
            raise WeightsError(f"The weight {key} is missing from {self._name}.")
        found = self._stored.shape(name)
        if key in (EMBEDDING, OUTPUT):  # with padding rows
            found = (min(found[0], shape[0]), *found[1:])
        check_shape(name, found, shape, self._name)
        return self._stored.read(name, slices)


def _from_nemo(name: str) -> str:
    for pattern, ours in _NEMO_NAMES.items():
        name = re.sub(pattern, ours, name)
    return name
