"""Read and write transformers' tensors, through the family's weight map."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from nemo_mm.checkpoint.fused_experts import separate_experts
from nemo_mm.checkpoint.reader import Reader, surplus_error
from nemo_mm.checkpoint.weight_files import Slices
from nemo_mm.config.model_spec import ModelSpec, Vocabulary, WeightSource, part_of
from nemo_mm.engine.shards import Shape
from nemo_mm.errors import WeightsError
from nemo_mm.models.family import FAMILIES, family_of, language_family_of
from nemo_mm.models.weight_list import list_weights
from nemo_mm.models.weight_map import RowMapping, whole_tensor
from nemo_mm.utils.console import counted

log = logging.getLogger(__name__)
# A part -> the end of one of its weights' names. A part that was saved alone, or by another class
# or version of transformers, is found by it.
_ANCHORS = {
    "tower": "embeddings.patch_embedding.weight",
    "audio_tower": "conv1.weight",
    "llm": "embed_tokens.weight",
}
# Older versions of transformers stored these buffers, whose values follow from the configuration.
_BUFFERS = (".position_ids", ".inv_freq")
_COMPARED_ROWS = 64


def hf_rows(spec: ModelSpec, key: str, rows: int) -> list[RowMapping]:
    """Return the row mappings of one of our weights, by the names that a `WeightMap` takes."""
    if part_of(key) == "llm":
        return language_family_of(spec.decoder).decoder_rows(spec.decoder, key, rows)
    return whole_tensor(key, rows)


def hf_tensors(
    spec: ModelSpec, tensors: Iterable[tuple[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    """Turn our whole weights into transformers' tensors, by the names that a `WeightMap` takes."""
    for key, tensor in tensors:
        yield from split_rows(tensor, hf_rows(spec, key, len(tensor)))


def split_rows(tensor: Tensor, mappings: list[RowMapping]) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor that the mappings name, cut out of one of ours."""
    for name in dict.fromkeys(mapping.name for mapping in mappings):
        ranges = (mapping for mapping in mappings if mapping.name == name)
        yield name, torch.cat([tensor.narrow(0, m.our_start, m.rows) for m in ranges])


class TransformersReader(Reader):
    def __init__(self, origin: WeightSource, spec: ModelSpec, cache: Path) -> None:
        super().__init__(origin, spec, cache)
        self.files = self._files()
        self._is_carried_over = partial(family_of(spec).is_carried_over, spec)
        self.expert_form = separate_experts(self.files, spec.decoder, self._is_carried_over)
        self.prefixes = {
            part: (self.files.find(name) or name).removesuffix(name)
            for part, name in _ANCHORS.items()
        }
        self._map = family_of(spec).weight_map(spec)
        if spec.published and "llm" in origin.parts:
            self._check_all_are_known()
        elif "llm" in origin.parts:
            self._warn_of_surplus_in_layers()

    def read(self, key: str, shape: Shape, slices: Slices) -> Tensor:
        mappings = [
            mapping._replace(name=self._stored_name(mapping.name))
            for mapping in hf_rows(self._spec, key, shape[0])
        ]
        return self.files.gather(mappings, shape, slices)

    def carried_over(self) -> list[str]:
        """List the stored weights that we never build, and that an export gets as they are."""
        return list(filter(self._is_carried_over, self.files.names()))

    def _check_all_are_known(self) -> None:
        """Refuse files with a weight that the family would leave out of the computation."""
        spec = replace(self._spec, lora=None)
        head = self._stored_name("lm_head.weight")
        if spec.decoder.share_embeddings_and_output_weights and head in self.files:
            self._check_tied(head)
        if surplus := [name for name in self._surplus(spec) if name != head]:
            raise WeightsError(
                f"{self.origin.source.name} has {counted(len(surplus), 'weight')} that the family "
                f"{spec.family} does not know, such as {surplus[0]}. Check that config.json "
                "belongs to these files, or set model.route=transformers."
            )

    def _warn_of_surplus_in_layers(self) -> None:
        """A language model may be taken out of any file, so only its own layers are checked."""
        layers = f"{self.prefixes['llm']}layers."
        names = self._surplus(ModelSpec(decoder=self._spec.decoder))
        if surplus := [name for name in names if name.startswith(layers)]:
            log.warning(
                "%s has %s that its config.json has no place for, such as %s. They are "
                "left out of training and of exports.",
                *(self.origin.source.name, counted(len(surplus), "weight"), surplus[0]),
            )

    def _surplus(self, spec: ModelSpec) -> list[str]:
        """List the stored weights that a model of this spec neither reads nor carries over."""
        shapes = list_weights(spec, Vocabulary(size=spec.decoder.vocab_size)).all()
        known = set(self.carried_over()) | {
            self._stored_name(mapping.name)
            for key, shape in shapes.items()
            for mapping in hf_rows(spec, key, shape[0])
        }
        return [n for n in self.files.names() if n not in known and not n.endswith(_BUFFERS)]

    def _check_tied(self, head: str) -> None:
        embedding = self._stored_name("model.embed_tokens.weight")
        rows = (slice(0, _COMPARED_ROWS),)
        if not self.files.read(head, rows).equal(self.files.read(embedding, rows)):
            raise WeightsError(
                f"The config.json of {self.origin.source.name} ties {head} to the embedding, but "
                "the files hold different values. Set tie_word_embeddings to false there."
            )

    def _stored_name(self, name: str) -> str:
        if self._spec.published:
            stored = (spelling for spelling in self._map.spellings(name) if spelling in self.files)
            if found := next(stored, None):
                return found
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
