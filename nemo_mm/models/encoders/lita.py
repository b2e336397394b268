"""LITA, which pools a video into one token per frame and some spatial tokens."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from einops import reduce
from torch import Tensor

from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.model_spec import ImageTokens, LitaSpec, ModelSpec
from nemo_mm.data.text.render import Piece
from nemo_mm.errors import ConfigError

VIDEO_START, VIDEO_END = "<extra_id_8>", "<extra_id_9>"


def resolve_lita(model: ModelConfig) -> LitaSpec | None:
    if not model.mm_cfg.use_lita:
        return None
    settings = model.mm_cfg.lita
    lita = LitaSpec(
        pooling=settings.lita_video_arch,
        kept_frames=settings.sample_frames,
        time_tokens=model.data.num_time_tokens,
    )
    needed = "im_vid_start_end" if lita.marks_frames else "v1"
    if needed != settings.visual_token_format:
        raise ConfigError(
            f"model.mm_cfg.lita.lita_video_arch={lita.pooling} needs visual_token_format={needed}."
        )
    return lita


def check_lita(spec: ModelSpec, model: ModelConfig) -> None:
    lita, tower, frames = spec.lita, spec.tower, model.data.num_frames
    if lita is None:
        return
    if (
        not tower
        or tower.aspect == "keep"
        or (tower.keeps_class_token and tower.class_token_length)
    ):
        raise ConfigError(
            "LITA pools a square grid of patches. It needs a vision encoder, and rules out "
            "model.data.image_aspect_ratio=keep and a class token "
            "(vision_select_feature=cls_patch)."
        )
    side = -(-(tower.image_size // tower.patch_dim) // spec.projector.merged_side)
    if lita.pooling == "temporal_spatial_pool" and side % 2:
        raise ConfigError(
            f"model.mm_cfg.lita.lita_video_arch={lita.pooling} halves the grid, which has an odd "
            f"side of {side}. Choose another pooling or tower."
        )
    if lita.marks_frames and frames not in (None, -1) and lita.kept_frames > (frames or 0):
        raise ConfigError(
            f"model.mm_cfg.lita.sample_frames={lita.kept_frames} is more than "
            f"model.data.num_frames={frames}."
        )
    if lita.time_tokens < 2:
        raise ConfigError("LITA needs model.data.num_time_tokens of 2 or more.")


def num_video_features(lita: LitaSpec, frames: int, per_frame: int) -> int:
    return frames + per_frame * (lita.kept_frames if lita.marks_frames else 1)


def marked_frames(lita: LitaSpec, tokens: ImageTokens, frames: int, per_frame: int) -> list[Piece]:
    """Lay out `im_vid_start_end`: each kept frame between its tokens, then a token per frame."""

    def marked(start: Sequence[str], count: int, end: Sequence[str]) -> list[Piece]:
        features = Piece(tokens.patch, repeat=count, overwritten=True)
        return [*map(Piece, start), features, *map(Piece, end)]

    spatial = marked(tokens.start, per_frame, tokens.end) * lita.kept_frames
    return spatial + marked([VIDEO_START], frames, [VIDEO_END])


def pool_video(features: Tensor, lita: LitaSpec) -> Tensor:
    """Pool [frames, cells, d] to one token per frame and the spatial tokens, in LITA's order."""
    temporal = features.mean(1)
    if lita.pooling == "temporal_spatial":
        return torch.cat([temporal, features.mean(0)])
    count = lita.kept_frames if lita.marks_frames else 4
    kept = torch.stack(
        [features[at] for at in np.linspace(0, len(features) - 1, count).round().astype(int)]
    )
    if lita.marks_frames:
        return torch.cat([kept.flatten(0, 1), temporal])
    halves = {"row": math.isqrt(kept.shape[1]) // 2, "y": 2, "x": 2}
    return torch.cat(
        [temporal, reduce(kept, "f (row y column x) d -> (f row column) d", "mean", **halves)]
    )
