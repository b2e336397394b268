"""The vision transformers of CLIP and SigLIP: their configurations, and the module."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from nemo_mm.config.model_spec import VisionSpec
from nemo_mm.config.parts_schema import VisionEncoderConfig
from nemo_mm.config.typed import check_agreement
from nemo_mm.errors import ConfigError, look_up
from nemo_mm.models.encoders.recompute import run_layer

_KEY = "model.mm_cfg.vision_encoder"
_REQUIRED = ("hidden_size", "num_layers", "num_attention_heads", "patch_dim", "crop_size")
BILINEAR, BICUBIC = 2, 3


@dataclass(frozen=True, kw_only=True)
class TowerType:
    class_tokens: int
    crops: bool
    """Whether to resize the short side and crop the centre, rather than resize both sides."""
    mean: tuple[float, ...]
    std: tuple[float, ...]
    activation: str
    norm_epsilon: float


TOWER_TYPES = {
    "clip": TowerType(
        class_tokens=1,
        crops=True,
        mean=(0.48145466, 0.4578275, 0.40821073),
        std=(0.26862954, 0.26130258, 0.27577711),
        activation="quick_gelu",
        norm_epsilon=1e-5,
    ),
    "siglip": TowerType(
        class_tokens=0,
        crops=False,
        mean=(0.5, 0.5, 0.5),
        std=(0.5, 0.5, 0.5),
        activation="gelu_pytorch_tanh",
        norm_epsilon=1e-6,
    ),
}


def read_tower(values: dict[str, Any], processor: dict[str, Any], origin: str) -> VisionSpec:
    """Read the content of a `config.json` and of a `preprocessor_config.json`."""
    from transformers import AutoConfig

    name = str(values.get("model_type")).removesuffix("_vision_model")
    if name not in TOWER_TYPES:
        raise ConfigError(
            f"{origin} has the architecture {values.get('model_type')!r}, which is not supported "
            f"as a vision encoder. Supported: {', '.join(TOWER_TYPES)}."
        )
    kind = TOWER_TYPES[name]
    vision = values.get("vision_config", values) | {"model_type": f"{name}_vision_model"}
    config = AutoConfig.for_model(**vision)
    return VisionSpec(
        model_type=name,
        hidden_size=config.hidden_size,
        ffn_hidden_size=config.intermediate_size,
        num_layers=config.num_hidden_layers,
        used_layers=config.num_hidden_layers - 1,
        num_attention_heads=config.num_attention_heads,
        patch_dim=config.patch_size,
        image_size=config.image_size,
        class_token_length=kind.class_tokens,
        activation=config.hidden_act,
        norm_epsilon=config.layer_norm_eps,
        mean=list(processor.get("image_mean", kind.mean)),
        std=list(processor.get("image_std", kind.std)),
        short_side=_short_side(processor.get("size"), config.image_size, kind),
        resample=processor.get("resample", BICUBIC),
    )


def _short_side(size: int | dict[str, int] | None, image_size: int, kind: TowerType) -> int | None:
    if isinstance(size, dict):
        return max(size["shortest_edge"], image_size) if size.get("shortest_edge") else None
    return max(size or 0, image_size) if kind.crops else None


def tower_to_hf(tower: VisionSpec, layers: int, **more: Any) -> Any:
    from transformers import AutoConfig

    return AutoConfig.for_model(
        f"{tower.model_type}_vision_model",
        hidden_size=tower.hidden_size,
        intermediate_size=tower.ffn_hidden_size,
        num_hidden_layers=layers,
        num_attention_heads=tower.num_attention_heads,
        image_size=tower.image_size,
        patch_size=tower.patch_dim,
        hidden_act=tower.activation,
        layer_norm_eps=tower.norm_epsilon,
        **more,
    )


def resolve_tower(
    settings: VisionEncoderConfig, pretrained: VisionSpec | None, origin: str
) -> VisionSpec | None:
    """Return the pretrained spec, checked against the settings, or else the spec they describe.

    The result is None if there is no tower.
    """
    tower = pretrained or _from_settings(settings)
    if tower is None:
        return None
    if feature := settings.vision_select_feature:
        tower = replace(tower, keeps_class_token=feature == "cls_patch")
    # Under `cls_patch` NeVA never reads the length, and its own files then give a wrong one.
    length = () if tower.keeps_class_token else ["class_token_length"]
    check_agreement(_KEY, settings, tower, ["model_type", *_REQUIRED, *length], origin)
    layer, depth = settings.vision_select_layer, tower.num_layers
    if layer is None:
        return tower
    if not -depth - 1 <= layer <= depth:
        raise ConfigError(
            f"{_KEY}.vision_select_layer={layer} lies outside the tower's {depth} layers. "
            f"Choose from {-depth - 1} to {depth}."
        )
    return replace(tower, used_layers=layer % (depth + 1))


def _from_settings(settings: VisionEncoderConfig) -> VisionSpec | None:
    given = {name: getattr(settings, name) for name in _REQUIRED}
    if not any(given.values()):
        return None
    if missing := [name for name, value in given.items() if value is None]:
        raise ConfigError(
            f"Set {_KEY}.from_pretrained, or give {', '.join(missing)} there for random weights."
        )
    side = given.pop("crop_size")[0]
    if given["hidden_size"] % given["num_attention_heads"] or side < given["patch_dim"]:
        raise ConfigError(
            f"In {_KEY}, hidden_size must be a multiple of num_attention_heads, and crop_size "
            "at least patch_dim."
        )
    name = settings.model_type or "clip"
    kind = look_up(TOWER_TYPES, name, f"{_KEY}.model_type")
    return VisionSpec(
        model_type=name,
        ffn_hidden_size=4 * given["hidden_size"],
        image_size=side,
        used_layers=given["num_layers"] - 1,
        class_token_length=kind.class_tokens,
        activation=kind.activation,
        norm_epsilon=kind.norm_epsilon,
        mean=list(kind.mean),
        std=list(kind.std),
        short_side=side if kind.crops else None,
        **given,
    )


class ClipTower(nn.Module):
    """The tower is built only up to the last layer in use, with transformers' weight names."""

    def __init__(self, spec: VisionSpec, recompute: bool = False) -> None:
        from transformers import AutoModel

        super().__init__()
        self.spec, self._recompute = spec, recompute
        with torch.device("meta"):  # so that no time goes into initial values
            model = AutoModel.from_config(
                tower_to_hf(spec, spec.used_layers), attn_implementation="sdpa"
            )
        model = getattr(model, "vision_model", model)
        self.embeddings, self.encoder = model.embeddings, model.encoder
        self.pre_layrnorm = getattr(model, "pre_layrnorm", nn.Identity())  # CLIP's spelling
        self.post_layernorm = model.post_layernorm if spec.final_norm else nn.Identity()
        self.to_empty(device=torch.get_default_device())
        self.embeddings.position_ids.copy_(torch.arange(self.embeddings.num_positions))
        # They are not buffers, so that they stay in float32 when the weights are cast.
        self._mean, self._std = torch.tensor(spec.mean), torch.tensor(spec.std)

    def forward(self, pixels: Tensor) -> Tensor:
        """Map [frames, height, width, 3] to [frames, patches, width]. Floats come normalised."""
        (last,) = deque(self.hidden_states(pixels), maxlen=1)
        hidden = self.post_layernorm(last)
        return hidden if self.spec.keeps_class_token else hidden[:, self.spec.class_token_length :]

    def hidden_states(self, pixels: Tensor) -> Iterator[Tensor]:
        """Yield the embeddings and then each layer's output, with the class token if it has one."""
        if pixels.dtype == torch.uint8:
            pixels = (pixels / 255 - self._mean) / self._std
        pixels = pixels.permute(0, 3, 1, 2).to(self.embeddings.patch_embedding.weight.dtype)
        resized = list(pixels.shape[2:]) != self.spec.crop_size
        if resized:  # interpolation reads the weight directly, past the hook that gathers it
            self.embeddings.position_embedding(self.embeddings.position_ids[:, :0])
        hidden = self.pre_layrnorm(self.embeddings(pixels, interpolate_pos_encoding=resized))
        yield hidden
        for layer in self.encoder.layers:
            hidden = run_layer(layer, hidden, self._recompute)
            yield hidden
