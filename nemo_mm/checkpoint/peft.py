"""Translate between our adapters and the tensors in PEFT's files."""

from collections.abc import Iterable, Iterator

from torch import Tensor

from nemo_mm.checkpoint.hf import TransformersReader, hf_tensors
from nemo_mm.config.model_spec import ModelSpec, part_of


def peft_tensors(
    spec: ModelSpec, tensors: Iterable[tuple[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    return hf_tensors(spec, tensors)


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
