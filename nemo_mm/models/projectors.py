"""From the tower's width to the language model's. Layers are numbered as in NeVA's files."""

import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from nemo_mm.config.architecture import ProjectorShape


def merge_patches(features: Tensor, rows: int, shape: ProjectorShape) -> Tensor:
    """[frames, rows * columns, d] to [frames, cells, side² * d]. An odd grid is zero-padded."""
    side = shape.merged_side
    if side == 1:
        return features
    grid = features.unflatten(1, (rows, -1))
    grid = F.pad(grid, (0, 0, 0, -grid.shape[2] % side, 0, -rows % side))
    return rearrange(grid, "f (row y) (column x) d -> f (column row) (y x d)", y=side, x=side)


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
