"""The interface of a model family, and the registry in which the rest of the code finds one."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any, ClassVar, NamedTuple, cast

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from nemo_mm.config.data_schema import DataConfig
from nemo_mm.config.model_spec import DecoderSpec, ModelSpec
from nemo_mm.data.media.processor import MediaProcessor
from nemo_mm.data.sample import MediaItem
from nemo_mm.errors import ConfigError, first_line
from nemo_mm.models.route import Route
from nemo_mm.models.weight_map import RowMapping, WeightMap
from nemo_mm.utils.hub import ModelFiles
from nemo_mm.utils.registry import Registry, check_subclass, subclasses_in

ASSEMBLED = "llava"
"""The family of a model whose encoders and language model come from different places."""
PLAIN = "transformers"
"""The family of a model that transformers' own module computes."""
_AS_A_WHOLE = "It may still train whole, as model.restore_from_path with model.route=transformers."
_TILING_KEYS = {
    "do_image_splitting": "SmolVLM and Idefics3",
    "image_longest_edge": "SmolVLM and Idefics3",
    "crop_to_patches": "InternVL, LLaVA and models from parts",
    "max_patches": "InternVL, LLaVA and models from parts",
    "image_do_pan_and_scan": "Gemma 3",
}


class VisionEncoder(nn.Module):
    """A tower and its projector. Their weights' names begin with `tower.` and `projector.`.

    The work is in two halves, because tensor ranks divide the first among them, and a frozen
    tower's output is cached. Every trained parameter must take part in every call.
    """

    tower: nn.Module

    def encode(self, pixels: Tensor) -> Tensor:
        """Run the tower, from [frames, height, width, 3] to [frames, patches, tower's width]."""
        raise NotImplementedError

    def output_shape(self, item: MediaItem) -> tuple[int, int]:
        """Return the patches and the width that `encode` gives for one frame of this item."""
        raise NotImplementedError

    def project(self, encoded: Sequence[Tensor], items: Sequence[MediaItem]) -> Tensor:
        """Turn what `encode` gave for each item into all their features [features, hidden size].

        An image may come with no frames: that is how a batch without any reaches the projector.
        """
        raise NotImplementedError


class PublishedEncoder(VisionEncoder):
    """An encoder of what a published processor gives. It takes items whole, each as one frame.

    So `project` gets [1, item.patches, width] for each item, and `encode` is not used.
    """

    width: int
    """The width of what `encode_items` gives."""

    def encode_items(
        self,
        inputs: Sequence[Mapping[str, NDArray[Any]]],
        items: Sequence[MediaItem],
        put: Callable[[NDArray[Any]], Tensor],
    ) -> Tensor:
        """Run the tower once on all items, and return [patches of all items, width].

        `inputs` has the processor's outputs for each item, and `put` copies one to the device.
        """
        raise NotImplementedError

    def blank(self) -> tuple[dict[str, NDArray[Any]], MediaItem]:
        """Return a small image, which reaches every weight in a micro-batch that has no media."""
        raise NotImplementedError

    def output_shape(self, item: MediaItem) -> tuple[int, int]:
        return item.patches, self.width


class EncoderCost(NamedTuple):
    """What one image or video frame costs in training, for MFU, balancing and the planner."""

    flops: float = 0.0
    """Forward and backward, of the tower and the projector."""
    num_layers: int = 0
    layer_activations: float = 0.0
    """The values that one of the tower's layers keeps for its backward pass."""
    layer_inputs: float = 0.0
    """The values that it keeps if it is recomputed."""
    projector_activations: float = 0.0


class ExportFacts(NamedTuple):
    """What is known only once an export's tokenizer and weights are."""

    image_token_id: int | None
    weight_names: Sequence[str]


class ModelFamily(Route):
    """All that is particular to one kind of model. This base class has no encoders."""

    model_types: ClassVar[tuple[str, ...]] = ()
    """For a built-in family, the values of `model_type` in `config.json` that it reads."""
    auto_class: ClassVar[str] = "AutoModelForCausalLM"
    """The class of transformers that loads an export."""
    image_token: ClassVar[str | None] = None
    """The token at which transformers' model puts the features. An export's tokenizer gets it."""

    def from_hf(self, config: Any, files: ModelFiles) -> ModelSpec:
        """Describe the model that has this transformers configuration. No weight is read."""
        raise NotImplementedError

    def configure(self, spec: ModelSpec, data: DataConfig) -> ModelSpec:
        """Return the model with the settings that change its processor, such as tiling."""
        refuse_tiling(data, spec)
        return spec

    def to_hf(self, spec: ModelSpec, text_config: Any, export: ExportFacts) -> Any:
        """Return the configuration of an export, given that of its language model."""
        raise NotImplementedError

    def processor_files(self, spec: ModelSpec) -> dict[str, dict[str, Any]]:
        """Return the JSON files that describe an export's processor, by their names."""
        return {}

    def unexportable(self, spec: ModelSpec) -> str | None:
        """Name what transformers' class cannot express of this model, if there is anything."""
        return None

    def weight_map(self, spec: ModelSpec) -> WeightMap:
        """Return the one table of names that serves loading, export and PEFT's adapters."""
        return WeightMap()

    def media_processor(self, spec: ModelSpec, data: DataConfig) -> MediaProcessor:
        return MediaProcessor()

    def build_encoder(self, spec: ModelSpec, recompute: bool) -> VisionEncoder:
        """Build on torch's default device, which may be `meta`. The weights are filled later."""
        raise NotImplementedError

    def linear_layers(self, spec: ModelSpec) -> list[str]:
        """List the linear layers of torch's own kind that may take adapters, by our names."""
        if not spec.tower:
            return []
        with torch.device("meta"):
            encoder = self.build_encoder(spec, recompute=False)
        return [name for name, layer in encoder.named_modules() if type(layer) is nn.Linear]

    def encoder_cost(self, spec: ModelSpec, tower_trains: bool) -> EncoderCost:
        return EncoderCost()

    def chat_template_image(self, spec: ModelSpec) -> str:
        """Return what an export's chat template writes for an image. Its processor expands it."""
        return "<image>"

    def is_unused(self, key: str) -> bool:
        """Return whether a pretrained tower's weight that we never build is copied into exports."""
        return False

    def is_carried_over(self, spec: ModelSpec, name: str) -> bool:
        """Return whether a published model's stored weight is never built, but is exported."""
        return False

    def without_unused_layers(self, spec: ModelSpec) -> tuple[ModelSpec, dict[str, Tensor]]:
        """Return the model to export without such weights, and any that transformers needs."""
        return spec, {}


class LanguageFamily(ModelFamily):
    """A family of language models, which may also be the decoder of any other family."""

    def decoder_from_hf(self, config: Any) -> DecoderSpec:
        raise NotImplementedError

    def decoder_to_hf(self, decoder: DecoderSpec) -> Any:
        """Return transformers' configuration, or None if no class there computes this decoder."""
        raise NotImplementedError

    def decoder_rows(self, decoder: DecoderSpec, key: str, rows: int) -> list[RowMapping]:
        """Say where the rows of one of our weights lie in transformers' causal language model."""
        raise NotImplementedError

    def from_hf(self, config: Any, files: ModelFiles) -> ModelSpec:
        return ModelSpec(decoder=read_decoder(config.to_dict(), files.name))

    def to_hf(self, spec: ModelSpec, text_config: Any, export: ExportFacts) -> Any:
        return text_config


def refuse_tiling(data: DataConfig, spec: ModelSpec, *supported: str) -> None:
    """Raise if the settings ask for a way of cutting up images that this model lacks."""
    for name, owners in _TILING_KEYS.items():
        if getattr(data, name) not in (None, False, "auto") and name not in supported:
            raise ConfigError(
                f"model.data.{name} is for {owners}, and this model is of the family "
                f"{spec.family or spec.decoder.family}. Remove the key."
            )


def _built_in() -> dict[str, type[ModelFamily]]:
    families = subclasses_in("nemo_mm.models.families", ModelFamily)
    return {name: family for family in families for name in family.model_types}


FAMILIES: Registry[type[ModelFamily]] = Registry("family", _built_in)


def register_family(model_type: str, family: type[ModelFamily]) -> None:
    """Let a class read the models whose `config.json` has this `model_type`."""
    check_subclass(family, ModelFamily, "register_family")
    FAMILIES.register(model_type, family)


def family_of(spec: ModelSpec) -> ModelFamily:
    return _stored_family(spec.family or spec.decoder.family)


def language_family_of(decoder: DecoderSpec) -> LanguageFamily:
    return cast(LanguageFamily, _stored_family(decoder.family))


def _stored_family(name: str) -> ModelFamily:
    if name == PLAIN:  # like the registered families, it builds on this module
        return importlib.import_module("nemo_mm.models.plain.family").PlainFamily()
    if name not in FAMILIES:
        raise ConfigError(
            f"This model is of the family {name!r}, which a plugin added. Name that plugin in "
            "model.data.plugins."
        )
    return FAMILIES[name]()


def read_decoder(values: dict[str, Any], origin: str) -> DecoderSpec:
    """Describe the language model that has this content in its `config.json`."""
    names = [name for name, family in FAMILIES.items() if issubclass(family, LanguageFamily)]
    if values.get("is_encoder_decoder"):
        raise ConfigError(f"{origin} is an encoder-decoder model. {_AS_A_WHOLE}")
    if values.get("model_type") not in names:
        raise ConfigError(
            f"{origin} has the architecture {values.get('model_type')!r}, which is not supported "
            f"as a language model. Supported: {', '.join(names)}. {_AS_A_WHOLE}"
        )
    config = hf_config(values, origin)
    try:
        return cast(LanguageFamily, FAMILIES[values["model_type"]]()).decoder_from_hf(config)
    except (ConfigError, KeyError, TypeError) as error:  # the last two for an incomplete file
        raise ConfigError(f"Cannot use {origin}: {first_line(error)}.") from error


def hf_config(values: dict[str, Any], origin: str) -> Any:
    """Let transformers fill in what a `config.json` leaves to its defaults."""
    from transformers import AutoConfig

    if "quantization_config" in values:
        raise ConfigError(
            f"{origin} is quantised, and not by bitsandbytes. Use the model's 16- or 32-bit "
            "weights; model.peft.quantization_bit quantises those while they load."
        )
    try:
        return AutoConfig.for_model(**deepcopy(values))  # it rewrites older sections in place
    except Exception as error:  # transformers validates with exceptions of several libraries
        raise ConfigError(f"Cannot use {origin}: {first_line(error)}.") from error
