"""LLaVA and NeVA: a square tower, a projector and any language model.

Models that are assembled from parts belong here too, with LITA's pooling or with audio.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nemo_mm.config.data_schema import DataConfig
from nemo_mm.config.model_spec import ImageTokens, ModelSpec, ProjectorSpec, VisionSpec
from nemo_mm.data.media.processor import MediaLayout, MediaProcessor, VisibleRegion
from nemo_mm.data.sample import MediaItem
from nemo_mm.data.text.render import Piece
from nemo_mm.errors import ConfigError
from nemo_mm.models.encoders import lita, whisper
from nemo_mm.models.encoders.clip import ClipTower, read_tower, tower_to_hf
from nemo_mm.models.encoders.cost import tower_cost
from nemo_mm.models.encoders.projectors import Projector, merge_patches
from nemo_mm.models.encoders.resizing import Resizer
from nemo_mm.models.encoders.tile_grid import most_tiles, tile_grid
from nemo_mm.models.family import (
    ASSEMBLED,
    EncoderCost,
    ExportFacts,
    ModelFamily,
    VisionEncoder,
    read_decoder,
    refuse_tiling,
)
from nemo_mm.models.published.tiles import tower_of
from nemo_mm.models.weight_map import WeightMap
from nemo_mm.utils.files import changed_fields
from nemo_mm.utils.hub import ModelFiles

_MOST_TILES = "max_patches"  # in `ModelSpec.extra`, if images are cut into tiles


class LlavaProcessor(MediaProcessor):
    resizer_class = Resizer
    sampling_rate = whisper.SAMPLING_RATE

    def __init__(self, spec: ModelSpec, data: DataConfig) -> None:
        self._spec, tokens = spec, spec.marks
        self._resizers: dict[str, Resizer] = {}
        self._most_tiles: int | None = spec.extra.get(_MOST_TILES)
        if tower := spec.tower:
            self.needs_size = tower.aspect == "keep" or bool(self._most_tiles)
            for kind in ("image", "video"):
                least, most = (getattr(data, f"{kind}_{end}_pixels") for end in ("min", "max"))
                self._resizers[kind] = self.resizer_class(tower, least, most, data.resize_with)
        self.kinds = [*self._resizers, "audio"] if spec.audio else [*self._resizers]
        self.special_tokens = [tokens.patch, *tokens.start, *tokens.end]
        if spec.lita:
            self.special_tokens = [*self.special_tokens, lita.VIDEO_START, lita.VIDEO_END]
            self.num_time_tokens = spec.lita.time_tokens

    def encoder_input(self, item: MediaItem) -> MediaItem:
        if item.kind == "audio":
            return item._replace(frames=-(-item.audio_samples // self._window))
        height, width = self._resizers[item.kind].input_size(item.width, item.height)
        if item.kind == "image" and self._most_tiles:  # the encoder takes each tile as a frame
            tiles = math.prod(self._tile_grid(item.width, item.height))
            item = item._replace(frames=tiles + (tiles > 1))
        return item._replace(height=height, width=width)

    def layout(self, item: MediaItem) -> MediaLayout:
        spec, tokens = self._spec, self._spec.marks
        if item.kind == "video" and spec.lita and spec.lita.marks_frames:
            per_frame = features_per_frame(spec, item.height, item.width)
            inner = lita.marked_frames(spec.lita, tokens, item.frames, per_frame)
        elif tokens.keeps_ends:
            inner = [Piece(tokens.patch, repeat=self._num_features(item), overwritten=True)]
        else:
            inner = _overwritten_block(tokens, self._num_features(item))
        if not tokens.keeps_ends:
            return MediaLayout(inner)
        return MediaLayout([*map(Piece, tokens.start), *inner, *map(Piece, tokens.end)])

    def preprocess(self, item: MediaItem, decoded: Any) -> NDArray[Any]:
        if item.kind == "audio":
            windows = np.zeros((item.frames, self._window), np.float32)
            windows.reshape(-1)[: len(decoded)] = decoded[: windows.size]
            return windows
        resize = self._resizers[item.kind]
        if item.kind == "image" and self._most_tiles:
            return resize.tiles(decoded[0], *self._tile_grid(*decoded[0].size))
        return np.stack([resize(frame, item.height, item.width) for frame in decoded])

    def visible_region(self, width: int, height: int) -> VisibleRegion:
        resizer = self._resizers["image"]
        input_height, input_width = resizer.input_size(width, height)
        box = (0, 0, width, height) if self._most_tiles else resizer.visible_box(width, height)
        return VisibleRegion(width, height, box, (input_width, input_height))

    def layout_key(self) -> object:
        spec, tower = self._spec, self._spec.tower
        grid = tower and [tower.image_size, tower.patch_dim, _class_tokens(tower)]
        areas = [[resizer.min_pixels, resizer.max_pixels] for resizer in self._resizers.values()]
        sizes = [grid, spec.projector.merged_side, self.needs_size and areas]
        return self._with_tiling([spec.marks, spec.lita, spec.audio, sizes])

    def region_key(self) -> object:
        return self._with_tiling(self._resizers["image"].geometry()) if self._resizers else None

    def pixel_key(self, kind: str) -> object:
        return None if kind == "audio" else self._with_tiling(changed_fields(self._resizers[kind]))

    def _with_tiling(self, key: object) -> object:
        """Add the limit on tiles to a key. Caches of whole images keep their keys."""
        return [key, self._most_tiles] if self._most_tiles else key

    def _tile_grid(self, width: int, height: int) -> tuple[int, int]:
        limited = self._resizers["image"].limited_size(width, height)
        return tile_grid(*limited, tower_of(self._spec).image_size, self._most_tiles or 1)

    @property
    def _window(self) -> int:
        assert self._spec.audio is not None
        return whisper.window_samples(self._spec.audio)

    def _num_features(self, item: MediaItem) -> int:
        spec = self._spec
        if item.kind == "audio":
            assert spec.audio is not None
            return whisper.num_audio_features(spec.audio, item.audio_samples)
        per_frame = features_per_frame(spec, item.height, item.width)
        if item.kind == "video" and spec.lita:
            return lita.num_video_features(spec.lita, item.frames, per_frame)
        return item.frames * per_frame


def features_per_frame(spec: ModelSpec, height: int, width: int) -> int:
    tower, side = tower_of(spec), spec.projector.merged_side
    rows, columns = (-(-(pixels // tower.patch_dim) // side) for pixels in (height, width))
    return rows * columns + _class_tokens(tower)


def _class_tokens(tower: VisionSpec) -> int:
    return tower.class_token_length if tower.keeps_class_token else 0


def _overwritten_block(tokens: ImageTokens, features: int) -> list[Piece]:
    """Lay out an item as NeVA does by default: its features overwrite the start and end too."""
    if (patches := features - len(tokens.start) - len(tokens.end)) < 0:
        raise ConfigError(
            f"An image gives {features} feature, too few to overwrite a start and an end "
            "token. Set model.mm_cfg.use_im_start_end=true."
        )
    pieces = [*map(Piece, tokens.start), Piece(tokens.patch, repeat=patches)]
    return [piece._replace(overwritten=True) for piece in (*pieces, *map(Piece, tokens.end))]


class LlavaEncoder(VisionEncoder):
    def __init__(self, spec: ModelSpec, recompute: bool) -> None:
        super().__init__()
        self.spec = spec
        self.tower: ClipTower = ClipTower(tower_of(spec), recompute)
        self.projector = Projector(spec.projector, self.width, spec.decoder.hidden_size)

    @property
    def width(self) -> int:
        """Return the width of what `encode` gives."""
        return tower_of(self.spec).hidden_size

    def encode(self, pixels: Tensor) -> Tensor:
        return self.tower(pixels)

    def output_shape(self, item: MediaItem) -> tuple[int, int]:
        tower = tower_of(self.spec)
        patches = (item.height // tower.patch_dim) * (item.width // tower.patch_dim)
        return patches + _class_tokens(tower), self.width

    def project(self, encoded: Sequence[Tensor], items: Sequence[MediaItem]) -> Tensor:
        spec, patch = self.spec, tower_of(self.spec).patch_dim
        merged = [
            merge_patches(hidden, item.height // patch, spec.projector).flatten(0, 1)
            for hidden, item in zip(encoded, items, strict=True)
        ]
        features = self.projector(torch.cat(merged))  # one call for all items
        if spec.lita is None:
            return features
        parts = features.split([len(cells) for cells in merged])
        return torch.cat(
            [
                lita.pool_video(part.unflatten(0, (item.frames, -1)), spec.lita)
                if item.kind == "video"
                else part
                for part, item in zip(parts, items, strict=True)
            ]
        )


class LlavaFamily(ModelFamily):
    """A family that is built like LLaVA derives from this class, and overrides what differs."""

    model_types: ClassVar[tuple[str, ...]] = ("llava",)
    auto_class = "AutoModelForImageTextToText"
    image_token = "<image>"
    Processor: ClassVar[type[LlavaProcessor]] = LlavaProcessor
    Encoder: ClassVar[type[LlavaEncoder]] = LlavaEncoder

    def from_hf(self, config: Any, files: ModelFiles) -> ModelSpec:
        decoder = read_decoder(config.text_config.to_dict(), files.name)
        pixels = files.image_settings()
        tower = read_tower(config.vision_config.to_dict(), pixels, files.name)
        layer = config.vision_feature_layer
        keeps_all = config.vision_feature_select_strategy == "full"
        if (
            not isinstance(layer, int)
            or config.projector_hidden_act != "gelu"
            or not (keeps_all or tower.class_token_length)
        ):
            raise ConfigError(
                f"{files.name} is a LLaVA model that is not supported: it takes features from "
                "several layers, drops a patch, or has another activation than GELU in its "
                "projector."
            )
        is_tied = config.tie_word_embeddings or decoder.share_embeddings_and_output_weights
        pads = pixels.get("do_pad") and pixels.get("image_processor_type", "").startswith("Llava")
        return ModelSpec(
            decoder=replace(decoder, share_embeddings_and_output_weights=bool(is_tied)),
            tower=replace(
                tower,
                used_layers=layer % (tower.num_layers + 1),
                keeps_class_token=keeps_all and bool(tower.class_token_length),
                aspect="pad" if pads else "square",
            ),
            projector=ProjectorSpec(linear_layers=2, bias=config.multimodal_projector_bias),
            marks=ImageTokens(patch="<image>", start=[], end=[], keeps_ends=False),
        )

    def configure(self, spec: ModelSpec, data: DataConfig) -> ModelSpec:
        if spec.family != ASSEMBLED or spec.tower is None:
            return super().configure(spec, data)
        refuse_tiling(data, spec, "crop_to_patches", "max_patches")
        most = most_tiles(data, spec.extra.get(_MOST_TILES, 1))
        if most > 1 and spec.tower.aspect != "square":
            raise ConfigError(
                "model.data.crop_to_patches stretches an image over its tiles, which rules out "
                f"{spec.tower.aspect!r}. Set model.data.image_aspect_ratio=square."
            )
        others = {name: value for name, value in spec.extra.items() if name != _MOST_TILES}
        return replace(spec, extra=others | {_MOST_TILES: most} if most > 1 else others)

    def to_hf(self, spec: ModelSpec, text_config: Any, export: ExportFacts) -> Any:
        from transformers import LlavaConfig

        tower = tower_of(spec)
        has_head = any(name.startswith("tower.head.") for name in export.weight_names)
        pooling = {} if tower.model_type == "clip" else {"vision_use_head": has_head}
        return LlavaConfig(
            vision_config=tower_to_hf(tower, tower.num_layers, **pooling),
            text_config=text_config,
            image_token_index=export.image_token_id,
            image_seq_length=features_per_frame(spec, *tower.crop_size),
            vision_feature_layer=tower.used_layers - tower.num_layers - 1,
            vision_feature_select_strategy=_strategy(tower),
            multimodal_projector_bias=spec.projector.bias,
            tie_word_embeddings=text_config.tie_word_embeddings,
        )

    def processor_files(self, spec: ModelSpec) -> dict[str, dict[str, Any]]:
        tower = tower_of(spec)
        square = {"height": tower.image_size, "width": tower.image_size}
        return {
            "processor_config.json": {
                "processor_class": "LlavaProcessor",
                "patch_size": tower.patch_dim,
                "num_additional_image_tokens": tower.class_token_length,
                "vision_feature_select_strategy": _strategy(tower),
            },
            "preprocessor_config.json": {
                "image_processor_type": "LlavaImageProcessor",
                "image_mean": tower.mean,
                "image_std": tower.std,
                "resample": tower.resample,
                "do_pad": tower.aspect == "pad",
                "size": {"shortest_edge": tower.short_side} if tower.short_side else square,
                "crop_size": square,
            },
        }

    def unexportable(self, spec: ModelSpec) -> str | None:
        if spec.audio:
            return "this audio encoder"
        if spec.lita:
            return "LITA"
        if tower_of(spec).aspect == "keep":
            return "images that keep their shape"
        if _MOST_TILES in spec.extra:
            return "LLaVA with tiles (model.data.crop_to_patches=false exports it without them)"
        # In other families the projector is the pretrained one, which no setting can change.
        is_mlp = (spec.projector.linear_layers, spec.projector.merged_side) == (2, 1)
        if spec.family == ASSEMBLED and not is_mlp:
            return "this projector (LLaVA's is mlp2x_gelu)"
        return None

    def weight_map(self, spec: ModelSpec) -> WeightMap:
        # One layer more is named, so that a file with a deeper projector is noticed.
        layers = range(spec.projector.linear_layers + spec.projector.norm + 1)
        projector = {
            f"projector.{2 * at}.": f"multi_modal_projector.linear_{at + 1}." for at in layers
        }
        return WeightMap(
            files={
                "model.": "language_model.model.",
                "lm_head.": "language_model.lm_head.",
                "tower.": "vision_tower.vision_model.",
                **projector,
            },
            modules={
                "model.": "model.language_model.",
                "lm_head.": "lm_head.",
                "tower.": "model.vision_tower.",
                **{ours: f"model.{theirs}" for ours, theirs in projector.items()},
            },
            # The original LLaVA writes these into its mm_projector.bin.
            aliases=[{"projector.": "mm_projector."}, {"projector.0.": "mm_projector."}],
        )

    def media_processor(self, spec: ModelSpec, data: DataConfig) -> MediaProcessor:
        return self.Processor(spec, data)

    def build_encoder(self, spec: ModelSpec, recompute: bool) -> VisionEncoder:
        return self.Encoder(spec, recompute)

    def encoder_cost(self, spec: ModelSpec, tower_trains: bool) -> EncoderCost:
        return tower_cost(spec, tower_trains)

    def chat_template_image(self, spec: ModelSpec) -> str:
        tokens = spec.marks
        return "".join([*tokens.start, "<image>", *tokens.end]) if tokens.keeps_ends else "<image>"

    def is_unused(self, key: str) -> bool:
        return key.startswith(("tower.encoder.", "tower.post_layernorm.", "tower.head."))

    def without_unused_layers(self, spec: ModelSpec) -> tuple[ModelSpec, dict[str, Tensor]]:
        tower = tower_of(spec)
        norm = {
            "tower.post_layernorm.weight": torch.ones(tower.hidden_size),
            "tower.post_layernorm.bias": torch.zeros(tower.hidden_size),
        }
        shortened = replace(spec, tower=replace(tower, num_layers=tower.used_layers))
        return shortened, {} if tower.final_norm else norm


def _strategy(tower: VisionSpec) -> str:
    """Return transformers' name for whether the first token is dropped."""
    return "default" if tower.class_token_length and not tower.keeps_class_token else "full"
