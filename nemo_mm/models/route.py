"""What differs between a model on Megatron's layers and one that transformers' module computes."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from torch import Tensor

from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.model_spec import ModelSpec
from nemo_mm.data.processor import Processor
from nemo_mm.data.text.templates import Template
from nemo_mm.engine.shards import Shape
from nemo_mm.errors import ConfigError


class Route:
    """Every family inherits these answers, which hold for Megatron's layers.

    Only the plain route's family overrides them, so they are no part of a plugin's interface.
    """

    auto_class: ClassVar[str]

    def fit_settings(self, model: ModelConfig, spec: ModelSpec) -> ModelConfig:
        """Refuse settings that the model cannot run with, and return those that it is to use."""
        if model.route == "transformers":
            raise ConfigError(
                "model.route=transformers needs a whole model in model.restore_from_path, not "
                "parts or a run on Megatron's layers. Export such a run, or remove the key."
            )
        return model

    def notices(self, model: ModelConfig, spec: ModelSpec) -> Iterable[str]:
        """Return what a run's summary says of how the model is computed."""
        return ()

    def default_template(self, spec: ModelSpec, tokenizer: Any) -> Template | None:
        """Return the template that `auto` means if the tokenizer has none."""
        return None

    def processor_class(self, spec: ModelSpec) -> type[Processor]:
        return Processor

    def own_weights(self, spec: ModelSpec, vocabulary_size: int) -> dict[str, Shape] | None:
        """List all weights, if the family builds the whole model itself."""
        return None

    def is_transposed(self, spec: ModelSpec, layer: str) -> bool:
        """Return whether the weight of one of the `linear_layers` is [inputs, outputs]."""
        return False

    def as_stored(
        self, spec: ModelSpec, tensors: Iterable[tuple[str, Tensor]]
    ) -> Iterator[tuple[str, Tensor]]:
        """Make any change to an export's tensors that a `WeightMap` cannot express."""
        return iter(tensors)

    def loader_class(self, spec: ModelSpec) -> str:
        """Return `auto_class`, in a family whose models do not all have the same."""
        return self.auto_class
