"""The vision tower's shape and its way of preparing pictures, known without its weights."""

from dataclasses import dataclass, replace
from typing import Any

from nemo_mm.config.model_schema import VisionEncoderConfig
from nemo_mm.config.typed import check_agreement
from nemo_mm.errors import ConfigError, look_up

_KEY = "model.mm_cfg.vision_encoder"
_REQUIRED = ("hidden_size", "num_layers", "num_attention_heads", "patch_dim", "crop_size")
_BILINEAR, _BICUBIC = 2, 3
_OPEN_CLIP_DEFAULTS = {
    "layers": 12,
    "width": 768,
    "head_width": 64,
    "mlp_ratio": 4.0,
    "patch_size": 16,
    "image_size": 224,
}
# These act after the last layer, or only while pretraining.
_OPEN_CLIP_UNUSED = ("pool", "attentional_pool", "attn_pool", "final_ln", "output", "patch_dropout")


@dataclass(frozen=True, kw_only=True)
class Family:
    class_tokens: int
    crops: bool
    """Resize the short side and crop the centre, or else resize both sides."""
    mean: tuple[float, ...]
    std: tuple[float, ...]
    activation: str
    norm_epsilon: float


FAMILIES = {
    "clip": Family(
        class_tokens=1,
        crops=True,
        mean=(0.48145466, 0.4578275, 0.40821073),
        std=(0.26862954, 0.26130258, 0.27577711),
        activation="quick_gelu",
        norm_epsilon=1e-5,
    ),
    "siglip": Family(
        class_tokens=0,
        crops=False,
        mean=(0.5, 0.5, 0.5),
        std=(0.5, 0.5, 0.5),
        activation="gelu_pytorch_tanh",
        norm_epsilon=1e-6,
    ),
}


@dataclass(frozen=True, kw_only=True)
class TowerShape:
    model_type: str
    hidden_size: int
    ffn_hidden_size: int
    num_layers: int
    num_attention_heads: int
    patch_dim: int
    image_size: int
    class_token_length: int
    activation: str
    norm_epsilon: float
    mean: list[float]
    std: list[float]
    short_side: int | None
    """Resize the short side to this and crop the centre. None resizes both sides."""
    long_side: int | None = None
    """Before all else, bring the long side to this, as SmolVLM does."""
    resample: int = _BICUBIC
    aspect: str = "square"
    used_layers: int
    """How many layers run before the features are taken."""
    final_norm: bool = False
    keeps_class_token: bool = False

    @property
    def crop_size(self) -> list[int]:
        return [self.image_size, self.image_size]


def pretrained_tower(values: dict[str, Any], processor: dict[str, Any], origin: str) -> TowerShape:
    """Read the content of a `config.json` and of a `preprocessor_config.json`."""
    from transformers import AutoConfig

    name = str(values.get("model_type")).removesuffix("_vision_model")
    if name not in FAMILIES:
        raise ConfigError(
            f"{origin} has the architecture {values.get('model_type')!r}, which is not supported "
            f"as a vision encoder. Supported: {', '.join(FAMILIES)}."
        )
    family = FAMILIES[name]
    vision = values.get("vision_config", values) | {"model_type": f"{name}_vision_model"}
    config = AutoConfig.for_model(**vision)
    return TowerShape(
        model_type=name,
        hidden_size=config.hidden_size,
        ffn_hidden_size=config.intermediate_size,
        num_layers=config.num_hidden_layers,
        used_layers=config.num_hidden_layers - 1,
        num_attention_heads=config.num_attention_heads,
        patch_dim=config.patch_size,
        image_size=config.image_size,
        class_token_length=family.class_tokens,
        activation=config.hidden_act,
        norm_epsilon=config.layer_norm_eps,
        mean=list(processor.get("image_mean", family.mean)),
        std=list(processor.get("image_std", family.std)),
        short_side=_short_side(processor.get("size"), config.image_size, family),
        resample=processor.get("resample", _BICUBIC),
    )


def _short_side(size: int | dict[str, int] | None, image_size: int, family: Family) -> int | None:
    if isinstance(size, dict):
        return max(size["shortest_edge"], image_size) if size.get("shortest_edge") else None
    return max(size or 0, image_size) if family.crops else None


def open_clip_tower(values: dict[str, Any], origin: str) -> TowerShape:
    """Read an `open_clip_config.json`. OpenCLIP's own vision transformer is CLIP's."""
    model = values.get("model_cfg", values)
    pictures = values.get("preprocess_cfg", {})
    vision = _OPEN_CLIP_DEFAULTS | model.get("vision_cfg", {})
    others = [
        name
        for name, value in vision.items()
        if (name not in _OPEN_CLIP_DEFAULTS and not name.startswith(_OPEN_CLIP_UNUSED) and value)
        or isinstance(value, list)
    ]
    if others := [name for name in others if vision[name] != "learnable"]:
        raise ConfigError(
            f"{origin} has {others[0]}={vision[others[0]]}. Of OpenCLIP's towers, only the plain "
            "vision transformers are supported; for SigLIP, name its transformers model."
        )
    family, width, side = FAMILIES["clip"], vision["width"], vision["image_size"]
    return TowerShape(
        model_type="clip",
        hidden_size=width,
        ffn_hidden_size=int(width * vision["mlp_ratio"]),
        num_layers=vision["layers"],
        used_layers=vision["layers"] - 1,
        num_attention_heads=width // vision["head_width"],
        patch_dim=vision["patch_size"],
        image_size=side,
        class_token_length=1,
        activation="quick_gelu" if model.get("quick_gelu") else "gelu",
        norm_epsilon=family.norm_epsilon,
        mean=list(pictures.get("mean", family.mean)),
        std=list(pictures.get("std", family.std)),
        short_side=None if pictures.get("resize_mode") == "squash" else side,
        resample=_BILINEAR if pictures.get("interpolation") == "bilinear" else _BICUBIC,
    )


def transformers_config(shape: TowerShape, layers: int, **more: Any) -> Any:
    from transformers import AutoConfig

    return AutoConfig.for_model(
        f"{shape.model_type}_vision_model",
        hidden_size=shape.hidden_size,
        intermediate_size=shape.ffn_hidden_size,
        num_hidden_layers=layers,
        num_attention_heads=shape.num_attention_heads,
        image_size=shape.image_size,
        patch_size=shape.patch_dim,
        hidden_act=shape.activation,
        layer_norm_eps=shape.norm_epsilon,
        **more,
    )


def settle_tower(
    settings: VisionEncoderConfig, found: TowerShape | None, origin: str
) -> TowerShape | None:
    """The pretrained shape if the settings agree with it, else theirs, else no tower."""
    shape = found or _from_settings(settings)
    if shape is None:
        return None
    if feature := settings.vision_select_feature:
        shape = replace(shape, keeps_class_token=feature == "cls_patch")
    # Under `cls_patch` NeVA never reads the length, and its own files then give a wrong one.
    length = () if shape.keeps_class_token else ["class_token_length"]
    check_agreement(_KEY, settings, shape, ["model_type", *_REQUIRED, *length], origin)
    layer, depth = settings.vision_select_layer, shape.num_layers
    if layer is None:
        return shape
    if not -depth - 1 <= layer <= depth:
        raise ConfigError(
            f"{_KEY}.vision_select_layer={layer} lies outside the tower's {depth} layers. "
            f"Choose from {-depth - 1} to {depth}."
        )
    return replace(shape, used_layers=layer % (depth + 1))


def _from_settings(settings: VisionEncoderConfig) -> TowerShape | None:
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
    family = look_up(FAMILIES, name, f"{_KEY}.model_type")
    return TowerShape(
        model_type=name,
        ffn_hidden_size=4 * given["hidden_size"],
        image_size=side,
        used_layers=given["num_layers"] - 1,
        class_token_length=family.class_tokens,
        activation=family.activation,
        norm_epsilon=family.norm_epsilon,
        mean=list(family.mean),
        std=list(family.std),
        short_side=side if family.crops else None,
        **given,
    )
