"""Read transformers' and PEFT's files, through the family's weight map."""

from pathlib import Path

from torch import Tensor

from nemo_mm.checkpoint.reader import Reader, surplus_error
from nemo_mm.checkpoint.weight_files import Slices
from nemo_mm.config.model_spec import ModelSpec, WeightSource, part_of
from nemo_mm.engine.shards import Shape
from nemo_mm.models.family import FAMILIES, family_of, language_family_of
from nemo_mm.models.weight_map import RowMapping, whole_tensor

# A part -> the end of one of its weights' names. A part that was saved alone, or by another class
# or version of transformers, is found by it.
_ANCHORS = {
    "tower": "embeddings.patch_embedding.weight",
    "audio_tower": "conv1.weight",
    "llm": "embed_tokens.weight",
}


def hf_rows(spec: ModelSpec, key: str, rows: int) -> list[RowMapping]:
    """Return the row mappings of one of our weights, by the names that a `WeightMap` takes."""
    if part_of(key) in ("llm", "adapter"):
        return language_family_of(spec.decoder).decoder_rows(spec.decoder, key, rows)
    return whole_tensor(key, rows)


class TransformersReader(Reader):
    def __init__(self, origin: WeightSource, spec: ModelSpec, cache: Path) -> None:
        super().__init__(origin, spec, cache)
        self.files = self._files()
        self.prefixes = {
            part: (self.files.find(name) or name).removesuffix(name)
            for part, name in _ANCHORS.items()
        }
        self._map = family_of(spec).weight_map(spec)

    def read(self, key: str, shape: Shape, slices: Slices) -> Tensor:
        mappings = [
            mapping._replace(name=self._stored_name(mapping.name))
            for mapping in hf_rows(self._spec, key, shape[0])
        ]
        return self.files.gather(mappings, shape, slices)

    def _stored_name(self, name: str) -> str:
        start, _, rest = name.partition(".")
        if start == "projector":
            return self._projector_name(name) or name
        if (in_family := self._map.file_name(name)) in self.files:
            return in_family
        part = "llm" if start == "model" else start
        return (
            self.prefixes[part] + rest if part in self.prefixes else self.files.find(name) or name
        )

    def _projector_name(self, key: str) -> str | None:
        """Find a projector's weight, which `pretrain_mm_mlp_adapter` may take from any family."""
        spec = self._spec
        maps = [self._map, *(family().weight_map(spec) for family in FAMILIES.built_in.values())]

        def find(name: str) -> str | None:
            return self.files.find(
                *(spelling for table in maps for spelling in table.spellings(name))
            )

        depth = spec.projector.linear_layers + spec.projector.norm
        if surplus := find(f"projector.{2 * depth}.weight"):
            raise surplus_error(surplus, self.origin)
        return find(key)


class PeftReader(TransformersReader):
    file_patterns = ("adapter_model.safetensors",)

    def holds(self, key: str) -> bool:
        """Return whether the file has the weight. The others are in the adapters' base model."""
        if part_of(key) == "projector":
            return self._projector_name(key) is not None
        return part_of(key) == "adapter"

    def _stored_name(self, name: str) -> str:
        if name.startswith("projector."):
            return super()._stored_name(name)
        return self.files.find(name.removeprefix("model.")) or name
