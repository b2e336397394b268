"""InternVL, in the form of its `-hf` repositories: tiles, a pixel shuffle and an MLP."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from einops import rearrange
from numpy.typing import NDArray
from torch import Tensor

from nemo_mm.config.data_schema import DataConfig
from nemo_mm.config.model_spec import ModelSpec, ProjectorSpec
from nemo_mm.data.media.processor import VisibleRegion
from nemo_mm.data.sample import MediaItem
from nemo_mm.errors import ConfigError
from nemo_mm.models.family import PublishedEncoder
from nemo_mm.models.published.family import PublishedFamily, build_empty, config_of
from nemo_mm.models.published.processor import PublishedProcessor
from nemo_mm.models.published.settings import with_settings
from nemo_mm.models.weight_map import WeightMap
from nemo_mm.utils.hub import ModelFiles


class InternVlProcessor(PublishedProcessor):
    def feature_tokens(self) -> set[str]:
        return {self.hf.image_token}  # a video's frames are written as images

    def options(self, item: MediaItem) -> dict[str, Any]:
        # The processor tiles by default, whatever the image processor's own setting is.
        is_off = item.kind == "image" and self.settings["image_processor"].get(_UNTILED)
        return {"crop_to_patches": False} if is_off else {}

    def visible_region(self, width: int, height: int) -> VisibleRegion:
        side = self.hf.image_processor.size
        return VisibleRegion(width, height, (0, 0, width, height), (side.width, side.height))


_UNTILED = "nemo_mm_untiled"


class InternVlEncoder(PublishedEncoder):
    def __init__(self, spec: ModelSpec, recompute: bool) -> None:
        from transformers.models.internvl import modeling_internvl as theirs

        super().__init__()
        config = config_of(spec)
        config.vision_config._attn_implementation = "sdpa"
        self.tower = build_empty(theirs.InternVLVisionModel, config.vision_config, recompute)
        self.projector = theirs.InternVLMultiModalProjector(config)
        self.width, self._size = (
            config.vision_config.hidden_size,
            config.vision_config.image_size[0],
        )
        self._side = self._size // config.vision_config.patch_size[0]
        self._merged = spec.projector.merged_side

    def encode_items(
        self,
        inputs: Sequence[Mapping[str, NDArray[Any]]],
        items: Sequence[MediaItem],
        put: Callable[[NDArray[Any]], Tensor],
    ) -> Tensor:
        tiles = put(np.concatenate([item["pixel_values"] for item in inputs]))
        hidden = self.tower(tiles.to(self.projector.linear_1.weight.dtype)).last_hidden_state
        return hidden[:, 1:].flatten(0, 1)  # without the class token

    def project(self, encoded: Sequence[Tensor], items: Sequence[MediaItem]) -> Tensor:
        cells = rearrange(
            torch.cat(list(encoded), 1)[0],
            "(tile row y column x) d -> (tile row column) (y x d)",
            **dict.fromkeys(("y", "x"), self._merged),
            **dict.fromkeys(("row", "column"), self._side // self._merged),
        )
        return self.projector(cells)

    def blank(self) -> tuple[dict[str, NDArray[Any]], MediaItem]:
        pixels = np.zeros((1, 3, self._size, self._size), np.float32)
        return {"pixel_values": pixels}, MediaItem("image", None, 1, patches=self._side**2)


class InternVlFamily(PublishedFamily):
    model_types = ("internvl",)
    Processor, Encoder = InternVlProcessor, InternVlEncoder
    data_keys = ("crop_to_patches", "max_patches")

    def from_hf(self, config: Any, files: ModelFiles) -> ModelSpec:
        if (config.vision_feature_layer, config.vision_feature_select_strategy) != (-1, "default"):
            raise ConfigError(
                f"{files.name} is an InternVL that does not take its features from the tower's "
                "last layer, without the class token."
            )
        spec = super().from_hf(config, files)
        assert spec.tower is not None
        return replace(spec, tower=replace(spec.tower, class_token_length=1))

    def projector_sizes(self, config: Any) -> ProjectorSpec:
        side = round(1 / config.downsample_ratio)
        return ProjectorSpec(linear_layers=2, merged_side=side, norm=True)

    def configure(self, spec: ModelSpec, data: DataConfig) -> ModelSpec:
        untiled = None if data.crop_to_patches is None else not data.crop_to_patches
        settings = {_UNTILED: untiled, "max_patches": data.max_patches}
        return with_settings(super().configure(spec, data), "image_processor", **settings)

    def weight_map(self, spec: ModelSpec) -> WeightMap:
        encoder = {"tower.": "vision_tower.", "projector.": "multi_modal_projector."}
        return WeightMap(
            files={"model.": "language_model.model.", "lm_head.": "language_model.lm_head."}
            | encoder,
            modules={"model.": "model.language_model.", "lm_head.": "lm_head."}
            | {ours: f"model.{theirs}" for ours, theirs in encoder.items()},
        )
