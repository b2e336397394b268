"""From the tower's width to the language model's. Layers are numbered as in NeVA's files."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange, reduce
from torch import Tensor, nn

from nemo_mm.config.architecture import LitaShape, ProjectorShape


def merge_patches(features: Tensor, rows: int, shape: ProjectorShape) -> Tensor:
    """[frames, rows * columns, d] to [frames, cells, side² * d]. An odd grid is zero-padded."""
    side = shape.merged_side
    if side == 1:
        return features
    grid = features.unflatten(1, (rows, -1))
    grid = F.pad(grid, (0, 0, 0, -grid.shape[2] % side, 0, -rows % side))
    order = "column row" if shape.by_columns else "row column"
    return rearrange(grid, f"f (row y) (column x) d -> f ({order}) (y x d)", y=side, x=side)


def pool_video(features: Tensor, lita: LitaShape) -> Tensor:
    """LITA: [frames, cells, d] to one token per frame and the spatial tokens, in their order."""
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


class Projector(nn.Sequential):
    def __init__(self, shape: ProjectorShape, tower_width: int, width: int) -> None:
        self.input_width = tower_width * shape.merged_side**2
        # The identity keeps the place that NeVA gives to the merging of patches.
        layers: list[nn.Module] = (
            [nn.Identity(), nn.LayerNorm(self.input_width)] if shape.norm else []
        )
        for at in range(shape.linear_layers):
            linear = nn.Linear(width if at else self.input_width, width, bias=shape.bias)
            layers += [nn.GELU(), linear] if at else [linear]
        super().__init__(*layers)
