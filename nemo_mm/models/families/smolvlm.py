"""SmolVLM and Idefics3, which take each image whole here, as with `do_image_splitting=False`."""

from dataclasses import replace
from typing import Any

from PIL import Image

from nemo_mm.config.model_spec import ImageTokens, ModelSpec
from nemo_mm.models.encoders.clip import read_tower, tower_to_hf
from nemo_mm.models.encoders.projectors import projector_spec
from nemo_mm.models.encoders.resizing import Resizer
from nemo_mm.models.families.llava import LlavaFamily, LlavaProcessor, features_per_frame, tower_of
from nemo_mm.models.family import ExportFacts, read_decoder
from nemo_mm.models.weight_map import WeightMap
from nemo_mm.utils.hub import ModelFiles

_FRAME = "<fake_token_around_image>"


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
