"""LLaVA-NeXT and LLaVA-OneVision: an overview, then the map of the tiles' features, row by row."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from nemo_mm.config.model_spec import ModelSpec, ProjectorSpec, VisionSpec
from nemo_mm.data.media.image_files import MAX_PIXELS
from nemo_mm.data.sample import MediaItem
from nemo_mm.errors import ConfigError, DataError
from nemo_mm.models.encoders.clip import ClipTower
from nemo_mm.models.published.family import PublishedFamily, config_of
from nemo_mm.models.published.settings import published_of
from nemo_mm.models.published.tiles import (
    TileEncoder,
    TileProcessor,
    is_past_the_features,
    llava_weight_map,
    read_clip_tower,
    tower_of,
)
from nemo_mm.models.weight_map import WeightMap
from nemo_mm.utils.hub import ModelFiles

_TOLERATED_EXCESS = 1.1  # OneVision shrinks a map only if its sides are this far over the limit


def _tile_grid(item: MediaItem, canvases: list[list[int]], tile_size: int) -> tuple[int, int]:
    """Return the rows and columns of tiles on the canvas that keeps most of the image."""
    from transformers.image_processing_utils import select_best_resolution

    height, width = select_best_resolution((item.height, item.width), canvases)
    return height // tile_size, width // tile_size


def _margins(item: MediaItem, rows: int, columns: int) -> tuple[int, int]:
    """Count the rows and the columns at each edge of a feature map that show only padding."""
    if item.width / item.height > columns / rows:
        return (rows - int(round(item.height * (columns / item.width), 7))) // 2, 0
    return 0, (columns - int(round(item.width * (rows / item.height), 7))) // 2


class LlavaNextProcessor(TileProcessor):
    def tiling(self, item: MediaItem) -> Hashable:
        if not item.is_alone:
            return None
        size, side = self.tower.image_size, math.isqrt(self.rows_per_tile)
        rows, columns = _tile_grid(item, self.hf.image_processor.image_grid_pinpoints, size)
        return rows, columns, _margins(item, rows * side, columns * side)


class OneVisionProcessor(LlavaNextProcessor):
    def in_sample(self, items: list[MediaItem]) -> list[MediaItem]:
        if sum(item.kind == "image" for item in items) < 2:
            return items
        return [self._untiled(item) if item.kind == "image" else item for item in items]

    def _untiled(self, item: MediaItem) -> MediaItem:
        if max(item.width, item.height) ** 2 > MAX_PIXELS:
            raise DataError(
                f"the model pads each of several images to a square, which for {item.width} x "
                f"{item.height} pixels is over the limit of {MAX_PIXELS:,}; shrink the image"
            )
        return self.encoder_input(item._replace(is_alone=False))

    def call(self, item: MediaItem, medium: Any, **options: Any) -> tuple[str, dict[str, Any]]:
        if item.is_alone:
            return super().call(item, medium, **options)
        # The processor leaves an image untiled only in company, which one of its pixels gives it.
        other = medium[:, :1, :1] if isinstance(medium, Tensor) else medium.crop((0, 0, 1, 1))
        outputs = self.hf.image_processor([[medium, other]], return_tensors="pt", **options)
        return self.hf.replace_image_token(outputs, 0), {"pixel_values": outputs.pixel_values[:1]}


class LlavaNextEncoder(TileEncoder):
    def __init__(self, spec: ModelSpec, recompute: bool) -> None:
        from transformers.models.llava_next.modeling_llava_next import LlavaNextMultiModalProjector

        super().__init__(spec)
        config = config_of(spec)
        self.tower = ClipTower(tower_of(spec), recompute)
        self.projector = LlavaNextMultiModalProjector(config)
        # It trains with the projector, whose call also waits until the weight is gathered.
        self.projector.image_newline = nn.Parameter(torch.empty(spec.decoder.hidden_size))
        self._canvases = config.image_grid_pinpoints
        limit = getattr(config, "vision_aspect_ratio", None)  # only OneVision has one
        self._most_tiles = int(limit.removeprefix("anyres_max_")) if limit else math.inf

    def encode_tiles(self, tiles: Tensor) -> Tensor:
        return self.tower(tiles.permute(0, 2, 3, 1))

    def project(self, encoded: Sequence[Tensor], items: Sequence[MediaItem]) -> Tensor:
        features = self.projector(self.by_tile(encoded))
        of_items = features.split([item.patches // self.side**2 for item in items])
        return torch.cat([*map(self._laid_out, of_items, items)])

    def _laid_out(self, tiles: Tensor, item: MediaItem) -> Tensor:
        """Turn one item's [tiles, side x side, hidden size] into [features, hidden size]."""
        newline = self.projector.image_newline
        if item.kind == "video":
            frames = rearrange(tiles, "frame (y x) d -> frame d y x", y=self.side)
            halved = F.interpolate(frames, math.ceil(self.side / 2), mode="bilinear")
            return torch.cat([rearrange(halved, "frame d y x -> (frame y x) d"), newline[None]])
        if len(tiles) == 1:
            return torch.cat([tiles[0], newline[None]])
        cells = self._feature_map(tiles[1:], item)
        with_line_ends = torch.cat([cells, newline.expand(len(cells), 1, -1)], 1)
        return torch.cat([tiles[0], with_line_ends.flatten(0, 1)])

    def _feature_map(self, tiles: Tensor, item: MediaItem) -> Tensor:
        """Put the tiles together as [rows, columns, hidden size], without the canvas's padding."""
        rows, _ = _tile_grid(item, self._canvases, self.tile_size)
        cells = rearrange(tiles, "(r c) (y x) d -> (r y) (c x) d", r=rows, y=self.side)
        top, left = _margins(item, *cells.shape[:2])
        cells = cells[top : len(cells) - top, left : cells.shape[1] - left]
        height, width, _ = cells.shape
        excess = math.sqrt(height * width / (self._most_tiles * self.side**2))
        if excess <= _TOLERATED_EXCESS:
            return cells
        size = (int(height // excess), int(width // excess))
        shrunk = F.interpolate(cells.permute(2, 0, 1)[None], size, mode="bilinear")
        return shrunk[0].permute(1, 2, 0)


class LlavaNextFamily(PublishedFamily):
    model_types: ClassVar[tuple[str, ...]] = ("llava_next",)
    Processor, Encoder = LlavaNextProcessor, LlavaNextEncoder

    def tower_sizes(self, config: Any) -> VisionSpec:
        return read_clip_tower(config, f"This {config.model_type} model")

    def projector_sizes(self, config: Any) -> ProjectorSpec:
        return ProjectorSpec(linear_layers=2, bias=config.multimodal_projector_bias)

    def from_hf(self, config: Any, files: ModelFiles) -> ModelSpec:
        spec = super().from_hf(config, files)
        tower, layer = tower_of(spec), config.vision_feature_layer
        drops_first = config.vision_feature_select_strategy == "default"
        if not isinstance(layer, int) or drops_first != bool(tower.class_token_length):
            raise ConfigError(
                f"{files.name} takes features from several layers, or its "
                "vision_feature_select_strategy does not leave exactly the patches. Set "
                "model.route=transformers."
            )
        processor = published_of(spec).processor
        for name, settings in (
            ("image_grid_pinpoints", processor["image_processor"]),
            ("vision_aspect_ratio", processor),
        ):
            if (value := getattr(config, name, None)) != settings.get(name):
                raise ConfigError(
                    f"{files.name} has {name}={value} in config.json, but {settings.get(name)} "
                    "in its processor's files. Make them equal."
                )
        return replace(spec, tower=replace(tower, used_layers=layer % (tower.num_layers + 1)))

    def weight_map(self, spec: ModelSpec) -> WeightMap:
        return llava_weight_map(is_clip=True, more={"projector.image_newline": "image_newline"})

    def is_carried_over(self, spec: ModelSpec, name: str) -> bool:
        return is_past_the_features(tower_of(spec), name)


class OneVisionFamily(LlavaNextFamily):
    model_types = ("llava_onevision",)
    Processor = OneVisionProcessor
