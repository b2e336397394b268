"""The base of the families that keep their publisher's configuration, processor and tower."""

from dataclasses import replace
from typing import Any, ClassVar, TypeVar

import torch
from torch import nn

from nemo_mm.config.data_schema import DataConfig
from nemo_mm.config.model_spec import ImageTokens, ModelSpec, ProjectorSpec, VisionSpec
from nemo_mm.data.media.processor import MediaProcessor
from nemo_mm.data.text.templates import BOS, CONTENT, TEMPLATES, Template
from nemo_mm.errors import ConfigError
from nemo_mm.models.encoders.cost import tower_cost
from nemo_mm.models.family import (
    EncoderCost,
    ModelFamily,
    PublishedEncoder,
    VisionEncoder,
    hf_config,
    read_decoder,
    refuse_tiling,
)
from nemo_mm.models.published.processor import PublishedProcessor
from nemo_mm.models.published.settings import published_of, read_published
from nemo_mm.utils.hub import ModelFiles

Module = TypeVar("Module", bound=nn.Module)
_RESIZING_KEYS = ("image_aspect_ratio", "sep_image_conv_front")
_PIXEL_LIMITS = tuple(
    f"{kind}_{end}_pixels" for kind in ("image", "video") for end in ("min", "max")
)


class PublishedFamily(ModelFamily):
    """A family gives its tower's sizes, its encoder and its weights' names."""

    auto_class = "AutoModelForImageTextToText"
    Processor: ClassVar[type[PublishedProcessor]] = PublishedProcessor
    Encoder: ClassVar[Any]
    """A `PublishedEncoder` that is built from the spec and from whether to recompute."""
    data_keys: ClassVar[tuple[str, ...]] = ()
    """The keys for tiling and for pixel limits that `configure` honours. Others are refused."""

    def tower_sizes(self, config: Any) -> VisionSpec:
        """Describe the tower for the planner. This reads the names that most towers have."""
        vision = config.vision_config
        return sizes_of_tower(
            vision.model_type.removesuffix("_vision_model"),
            hidden_size=vision.hidden_size,
            ffn_hidden_size=vision.intermediate_size,
            num_layers=vision.num_hidden_layers,
            num_attention_heads=vision.num_attention_heads,
            patch_dim=_side(vision.patch_size),
            image_size=_side(vision.image_size),
        )

    def projector_sizes(self, config: Any) -> ProjectorSpec:
        return ProjectorSpec(linear_layers=2)

    def from_hf(self, config: Any, files: ModelFiles) -> ModelSpec:
        decoder = read_decoder(config.text_config.to_dict(), files.name)
        is_tied = bool(config.tie_word_embeddings)
        return ModelSpec(
            decoder=replace(decoder, share_embeddings_and_output_weights=is_tied),
            tower=self.tower_sizes(config),
            projector=self.projector_sizes(config),
            marks=ImageTokens(patch="<image>", start=[], end=[], keeps_ends=False),
            published=read_published(files),
        )

    def configure(self, spec: ModelSpec, data: DataConfig) -> ModelSpec:
        refuse_tiling(data, spec, *self.data_keys)
        if spec.audio or spec.lita:
            raise ConfigError(
                f"{spec.family} keeps its own processor, which has no place for "
                f"model.mm_cfg.{'audio_encoder' if spec.audio else 'use_lita'}. Remove the key."
            )
        for name in (*_RESIZING_KEYS, *_PIXEL_LIMITS):
            if getattr(data, name) not in (None, False, "square") and name not in self.data_keys:
                others = ", ".join(f"model.data.{key}" for key in self.data_keys)
                raise ConfigError(
                    f"model.data.{name} has no effect on {spec.family}, whose own processor lays "
                    f"out images. Remove the key. This family takes {others or 'no such key'}."
                )
        return spec

    def default_template(self, spec: ModelSpec, tokenizer: Any) -> Template | None:
        if tokenizer.encode("")[:1] == [tokenizer.bos_token_id]:  # the model never saw text without
            return replace(TEMPLATES["v1"], name="v1_with_bos", start=BOS, system=BOS + CONTENT)
        return TEMPLATES["v1"]

    def media_processor(self, spec: ModelSpec, data: DataConfig) -> MediaProcessor:
        return self.Processor(spec, data)

    def build_encoder(self, spec: ModelSpec, recompute: bool) -> VisionEncoder:
        encoder: PublishedEncoder = self.Encoder(spec, recompute)
        return encoder

    def encoder_cost(self, spec: ModelSpec, tower_trains: bool) -> EncoderCost:
        return tower_cost(spec, tower_trains)


def config_of(spec: ModelSpec) -> Any:
    """Return transformers' configuration of a published model."""
    return hf_config(published_of(spec).config, str(spec.family))


def sizes_of_tower(model_type: str, **sizes: int) -> VisionSpec:
    """Return a tower's spec with nothing but its sizes. All else is the processor's business."""
    unused: dict[str, Any] = {"activation": "", "norm_epsilon": 0.0, "mean": [], "std": []}
    sizes = {"used_layers": sizes["num_layers"], "class_token_length": 0} | sizes
    values: dict[str, Any] = unused | sizes
    return VisionSpec(model_type=model_type, short_side=None, **values)


def build_empty(kind: type[Module], config: Any, recompute: bool = False) -> Module:
    """Build a module of transformers on the default device, without drawing its weights.

    Its buffers, such as position ids and rotary frequencies, do get their values.
    """
    device = torch.get_default_device()
    with torch.device("meta"):
        module: Any = kind(config)
    if device.type != "meta":
        module.to_empty(device=device)
        for part in module.modules():
            if any(True for _ in part.buffers(recurse=False)):
                module._init_weights(part)
    if recompute:
        module.gradient_checkpointing_enable({"use_reentrant": False})
        module.disable_input_require_grads()  # else a frozen tower would build a graph
    built: Module = module
    return built


def _side(size: Any) -> int:
    return int(size if isinstance(size, int) else size[0])
