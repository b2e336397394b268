"""Gemma 3 with images: SigLIP, an average over squares of patches, and optional crops."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from nemo_mm.config.data_schema import DataConfig
from nemo_mm.config.model_spec import ModelSpec, ProjectorSpec, VisionSpec
from nemo_mm.data.sample import MediaItem
from nemo_mm.errors import ConfigError
from nemo_mm.models.encoders.clip import ClipTower
from nemo_mm.models.published.family import PublishedFamily
from nemo_mm.models.published.settings import with_settings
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

# The processor overrides its image processor's setting of this name with a default of its own.
# Only a setting of the tokenizer goes before that default, so an export gets the switch there too.
_CROPS = "do_pan_and_scan"
_CROP_LIMITS = {  # the processor's defaults
    "pan_and_scan_min_crop_size": 256,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}


class Gemma3Processor(TileProcessor):
    def __init__(self, spec: ModelSpec, data: DataConfig) -> None:
        super().__init__(spec, data)
        self.rows_per_tile //= spec.projector.merged_side**2
        self._crops = bool(self.settings["image_processor"][_CROPS])

    def use_tokenizer(self, tokenizer: Any) -> None:
        if self._crops or _CROPS in tokenizer.init_kwargs:
            tokenizer.init_kwargs[_CROPS] = self._crops
        super().use_tokenizer(tokenizer)

    def feature_tokens(self) -> set[str]:
        return {self.hf.tokenizer.image_token}  # the processor's is the token that opens an image

    def wrapping_text(self) -> str:
        return str(self.hf.tokenizer.eoi_token)

    def tiling(self, item: MediaItem) -> Hashable:
        if not self._crops:
            return 0
        image = torch.empty(0, item.height, item.width)
        return len(self.hf.image_processor.pan_and_scan_batched(image, **self.options(item)))

    def options(self, item: MediaItem) -> dict[str, Any]:
        stated = self.hf.tokenizer.init_kwargs
        return {name: stated.get(name, usual) for name, usual in _CROP_LIMITS.items()}


class Gemma3Projector(nn.Module):
    """Transformers' projector without its average, which comes before the feature cache here."""

    def __init__(self, tower: VisionSpec, width: int) -> None:
        from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm

        super().__init__()
        self.mm_input_projection_weight = nn.Parameter(torch.empty(tower.hidden_size, width))
        self.mm_soft_emb_norm = Gemma3RMSNorm(tower.hidden_size, eps=tower.norm_epsilon)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.mm_soft_emb_norm(hidden) @ self.mm_input_projection_weight


class Gemma3Encoder(TileEncoder):
    def __init__(self, spec: ModelSpec, recompute: bool) -> None:
        super().__init__(spec)
        self.tower = ClipTower(tower_of(spec), recompute)
        self.projector = Gemma3Projector(tower_of(spec), spec.decoder.hidden_size)
        self._merged = spec.projector.merged_side
        self.side //= self._merged

    def encode_tiles(self, tiles: Tensor) -> Tensor:
        hidden = self.tower(tiles.permute(0, 2, 3, 1))
        grid = rearrange(hidden, "tile (y x) d -> tile d y x", y=self.side * self._merged)
        return rearrange(F.avg_pool2d(grid, self._merged), "tile d y x -> tile (y x) d")

    def project(self, encoded: Sequence[Tensor], items: Sequence[MediaItem]) -> Tensor:
        return self.projector(self.by_tile(encoded).flatten(0, 1))


class Gemma3Family(PublishedFamily):
    model_types = ("gemma3",)
    Processor, Encoder = Gemma3Processor, Gemma3Encoder
    data_keys = ("image_do_pan_and_scan",)

    def tower_sizes(self, config: Any) -> VisionSpec:
        tower = read_clip_tower(config, "This Gemma 3 model")
        return replace(tower, used_layers=tower.num_layers, final_norm=True)

    def projector_sizes(self, config: Any) -> ProjectorSpec:
        vision, tokens = config.vision_config, config.mm_tokens_per_image
        patches = vision.image_size // vision.patch_size
        merged = patches // math.isqrt(tokens)
        if merged**2 * tokens != patches**2:
            raise ConfigError(
                f"This Gemma 3 model has mm_tokens_per_image={tokens}, which does not divide its "
                f"{patches} x {patches} patches into squares. Set model.route=transformers."
            )
        return ProjectorSpec(linear_layers=1, bias=False, merged_side=merged, norm=True)

    def from_hf(self, config: Any, files: ModelFiles) -> ModelSpec:
        spec = super().from_hf(config, files)
        crops = bool((files.read("tokenizer_config.json") or {}).get(_CROPS))
        spec = with_settings(spec, "image_processor", **{_CROPS: crops})
        return replace(spec, decoder=replace(spec.decoder, two_way_images=True))

    def configure(self, spec: ModelSpec, data: DataConfig) -> ModelSpec:
        spec = super().configure(spec, data)
        return with_settings(spec, "image_processor", **{_CROPS: data.image_do_pan_and_scan})

    def weight_map(self, spec: ModelSpec) -> WeightMap:
        return llava_weight_map(is_clip=True)

    def is_carried_over(self, spec: ModelSpec, name: str) -> bool:
        return is_past_the_features(tower_of(spec), name)
