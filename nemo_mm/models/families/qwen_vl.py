"""Qwen2-VL, Qwen2.5-VL, Qwen3-VL and Qwen3.5, which take images and videos in their own shape.

A grid counts the times, rows and columns of an item's patches. One time is a pair of frames.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any, ClassVar, cast

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nemo_mm.config.data_schema import DataConfig
from nemo_mm.config.model_spec import ModelSpec, ProjectorSpec, VisionSpec
from nemo_mm.data.media.processor import MediaLayout, VisibleRegion
from nemo_mm.data.sample import MediaItem, Pixels
from nemo_mm.engine.rotation import Rotation
from nemo_mm.engine.tower_attention import Spans, TowerAttention
from nemo_mm.errors import ConfigError, DataError, first_line
from nemo_mm.models.family import EncoderCost, PublishedEncoder
from nemo_mm.models.published.byte_pixels import WITHOUT_NORMALISING, BytePixels
from nemo_mm.models.published.family import PublishedFamily, build_empty, config_of, sizes_of_tower
from nemo_mm.models.published.processor import Expansion, PublishedProcessor, pixels_in
from nemo_mm.models.published.settings import published_of, with_settings
from nemo_mm.models.weight_map import WeightMap
from nemo_mm.utils.hub import ModelFiles

Put = Callable[[NDArray[Any]], Tensor]

_TOWERS = {
    "qwen2_vl": "Qwen2VisionTransformerPretrainedModel",
    "qwen2_5_vl": "Qwen2_5_VisionTransformerPretrainedModel",
    "qwen3_vl": "Qwen3VLVisionModel",
    "qwen3_vl_moe": "Qwen3VLMoeVisionModel",
    "qwen3_5": "Qwen3_5VisionModel",
    "qwen3_5_moe": "Qwen3_5MoeVisionModel",
}
# The values of `vision_config` that are followed here, or that older files hold without effect.
_TOWER_KEYS = (
    "depth embed_dim hidden_size hidden_act mlp_ratio intermediate_size num_heads in_channels "
    "patch_size spatial_merge_size temporal_patch_size out_hidden_size initializer_range "
    "rope_parameters tokens_per_second window_size fullatt_block_indexes num_position_embeddings "
    "deepstack_visual_indexes in_chans spatial_patch_size tie_word_embeddings pad_token_id"
)
_PIXEL_KEYS = ("image_min_pixels", "image_max_pixels", "video_min_pixels", "video_max_pixels")
_UNIT_SIDE = 16  # the tower's work is counted in squares of this many tokens a side
_CAP_MARGIN = 1.05  # a video processor keeps its cap on a frame this far above its lower limit


class QwenProcessor(PublishedProcessor):
    def __init__(self, spec: ModelSpec, data: DataConfig) -> None:
        super().__init__(spec, data)
        config = config_of(spec)
        self._vision = config.vision_config
        self._has_timestamps = config.model_type.startswith("qwen3")
        self.box_unit = "pixels" if config.model_type == "qwen2_5_vl" else "norm1000"

    def placeholders(self) -> dict[str, str]:
        # The wrappers belong to the layout, so that every template and plain text get them.
        start, end = (
            getattr(self.hf.tokenizer, f"vision_{side}_token", f"<|vision_{side}|>")
            for side in ("start", "end")
        )
        return {kind: f"{start}{token}{end}" for kind, token in super().placeholders().items()}

    def options(self, item: MediaItem) -> dict[str, Any]:
        return WITHOUT_NORMALISING

    def expansion(self, item: MediaItem) -> Expansion:
        """Lay out an image from its resized sides alone, as the sizes of photos rarely repeat."""
        if item.kind == "video":
            return super().expansion(item)
        width, height = self._resized(item.width, item.height)
        rows, columns = (side // self._vision.patch_size for side in (height, width))
        start, features, end = self.pieces(self.spellings["image"])
        count = rows * columns // self._vision.spatial_merge_size**2
        layout = MediaLayout([start, features._replace(repeat=count), end])
        return Expansion(layout, {"image_grid_thw": np.array([[1, rows, columns]])})

    def measure(self, item: MediaItem, outputs: Mapping[str, Any]) -> MediaItem:
        times, rows, columns = _grid_in(outputs)
        vision, merge, step = self._vision, self._vision.spatial_merge_size, 1.0
        if "second_per_grid_ts" in outputs:
            step = float(vision.tokens_per_second * outputs["second_per_grid_ts"][0])
        unit = _frame_flops(vision, (_UNIT_SIDE * merge) ** 2)
        return item._replace(
            patches=times * rows * columns,
            tiles=round(times * _frame_flops(vision, rows * columns) / unit, 6),
            grid=(1 if self._has_timestamps else times, rows // merge, columns // merge),
            time_step=step,
        )

    def preprocess(self, item: MediaItem, decoded: Any) -> Pixels:
        outputs = cast(dict[str, Any], super().preprocess(item, decoded))
        name = next(name for name in outputs if name.startswith("pixel_values"))
        part = getattr(self.hf, f"{item.kind}_processor")
        outputs[name] = BytePixels.of(outputs[name], part, item.kind == "image")
        return outputs

    def visible_region(self, width: int, height: int) -> VisibleRegion:
        return VisibleRegion(width, height, (0, 0, width, height), self._resized(width, height))

    def _resized(self, width: int, height: int) -> tuple[int, int]:
        from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

        side = self._vision.patch_size * self._vision.spatial_merge_size
        try:
            height, width = smart_resize(height, width, side, *_areas(self.settings, "image"))
        except ValueError as error:
            raise DataError(
                f"the model's processor refuses this image of {width} x {height} pixels "
                f"({first_line(error)})"
            ) from error
        return width, height


class QwenEncoder(PublishedEncoder):
    """Runs the layers of transformers' tower. Its mergers are taken out, and are the projector.

    So `encode_items` gives the mergers' inputs side by side: the last block's, then DeepStack's.
    """

    tower: Any

    def __init__(self, spec: ModelSpec, recompute: bool) -> None:
        super().__init__()
        config = config_of(spec)
        kind, vision = config.model_type, config.vision_config
        theirs = import_module(f"transformers.models.{kind}.modeling_{kind}")
        self.tower = build_empty(getattr(theirs, _TOWERS[kind]), vision)
        self.projector = nn.ModuleDict()
        for name, child in list(self.tower.named_children()):
            if "merger" in name:
                self.projector[name] = child
            # The rotary frequencies go too: as a buffer, they would be cast with the weights.
            if "merger" in name or "rotary" in name:
                delattr(self.tower, name)
        self.attention = TowerAttention(vision.num_heads, _width(vision) // vision.num_heads)
        self.width = _width(vision) * (1 + len(_deepstack(vision)))
        self._vision, self._recompute = vision, recompute

    def encode_items(
        self, inputs: Sequence[Mapping[str, NDArray[Any]]], items: Sequence[MediaItem], put: Put
    ) -> Tensor:
        from transformers.vision_utils import get_vision_position_ids

        vision, grids = self._vision, torch.tensor(list(map(_grid_in, inputs)), device="cpu")
        hidden = self._embed(list(map(pixels_in, inputs)), grids, put)
        places = get_vision_position_ids(grids, vision.spatial_merge_size).numpy()
        sizes = (grids[:, 1] * grids[:, 2]).repeat_interleave(grids[:, 0])
        frames = windows = Spans.of(sizes.tolist(), put)
        if has_windows := hasattr(self.tower, "window_size"):
            order, lengths = self._windows(grids)
            hidden, places, windows = hidden[put(order)], places[order], Spans.of(lengths, put)
        rotation, tapped = self._rotation(put(places)), []
        for at, block in enumerate(self.tower.blocks):
            spans = frames if at in _full_attention(vision) else windows
            if self._recompute and torch.is_grad_enabled():
                hidden = checkpoint(self._run, block, hidden, rotation, spans, use_reentrant=False)
            else:
                hidden = self._run(block, hidden, rotation, spans)
            if at in _deepstack(vision):
                tapped.append(hidden)
        hidden = torch.cat([hidden, *tapped], 1) if tapped else hidden
        return hidden[put(order.argsort())] if has_windows else hidden

    def project(self, encoded: Sequence[Tensor], items: Sequence[MediaItem]) -> Tensor:
        mergers = [self.projector["merger"], *getattr(self.projector, "deepstack_merger_list", ())]
        inputs = zip(*(item[0].chunk(len(mergers), 1) for item in encoded), strict=True)
        outputs = [merger(torch.cat(parts)) for merger, parts in zip(mergers, inputs, strict=True)]
        return torch.cat(outputs, 1)

    def blank(self) -> tuple[dict[str, NDArray[Any]], MediaItem]:
        vision, side = self._vision, self._vision.spatial_merge_size
        patches = np.zeros((side**2, 3, 1, vision.patch_size**2), np.uint8)
        pixels: Any = BytePixels(patches, vision.temporal_patch_size, np.ones((2, 3, 1, 1), "f4"))
        inputs = {"pixel_values": pixels, "image_grid_thw": np.array([[1, side, side]])}
        return inputs, MediaItem("image", None, 1, patches=side**2)

    def _embed(self, pixels: list[BytePixels], grids: Tensor, put: Put) -> Tensor:
        from transformers.vision_utils import get_vision_interpolation_indices_and_weights

        # The convolution's kernel is one patch, so it is a product. Some cuDNNs are slow with it.
        layer, tower = self.tower.patch_embed.proj, self.tower
        patches = torch.cat([item.normalised(put, layer.weight.dtype) for item in pixels])
        hidden = F.linear(patches, layer.weight.flatten(1), layer.bias)
        if not hasattr(tower, "pos_embed"):
            return hidden
        corners, shares = get_vision_interpolation_indices_and_weights(
            grids,
            tower.num_grid_per_side,
            mode=tower.interpolation_mode,
            align_corners=tower.interpolation_align_corners,
            spatial_merge_size=tower.spatial_merge_size,
        )
        learned = F.embedding_bag(
            put(corners.numpy()),
            tower.pos_embed.weight.float(),
            per_sample_weights=put(shares.numpy()),
            mode="sum",
        )
        return hidden + learned.to(hidden.dtype)

    def _windows(self, grids: Tensor) -> tuple[NDArray[Any], list[int]]:
        """Return an order of the patches that puts each window together, and their lengths."""
        from transformers.vision_utils import get_vision_window_index

        vision, merged = self._vision, self._vision.spatial_merge_size**2
        tokens, bounds = get_vision_window_index(
            grids, vision.spatial_merge_size, vision.window_size, vision.patch_size
        )
        order = tokens.numpy()[:, None] * merged + np.arange(merged)
        return order.ravel(), bounds.diff().tolist()

    def _rotation(self, places: Tensor) -> Tensor:
        """Turn places [patches, 2] into cosines and sines [2, patches, 1, half a head]."""
        half = self.attention.head_width // 2
        powers = torch.arange(0, half, 2, dtype=torch.float32, device=places.device) / half
        frequencies = 1 / self._vision.rope_parameters["rope_theta"] ** powers
        angles = (places[..., None] * frequencies).flatten(1)[:, None]
        return torch.stack([angles.cos(), angles.sin()])

    def _run(self, block: Any, hidden: Tensor, rotation: Tensor, spans: Spans) -> Tensor:
        heads = block.attn.qkv(block.norm1(hidden)).unflatten(1, (3, self.attention.heads, -1))
        query, key, value = heads.unbind(1)
        # As a view, the values would keep the unrotated queries and keys alive.
        seen = self.attention(*Rotation.apply(query, key, rotation), value.contiguous(), spans)
        hidden = hidden + block.attn.proj(seen.flatten(1))
        return hidden + block.mlp(block.norm2(hidden))


class Qwen2VlFamily(PublishedFamily):
    model_types: ClassVar[tuple[str, ...]] = ("qwen2_vl", "qwen2_5_vl")
    Processor, Encoder = QwenProcessor, QwenEncoder
    data_keys = _PIXEL_KEYS

    def from_hf(self, config: Any, files: ModelFiles) -> ModelSpec:
        _check_tower(config, files.name)
        spec, vision = super().from_hf(config, files), config.vision_config
        settings = published_of(spec).processor
        _check_processor(settings, vision, files.name)
        # transformers is about to change this default, which an export must not follow.
        is_capped = bool(settings.get("video_processor", {}).get("cap_pixels_per_frame"))
        spec = with_settings(spec, "video_processor", cap_pixels_per_frame=is_capped)
        decoder = replace(spec.decoder, deepstack_layers=len(_deepstack(vision)))
        return replace(spec, decoder=decoder)

    def tower_sizes(self, config: Any) -> VisionSpec:
        vision = config.vision_config
        return sizes_of_tower(
            config.model_type,
            hidden_size=_width(vision),
            ffn_hidden_size=_inner_width(vision),
            num_layers=vision.depth,
            num_attention_heads=vision.num_heads,
            patch_dim=vision.patch_size,
            image_size=_UNIT_SIDE * vision.spatial_merge_size * vision.patch_size,
        )

    def projector_sizes(self, config: Any) -> ProjectorSpec:
        side = config.vision_config.spatial_merge_size
        return ProjectorSpec(linear_layers=2, merged_side=side, norm=True)

    def configure(self, spec: ModelSpec, data: DataConfig) -> ModelSpec:
        spec = super().configure(spec, data)
        for kind in ("image", "video"):
            least, most = (getattr(data, f"{kind}_{end}_pixels") for end in ("min", "max"))
            if least and most and least > most:
                raise ConfigError(
                    f"model.data.{kind}_min_pixels={least} exceeds {kind}_max_pixels={most}. "
                    "Both are areas in pixels; lower the first."
                )
            if (least or most) and f"{kind}_processor" in published_of(spec).processor:
                spec = self.with_limits(spec, kind, least, most)
        return spec

    def with_limits(
        self, spec: ModelSpec, kind: str, least: int | None, most: int | None
    ) -> ModelSpec:
        """Store limits on a frame's area. The publisher's other limit gives way if it must."""
        settings, part = published_of(spec).processor, f"{kind}_processor"
        low, high = _areas(settings, kind)
        high = most or max(high, least or 0)
        low = least or min(low, high)
        older = {"min_pixels": low, "max_pixels": high}  # where these are stored, they win
        older = {name: area for name, area in older.items() if name in settings[part]}
        return with_settings(spec, part, size={"shortest_edge": low, "longest_edge": high}, **older)

    def weight_map(self, spec: ModelSpec) -> WeightMap:
        encoder = dict.fromkeys(("tower.", "projector."), "visual.")
        return WeightMap(files={"model.": "model."} | encoder, modules=_MODULES)

    def encoder_cost(self, spec: ModelSpec, tower_trains: bool) -> EncoderCost:
        vision = config_of(spec).vision_config
        patches, width = (_UNIT_SIDE * vision.spatial_merge_size) ** 2, _width(vision)
        per_merger = 4 * width + _output_width(vision) / vision.spatial_merge_size**2
        mlp_values = (2 if "gelu_" in vision.hidden_act else 4) * _inner_width(vision)
        return EncoderCost(
            flops=_frame_flops(vision, patches, tower_trains),
            num_layers=vision.depth,
            layer_activations=patches * (8 * width + mlp_values),
            layer_inputs=patches * width,
            projector_activations=patches * per_merger * (1 + len(_deepstack(vision))),
        )


class Qwen3VlFamily(Qwen2VlFamily):
    model_types = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")

    def with_limits(
        self, spec: ModelSpec, kind: str, least: int | None, most: int | None
    ) -> ModelSpec:
        """A video processor's `size` limits a whole clip here, so a frame's limit is its cap."""
        if kind == "image" or not most:
            return super().with_limits(spec, kind, least, most)
        assert spec.tower is not None
        settings = published_of(spec).processor
        token_area = (spec.tower.patch_dim * spec.projector.merged_side) ** 2
        tokens = max(most // token_area, 1)
        low, high = _areas(settings, kind)
        low = min(least or low, math.floor(tokens * token_area / _CAP_MARGIN))
        spec = super().with_limits(spec, kind, low, max(high, most))
        return with_settings(
            spec, "video_processor", cap_pixels_per_frame=True, max_video_tokens=tokens
        )

    def weight_map(self, spec: ModelSpec) -> WeightMap:
        return WeightMap(files=_MODULES)

    def is_carried_over(self, spec: ModelSpec, name: str) -> bool:
        return name.startswith("mtp.")  # multi-token prediction, with which servers draft tokens


_MODULES = {
    "model.": "model.language_model.",
    "lm_head.": "lm_head.",
    "tower.": "model.visual.",
    "projector.": "model.visual.",
}


def _check_tower(config: Any, origin: str) -> None:
    """Refuse a tower that would be computed otherwise than its configuration says."""
    from transformers import PreTrainedConfig

    vision, layers = config.vision_config, config.text_config.num_hidden_layers
    stated, usual, taps = vision.to_dict(), type(vision)().to_dict(), list(_deepstack(vision))
    unknown = stated.keys() - PreTrainedConfig().to_dict().keys() - {*_TOWER_KEYS.split()}
    unknown = {name for name in unknown if not name.startswith("_")}  # transformers' own notes
    # Older versions of transformers wrote out many switches of theirs, all turned off.
    is_valid = {name: (stated[name] or None) == (usual.get(name) or None) for name in unknown} | {
        "in_channels": vision.in_channels == 3,
        "patch_size": isinstance(vision.patch_size, int),
        "temporal_patch_size": isinstance(vision.temporal_patch_size, int),
        "rope_parameters": vision.rope_parameters.keys() == {"rope_type", "rope_theta"}
        and vision.rope_parameters["rope_type"] == "axial",
        "deepstack_visual_indexes": taps == [at for at in range(vision.depth) if at in taps]
        and len(taps) <= (layers if config.model_type.startswith("qwen3_vl") else 0),
    }
    for name in (name for name, is_fine in sorted(is_valid.items()) if not is_fine):
        raise ConfigError(
            f"{origin} has vision_config.{name}={stated[name]!r}, which the family "
            f"{config.model_type} does not compute. Set model.route=transformers."
        )
    if _output_width(vision) != config.text_config.hidden_size:
        raise ConfigError(
            f"The tower of {origin} gives {_output_width(vision)} values a token, but its language "
            f"model takes {config.text_config.hidden_size}. Restore the publisher's config.json."
        )


def _check_processor(settings: Mapping[str, Any], vision: Any, origin: str) -> None:
    """Refuse a processor that does not fit the tower, as one with its class's defaults may not."""
    expected = {
        "patch_size": vision.patch_size,
        "temporal_patch_size": vision.temporal_patch_size,
        "merge_size": vision.spatial_merge_size,
        "do_resize": True,
    }
    for part in sorted(settings.keys() & {"image_processor", "video_processor"}):
        for name, value in expected.items():
            if (found := settings[part].get(name, value)) != value:
                raise ConfigError(
                    f"The {part} of {origin} has {name}={found}, but the tower needs {value}. "
                    "Restore the publisher's files for the processor."
                )


def _areas(settings: Mapping[str, Any], kind: str) -> tuple[int, int]:
    """Return the least and the greatest area that an item is resized to."""
    part = settings[f"{kind}_processor"]
    return (
        part.get("min_pixels") or part["size"]["shortest_edge"],
        part.get("max_pixels") or part["size"]["longest_edge"],
    )


def _grid_in(outputs: Mapping[str, Any]) -> list[int]:
    (grid,) = outputs["image_grid_thw" if "image_grid_thw" in outputs else "video_grid_thw"]
    return list(map(int, grid))


def _frame_flops(vision: Any, patches: int, tower_trains: bool = False) -> float:
    """Count the tower's and the mergers' work on an image, or on a pair of frames."""
    width, merged = _width(vision), vision.spatial_merge_size**2
    whole = len(_full_attention(vision))
    window = min(patches, (getattr(vision, "window_size", 0) // vision.patch_size) ** 2)
    matrices = 3 if hasattr(vision, "window_size") else 2  # Qwen2.5's MLP is gated
    # These count the multiply-adds of one patch's forward pass.
    tower = width * (
        3 * vision.temporal_patch_size * vision.patch_size**2
        + vision.depth * (4 * width + matrices * _inner_width(vision))
        + 2 * (whole * patches + (vision.depth - whole) * window)
    )
    mergers = (1 + len(_deepstack(vision))) * width * (merged * width + _output_width(vision))
    return 2.0 * patches * ((3 if tower_trains else 1) * tower + 3 * mergers)


def _width(vision: Any) -> int:
    return int(getattr(vision, "embed_dim", vision.hidden_size))


def _inner_width(vision: Any) -> int:
    return int(getattr(vision, "intermediate_size", None) or vision.embed_dim * vision.mlp_ratio)


def _output_width(vision: Any) -> int:
    return int(getattr(vision, "out_hidden_size", vision.hidden_size))


def _deepstack(vision: Any) -> Sequence[int]:
    """Return the blocks whose outputs feed mergers of their own."""
    return getattr(vision, "deepstack_visual_indexes", ())


def _full_attention(vision: Any) -> Sequence[int]:
    """Return the blocks that attend over a whole frame. The others attend within windows."""
    return getattr(vision, "fullatt_block_indexes", range(vision.depth))
