"""SmolVLM and Idefics3. They take images whole, as LLaVA does, or with tiles as published.

Both ways have the same weights under the same names, so a model can change from one to the other.
"""

import logging
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from PIL import Image
from torch import Tensor

from nemo_mm.config.data_schema import DataConfig
from nemo_mm.config.model_spec import ImageTokens, ModelSpec
from nemo_mm.data.media.processor import MediaProcessor
from nemo_mm.data.sample import FrameTimes, MediaItem
from nemo_mm.data.text.templates import Template
from nemo_mm.errors import ConfigError, WeightsError
from nemo_mm.models.encoders.clip import read_tower, tower_to_hf
from nemo_mm.models.encoders.projectors import Projector, merge_patches, projector_spec
from nemo_mm.models.encoders.resizing import Resizer
from nemo_mm.models.families.llava import LlavaFamily, LlavaProcessor, features_per_frame
from nemo_mm.models.family import ExportFacts, VisionEncoder, read_decoder, refuse_tiling
from nemo_mm.models.published.family import PublishedFamily, build_empty, config_of
from nemo_mm.models.published.processor import video_metadata
from nemo_mm.models.published.settings import published_of, read_published, with_settings
from nemo_mm.models.published.tiles import TileEncoder, TileProcessor, tower_of
from nemo_mm.models.weight_map import WeightMap
from nemo_mm.utils.hub import ModelFiles

log = logging.getLogger(__name__)

_FRAME = "<fake_token_around_image>"
_MOST_TILES_A_SIDE = 6  # there are tokens for this many rows and columns
_IMAGE_BRANCH = "{% elif line['type'] == 'image' %}{{ '<image>' }}"


class SmolVlmResizer(Resizer):
    def before_resizing(self, image: Image.Image) -> Image.Image:
        if not self.tower.long_side:
            return image
        return image.resize(_with_long_side(*image.size, self.tower.long_side), self.tower.resample)


def _with_long_side(width: int, height: int, side: int) -> tuple[int, int]:
    """Scale (width, height) to this long side. The short side is rounded up to an even number."""
    short = int(side / (width / height) if width >= height else side * (width / height))
    short = max(short + short % 2, 1)
    return (side, short) if width >= height else (short, side)


class SmolVlmProcessor(LlavaProcessor):
    resizer_class = SmolVlmResizer


class TiledProcessor(TileProcessor):
    def wrapping_text(self) -> str:
        places = range(1, _MOST_TILES_A_SIDE + 1)
        return "<global-img>" + "".join(f"<row_{y}_col_{x}>" for y in places for x in places)

    def complete_template(self, source: str) -> str:
        # The published template drops videos. For them, transformers uses one with this branch.
        if "video_processor" not in self.settings or "'video'" in source:
            return source
        return source.replace(
            _IMAGE_BRANCH, _IMAGE_BRANCH + _IMAGE_BRANCH.replace("image", "video")
        )

    def tiling(self, item: MediaItem) -> Hashable:
        images = self.hf.image_processor
        if not (images.do_resize and images.size.longest_edge):
            return item.width, item.height
        return tuple(images.get_number_of_image_patches(item.height, item.width, {}))

    def choose_frames(self, total: int, seconds: float) -> list[int] | None:
        # Chats are always sampled, whatever the video processor's own `do_sample_frames` says.
        videos = self.hf.video_processor
        if not (videos.fps and videos.num_frames and seconds):
            return None
        return list(videos.sample_frames(video_metadata(FrameTimes((), total, seconds))).tolist())

    def call(self, item: MediaItem, medium: Any, **options: Any) -> tuple[str, dict[str, Any]]:
        if isinstance(medium, Tensor):  # it has no values, and the usual filter would warn of that
            options["resample"] = Image.Resampling.BILINEAR
        text, outputs = super().call(item, medium, **options)
        # No tile is padded, so the mask is all ones. It would take nearly as much room as they do.
        return text, {"pixel_values": outputs["pixel_values"]}


class TiledEncoder(TileEncoder):
    tower: Any

    def __init__(self, spec: ModelSpec, recompute: bool) -> None:
        import transformers

        super().__init__(spec)
        config = config_of(spec)
        config.vision_config._attn_implementation = "sdpa"
        name = "SmolVLM" if config.model_type == "smolvlm" else "Idefics3"
        kind = getattr(transformers, f"{name}VisionTransformer")
        self.tower = build_empty(kind, config.vision_config, recompute)
        self.projector = Projector(spec.projector, self.width, spec.decoder.hidden_size)
        self._merging = spec.projector

    def encode_tiles(self, tiles: Tensor) -> Tensor:
        # The tower's own call would wait for the device, to learn that its mask hides nothing.
        visible = tiles.new_ones(len(tiles), self.side, self.side).bool()
        hidden = self.tower.encoder(self.tower.embeddings(tiles, visible)).last_hidden_state
        return self.tower.post_layernorm(hidden)

    def project(self, encoded: Sequence[Tensor], items: Sequence[MediaItem]) -> Tensor:
        cells = merge_patches(self.by_tile(encoded), self.side, self._merging)
        return self.projector(cells.flatten(0, 1))


class _Tiled(PublishedFamily):
    """`SmolVlmFamily` lets this class configure a model that has its published processor."""

    data_keys = ("do_image_splitting", "image_longest_edge")

    def configure(self, spec: ModelSpec, data: DataConfig) -> ModelSpec:
        edge, most = data.image_longest_edge, _MOST_TILES_A_SIDE * tower_of(spec).image_size
        if edge and edge > most:
            raise ConfigError(
                f"model.data.image_longest_edge={edge} gives more than the {_MOST_TILES_A_SIDE} "
                f"tiles a side that the model has tokens for. Choose at most {most}."
            )
        splits = None if data.do_image_splitting == "auto" else data.do_image_splitting
        settings = {"size": {"longest_edge": edge}, "do_resize": True} if edge else {}
        spec = super().configure(spec, data)
        spec = with_settings(spec, "image_processor", do_image_splitting=splits, **settings)
        if edge and not published_of(spec).processor["image_processor"]["do_image_splitting"]:
            raise _edge_without_tiles()
        return spec


def _edge_without_tiles() -> ConfigError:
    return ConfigError(
        "model.data.image_longest_edge has no effect on whole images. Set "
        "model.data.do_image_splitting=true too."
    )


def _is_published_with_tiles(spec: ModelSpec) -> bool:
    """Return whether the model comes straight from files whose processor cuts images up."""
    origin = spec.origin_of("llm")
    with suppress(WeightsError):  # a run may outlive the files that it started from
        if origin and origin.kind == "transformers":
            return bool(origin.source.image_settings().get("do_image_splitting", True))
    return False


def _with_published_processor(spec: ModelSpec) -> ModelSpec:
    origins = [o for o in spec.origins if o.kind == "transformers" and "llm" in o.parts]
    if not origins:
        raise ConfigError(
            "model.data.do_image_splitting=true needs the model's processor, and this run does not "
            "say where that is. Export the run, and start from the export."
        )
    tower = replace(tower_of(spec), aspect="square")
    return replace(spec, tower=tower, published=read_published(origins[0].source))


class SmolVlmFamily(LlavaFamily):
    model_types = ("smolvlm", "idefics3")
    Processor = SmolVlmProcessor

    def from_hf(self, config: Any, files: ModelFiles) -> ModelSpec:
        decoder = read_decoder(config.text_config.to_dict(), files.name)
        pixels: dict[str, Any] = {
            "resample": Image.Resampling.LANCZOS.value
        } | files.image_settings()
        vision = config.vision_config.to_dict() | {"model_type": "siglip"}
        tower = read_tower(vision, pixels, files.name)
        resizes = pixels.get("do_resize", True)
        long_side = pixels.get("size", {}).get("longest_edge") if resizes else None
        is_tied = bool(config.tie_word_embeddings)
        return ModelSpec(
            family="smolvlm",  # whichever of its two names the configuration has
            decoder=replace(decoder, share_embeddings_and_output_weights=is_tied),
            tower=replace(
                tower, used_layers=tower.num_layers, final_norm=True, long_side=long_side
            ),
            projector=projector_spec(f"pixel_shuffle{config.scale_factor}x"),
            marks=ImageTokens(
                patch="<image>", start=[_FRAME, "<global-img>"], end=[_FRAME], keeps_ends=True
            ),
        )

    def configure(self, spec: ModelSpec, data: DataConfig) -> ModelSpec:
        asked = data.do_image_splitting
        if spec.published:
            return _Tiled().configure(spec, data)
        if asked is True or (asked == "auto" and _is_published_with_tiles(spec)):
            return _Tiled().configure(_with_published_processor(spec), data)
        if data.image_longest_edge:
            raise _edge_without_tiles()
        refuse_tiling(data, spec)
        if asked is None and _is_published_with_tiles(spec):
            log.info(
                "This model sees each image whole, in one tile. It was published with tiles, which "
                "it needs to read small print: set model.data.do_image_splitting=true for them."
            )
        return spec

    def default_template(self, spec: ModelSpec, tokenizer: Any) -> Template | None:
        return _Tiled().default_template(spec, tokenizer) if spec.published else None

    def media_processor(self, spec: ModelSpec, data: DataConfig) -> MediaProcessor:
        return (TiledProcessor if spec.published else self.Processor)(spec, data)

    def build_encoder(self, spec: ModelSpec, recompute: bool) -> VisionEncoder:
        return (TiledEncoder if spec.published else self.Encoder)(spec, recompute)

    def to_hf(self, spec: ModelSpec, text_config: Any, export: ExportFacts) -> Any:
        from transformers import Idefics3Config

        tower = tower_of(spec)
        vision = tower_to_hf(tower, tower.num_layers).to_dict()
        return Idefics3Config(
            vision_config={name: value for name, value in vision.items() if name != "model_type"},
            text_config=text_config,
            image_token_id=export.image_token_id,
            scale_factor=spec.projector.merged_side,
            tie_word_embeddings=text_config.tie_word_embeddings,
            pad_token_id=text_config.pad_token_id,
        )

    def processor_files(self, spec: ModelSpec) -> dict[str, dict[str, Any]]:
        tower = tower_of(spec)
        return {
            "processor_config.json": {
                "processor_class": "Idefics3Processor",
                "image_seq_len": features_per_frame(spec, *tower.crop_size),
            },
            "preprocessor_config.json": {
                "image_processor_type": "Idefics3ImageProcessor",
                "image_mean": tower.mean,
                "image_std": tower.std,
                "resample": tower.resample,
                "do_image_splitting": False,
                "do_resize": bool(tower.long_side),
                "size": {"longest_edge": tower.long_side or tower.image_size},
                "max_image_size": {"longest_edge": tower.image_size},
            },
        }

    def unexportable(self, spec: ModelSpec) -> str | None:
        is_padded = tower_of(spec).aspect == "pad"
        return super().unexportable(spec) or ("SmolVLM with padded images" if is_padded else None)

    def weight_map(self, spec: ModelSpec) -> WeightMap:
        return WeightMap(
            files={
                "model.": "model.text_model.",
                "tower.": "model.vision_model.",
                "projector.0.": "model.connector.modality_projection.proj.",
            }
        )

    def chat_template_image(self, spec: ModelSpec) -> str:
        return "<image>"  # its processor writes the tokens around it
