"""Project the tower's width to the language model's. Layers are numbered as in NeVA's files."""

import re
from collections.abc import Callable

import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from nemo_mm.config.model_spec import ModelSpec, ProjectorSpec
from nemo_mm.errors import ConfigError

# A pattern for the setting's value -> the projector, from the number in that value.
_PROJECTORS: dict[str, Callable[[int], ProjectorSpec]] = {
    "identity": lambda _: ProjectorSpec(linear_layers=0),
    "linear": lambda _: ProjectorSpec(linear_layers=1),
    "mlp{N}x_gelu": lambda count: ProjectorSpec(linear_layers=count),
    "mlp_downsample": lambda _: ProjectorSpec(
        linear_layers=2, merged_side=2, by_columns=True, norm=True
    ),
    "pixel_shuffle": lambda _: ProjectorSpec(linear_layers=1, bias=False, merged_side=2),
    "pixel_shuffle{N}x": lambda side: ProjectorSpec(linear_layers=1, bias=False, merged_side=side),
}


def projector_spec(name: str, key: str = "model.mm_cfg.mm_mlp_adapter_type") -> ProjectorSpec:
    for pattern, make in _PROJECTORS.items():
        if match := re.fullmatch(pattern.replace("{N}", r"([1-9]\d?)"), name):
            return make(int(match[1]) if match.groups() else 0)
    raise ConfigError(f"{key}={name} is unknown. Choices: {', '.join(_PROJECTORS)}.")


def check_projector(spec: ModelSpec) -> None:
    tower, projector, decoder = spec.tower, spec.projector, spec.decoder
    if tower is None:
        return
    if not projector.linear_layers and tower.hidden_size != decoder.hidden_size:
        raise ConfigError(
            "model.mm_cfg.mm_mlp_adapter_type=identity needs equal widths, but the tower has "
            f"{tower.hidden_size} and the language model {decoder.hidden_size}. Use `linear`."
        )
    if projector.merged_side > 1 and tower.keeps_class_token and tower.class_token_length:
        raise ConfigError(
            "This projector merges a grid of patches, which has no place for the class token. "
            "Set model.mm_cfg.vision_encoder.vision_select_feature=patch."
        )


def merge_patches(features: Tensor, rows: int, spec: ProjectorSpec) -> Tensor:
    """Merge [frames, rows * columns, d] to [frames, cells, side² * d]. Zeros pad an odd grid."""
    side = spec.merged_side
    if side == 1:
        return features
    grid = features.unflatten(1, (rows, -1))
    grid = F.pad(grid, (0, 0, 0, -grid.shape[2] % side, 0, -rows % side))
    order = "column row" if spec.by_columns else "row column"
    return rearrange(grid, f"f (row y) (column x) d -> f ({order}) (y x d)", y=side, x=side)


class Projector(nn.Sequential):
    def __init__(self, spec: ProjectorSpec, tower_width: int, width: int) -> None:
        self.input_width = tower_width * spec.merged_side**2
        # The identity keeps the place that NeVA gives to the merging of patches.
        layers: list[nn.Module] = (
            [nn.Identity(), nn.LayerNorm(self.input_width)] if spec.norm else []
        )
        for at in range(spec.linear_layers):
            linear = nn.Linear(width if at else self.input_width, width, bias=spec.bias)
            layers += [nn.GELU(), linear] if at else [linear]
        super().__init__(*layers)
