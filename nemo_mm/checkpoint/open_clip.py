"""Find and read the vision transformers of OpenCLIP, which are CLIP's under other names."""

import importlib.util
import re
from pathlib import Path
from typing import Any

from torch import Tensor

from nemo_mm.checkpoint.reader import Reader
from nemo_mm.checkpoint.weight_files import Slices, check_shape
from nemo_mm.config.model_spec import ModelSpec, VisionSpec, WeightSource
from nemo_mm.engine.shards import Shape
from nemo_mm.errors import ConfigError
from nemo_mm.models.encoders.clip import BICUBIC, BILINEAR, TOWER_TYPES
from nemo_mm.models.weight_map import whole_tensor
from nemo_mm.utils.hub import ModelFiles, locate, locate_file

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


def open_clip_tower(values: dict[str, Any], origin: str) -> VisionSpec:
    """Read an `open_clip_config.json`. OpenCLIP's own vision transformer is CLIP's."""
    model = values.get("model_cfg", values)
    pixels = values.get("preprocess_cfg", {})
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
    clip, width, side = TOWER_TYPES["clip"], vision["width"], vision["image_size"]
    return VisionSpec(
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
        norm_epsilon=clip.norm_epsilon,
        mean=list(pixels.get("mean", clip.mean)),
        std=list(pixels.get("std", clip.std)),
        short_side=None if pixels.get("resize_mode") == "squash" else side,
        resample=BILINEAR if pixels.get("interpolation") == "bilinear" else BICUBIC,
    )


def find_open_clip_model(name: str, key: str) -> tuple[ModelFiles, dict[str, Any] | None]:
    """Return the files and the configuration of OpenCLIP's model `architecture/tag`.

    The tag is one of OpenCLIP's, or a file of weights.
    """
    if importlib.util.find_spec("open_clip") is None:
        raise ConfigError(
            f"{key} has one of OpenCLIP's own names, which needs `pip install "
            "open-clip-torch`. The model's name on the hub needs nothing."
        )
    import open_clip

    architecture, _, tag = name.partition("/")
    values = open_clip.get_model_config(architecture)
    listed = open_clip.get_pretrained_cfg(architecture, tag)
    if values and Path(tag).expanduser().is_file():
        return locate_file(tag, key), values
    if not values or not listed.get("hf_hub"):
        raise ConfigError(
            f"{key}: OpenCLIP has no model {architecture!r} with the tag or file {tag!r}. "
            "See open_clip.list_pretrained()."
        )
    source = locate("/".join(listed["hf_hub"].split("/")[:2]), key)
    quick = {"quick_gelu": True} if listed.get("quick_gelu") else {}
    return source, {"model_cfg": values | quick, "preprocess_cfg": listed}


_OPEN_CLIP_NAMES = {
    "embeddings.class_embedding": "class_embedding",
    "embeddings.patch_embedding.": "conv1.",
    "embeddings.position_embedding.weight": "positional_embedding",
    "pre_layrnorm.": "ln_pre.",
    "encoder.layers.": "transformer.resblocks.",
    "layer_norm": "ln_",
    "self_attn.": "attn.",
    "mlp.fc1.": "mlp.c_fc.",
    "mlp.fc2.": "mlp.c_proj.",
}


class OpenClipReader(Reader):
    file_patterns = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")

    def __init__(self, origin: WeightSource, spec: ModelSpec, cache: Path) -> None:
        super().__init__(origin, spec, cache)
        self.files = self._files()

    def read(self, key: str, shape: Shape, slices: Slices) -> Tensor:
        name = key.replace("tower.", "visual.")
        for ours, theirs in _OPEN_CLIP_NAMES.items():
            name = name.replace(ours, theirs)
        if not (joined := re.search(r"\b([qkv])_proj\.", name)):
            return self.files.gather(
                whole_tensor(self.files.find(name) or name, shape[0]), shape, slices
            )
        name = name.replace(joined[0], "in_proj_")
        name = self.files.find(name) or name
        check_shape(name, self.files.shape(name), (3 * shape[0], *shape[1:]), self.files.origin)
        return self.files.read(name).chunk(3)["qkv".index(joined[1])][slices]
