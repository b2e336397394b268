"""The interface through which weights are read by our names, whatever the files' format."""

from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from torch import Tensor

from nemo_mm.checkpoint.weight_files import Slices, WeightFiles
from nemo_mm.config.model_spec import ModelSpec, WeightSource
from nemo_mm.engine.shards import Shape
from nemo_mm.errors import WeightsError
from nemo_mm.utils.hub import WEIGHT_FILES


class Reader(ABC):
    file_patterns: ClassVar[tuple[str, ...]] = WEIGHT_FILES

    def __init__(self, origin: WeightSource, spec: ModelSpec, cache: Path) -> None:
        self.origin, self._spec, self._cache = origin, spec, cache
        self.known_tokens = spec.decoder.vocab_size
        """The number of vocab rows in this weight source's embedding."""

    def digest(self) -> str:
        source = self.origin.source
        return source.digest(source.weight_files(self.file_patterns), self._cache)

    @cached_property
    def has_quantized_files(self) -> bool:
        """Return whether bitsandbytes wrote the files, whose codes are read as float32 values."""
        is_model = self.origin.kind in ("transformers", "module")
        return is_model and bool(self._files().quantized)

    def holds(self, key: str) -> bool:
        """Return whether this weight source has the weight. If not, the next one is tried."""
        return True

    @abstractmethod
    def read(self, key: str, shape: Shape, slices: Slices) -> Tensor:
        """Read a slice of the weight with this name and whole shape, in its stored dtype."""

    def _files(self) -> WeightFiles:
        source = self.origin.source
        return WeightFiles(source.weight_files(self.file_patterns), source.name)


def surplus_error(name: str, origin: WeightSource) -> WeightsError:
    return WeightsError(
        f"{origin.source.name} has the weight {name}, for which this projector has no place. "
        "Set model.mm_cfg.mm_mlp_adapter_type to match."
    )
