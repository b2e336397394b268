"""What the families share whose processor cuts an image into square tiles of the tower's size."""

import math
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nemo_mm.config.data_schema import DataConfig
from nemo_mm.config.model_spec import ModelSpec, VisionSpec
from nemo_mm.data.media.processor import VisibleRegion
from nemo_mm.data.sample import MediaItem
from nemo_mm.errors import ConfigError, DataError
from nemo_mm.models.encoders.clip import read_tower
from nemo_mm.models.family import PublishedEncoder
from nemo_mm.models.published.processor import PublishedProcessor, pixels_in
from nemo_mm.models.weight_map import WeightMap

_CPU_PATCHES_A_PASS = 1024
_PAST_THE_FEATURES = re.compile(
    r"(?:model\.)?vision_tower\.(?:vision_model\.)?"
    r"(?:encoder\.layers\.(?P<layer>\d+)|(?P<norm>post_layernorm)|head)\."
)


class TileProcessor(PublishedProcessor):
    def __init__(self, spec: ModelSpec, data: DataConfig) -> None:
        super().__init__(spec, data)
        self.tower = tower_of(spec)
        self.rows_per_tile = (self.tower.image_size // self.tower.patch_dim) ** 2
        """How many rows the encoder's `encode_tiles` gives for a tile."""
        self._first_of_tiling: dict[Hashable, MediaItem] = {}

    def tiling(self, item: MediaItem) -> Hashable:
        """Return a value that is equal only for images with the same tokens and as many tiles."""
        raise NotImplementedError

    def alike(self, item: MediaItem) -> MediaItem:
        # The sizes of photos rarely repeat, but there are few ways to tile them.
        if item.kind != "image":
            return item
        return self._first_of_tiling.setdefault(self.tiling(item), item)

    def measure(self, item: MediaItem, outputs: Mapping[str, Any]) -> MediaItem:
        *counts, _, height, width = pixels_in(outputs).shape
        if not height == width == self.tower.image_size:
            raise DataError(
                f"the model's {item.kind} processor gives {width} x {height} pixels, but its tower "
                f"takes {self.tower.image_size} a side; correct the size in the processor's files"
            )
        tiles = math.prod(counts)
        return item._replace(patches=tiles * self.rows_per_tile, tiles=float(tiles))

    def visible_region(self, width: int, height: int) -> VisibleRegion:
        """Return the whole image, as the tile that gives an overview shows it."""
        side = self.tower.image_size
        return VisibleRegion(width, height, (0, 0, width, height), (side, side))


class TileEncoder(PublishedEncoder):
    """Runs the tower on the tiles and the video frames of all items together."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        tower = tower_of(spec)
        self.width, self.tile_size = tower.hidden_size, tower.image_size
        self.side = tower.image_size // tower.patch_dim
        """How many of a tile's rows lie along one of its sides."""

    def encode_tiles(self, tiles: Tensor) -> Tensor:
        """Map [tiles, 3, height, width] to [tiles, side x side, width]."""
        raise NotImplementedError

    def encode_items(
        self,
        inputs: Sequence[Mapping[str, NDArray[Any]]],
        items: Sequence[MediaItem],
        put: Callable[[NDArray[Any]], Tensor],
    ) -> Tensor:
        shape = (-1, 3, self.tile_size, self.tile_size)
        tiles = put(np.concatenate([pixels_in(item).reshape(shape) for item in inputs]))
        tiles = tiles.to(next(self.tower.parameters()).dtype)
        if not tiles.is_cpu or any(weight.requires_grad for weight in self.tower.parameters()):
            return self.encode_tiles(tiles).flatten(0, 1)
        # A CPU's allocator reuses only small blocks, and faults each page of a large one in anew.
        passes = tiles.split(max(_CPU_PATCHES_A_PASS // self.side**2, 1))
        return torch.cat([self.encode_tiles(some) for some in passes]).flatten(0, 1)

    def by_tile(self, encoded: Sequence[Tensor]) -> Tensor:
        """Join what `project` is given into [tiles of all items, side x side, width]."""
        return torch.cat(list(encoded), 1).view(-1, self.side**2, self.width)

    def blank(self) -> tuple[dict[str, NDArray[Any]], MediaItem]:
        pixels = np.zeros((1, 3, self.tile_size, self.tile_size), np.float32)
        return {"pixel_values": pixels}, MediaItem("image", None, 1, patches=self.side**2)


def tower_of(spec: ModelSpec) -> VisionSpec:
    assert spec.tower is not None
    return spec.tower


def read_clip_tower(config: Any, origin: str) -> VisionSpec:
    """Describe the CLIP or SigLIP tower of a published model, for `ClipTower` to build."""
    vision = config.vision_config
    for name, usual in (("attention_dropout", 0.0), ("num_channels", 3)):
        if (value := getattr(vision, name, usual)) != usual:
            raise ConfigError(
                f"{origin} has vision_config.{name}={value}, and only {usual} is supported. Set "
                "model.route=transformers."
            )
    return read_tower(vision.to_dict(), {}, origin)


def is_past_the_features(tower: VisionSpec, name: str) -> bool:
    """Return whether a stored weight lies in the part of a tower that `ClipTower` leaves out."""
    if not (found := _PAST_THE_FEATURES.match(name)):
        return False
    if found["layer"]:
        return tower.used_layers <= int(found["layer"]) < tower.num_layers
    return not (found["norm"] and tower.final_norm)


def llava_weight_map(is_clip: bool, more: Mapping[str, str] = {}) -> WeightMap:
    """Return the names of a model that transformers lays out as it does LLaVA.

    The files of CLIP's and SigLIP's towers may have a further `vision_model.`, as published.
    """
    encoder = {**more, "tower.": "vision_tower.", "projector.": "multi_modal_projector."}
    files = {"model.": "language_model.model.", "lm_head.": "language_model.lm_head."} | encoder
    modules = {"model.": "model.language_model.", "lm_head.": "lm_head."}
    modules |= {ours: f"model.{theirs}" for ours, theirs in encoder.items()}
    if not is_clip:
        return WeightMap(files, modules)
    nested = "vision_tower.vision_model."
    aliases = [{"tower.": f"model.{nested}"}, {"tower.": "vision_tower."}]
    return WeightMap(files | {"tower.": nested}, modules, aliases)
