"""InternVL, in the form of its `-hf` repositories: tiles, a pixel shuffle and an MLP."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from nemo_mm.config.data_schema import DataConfig
from nemo_mm.config.model_spec import ModelSpec, ProjectorSpec
from nemo_mm.data.sample import MediaItem
from nemo_mm.errors import ConfigError
from nemo_mm.models.encoders.projectors import merge_patches
from nemo_mm.models.encoders.tile_grid import most_tiles, tile_grid
from nemo_mm.models.published.family import PublishedFamily, build_empty, config_of
from nemo_mm.models.published.settings import published_of, with_settings
from nemo_mm.models.published.tiles import TileEncoder, TileProcessor, llava_weight_map, tower_of
from nemo_mm.models.weight_map import WeightMap
from nemo_mm.utils.hub import ModelFiles


class InternVlProcessor(TileProcessor):
    def feature_tokens(self) -> set[str]:
        return {self.hf.image_token}  # a video's frames are written as images

    def tiling(self, item: MediaItem) -> Hashable:
        images, side = self.hf.image_processor, self.tower.image_size
        return tile_grid(item.width, item.height, side, images.max_patches, images.min_patches)


class InternVlEncoder(TileEncoder):
    def __init__(self, spec: ModelSpec, recompute: bool) -> None:
        from transformers.models.internvl import modeling_internvl as theirs

        super().__init__(spec)
        config = config_of(spec)
        config.vision_config._attn_implementation = "sdpa"
        self.tower = build_empty(theirs.InternVLVisionModel, config.vision_config, recompute)
        self.projector = theirs.InternVLMultiModalProjector(config)
        self._merging = spec.projector

    def encode_tiles(self, tiles: Tensor) -> Tensor:
        return self.tower(tiles).last_hidden_state[:, 1:]  # without the class token

    def project(self, encoded: Sequence[Tensor], items: Sequence[MediaItem]) -> Tensor:
        cells = merge_patches(self.by_tile(encoded), self.side, self._merging)
        return self.projector(cells.flatten(0, 1))


class InternVlFamily(PublishedFamily):
    model_types = ("internvl",)
    Processor, Encoder = InternVlProcessor, InternVlEncoder
    data_keys = ("crop_to_patches", "max_patches")

    def from_hf(self, config: Any, files: ModelFiles) -> ModelSpec:
        features = (config.vision_feature_layer, config.vision_feature_select_strategy)
        if features != (-1, "default") or config.vision_config.use_mask_token:
            raise ConfigError(
                f"{files.name} is an InternVL with a mask token, or one that does not take its "
                "features from the tower's last layer without the class token. Set "
                "model.route=transformers."
            )
        # Files from before transformers 5 leave it to the language model whether the head is tied.
        tied = files.model_config().get("tie_word_embeddings")
        config.tie_word_embeddings = (
            config.text_config.tie_word_embeddings if tied is None else tied
        )
        spec = super().from_hf(config, files)
        tower, published = replace(tower_of(spec), class_token_length=1), published_of(spec)
        stated = published.config | {"tie_word_embeddings": config.tie_word_embeddings}
        spec = replace(spec, tower=tower, published=replace(published, config=stated))
        # The video processor's default size is another, which would not give a tile's tokens.
        square = {"height": tower.image_size, "width": tower.image_size}
        return with_settings(spec, "video_processor", size=square)

    def projector_sizes(self, config: Any) -> ProjectorSpec:
        side = round(1 / config.downsample_ratio)
        return ProjectorSpec(linear_layers=2, merged_side=side, norm=True)

    def configure(self, spec: ModelSpec, data: DataConfig) -> ModelSpec:
        # The processor tiles whatever its files say of `crop_to_patches`, so an export that is to
        # see whole images needs a limit of one tile.
        own = published_of(spec).processor["image_processor"]
        most = most_tiles(data, own["max_patches"])
        limits = {"max_patches": most, "min_patches": min(own["min_patches"], most)}
        return with_settings(super().configure(spec, data), "image_processor", **limits)

    def weight_map(self, spec: ModelSpec) -> WeightMap:
        return llava_weight_map(is_clip=False)
