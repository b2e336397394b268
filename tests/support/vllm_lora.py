"""What vLLM 0.36 asks of an adapter, after its `lora` package and each model's class."""

import json
import re
from pathlib import Path

from safetensors.torch import load_file

MAX_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
_LAYER = (
    r"layers\.\d+\.(self_attn\.[qkvo]_proj|mlp\.(shared_expert\.)?(gate|up|down)_proj"
    r"|linear_attn\.(in_proj_(qkv|z|a|b)|out_proj)|per_layer_(input_gate|projection))"
    r"|per_layer_model_projection"
)
_QWEN_ENCODER = (
    r"visual\.(blocks\.\d+\.(attn\.(qkv|proj)|mlp\.((linear_)?fc[12]|(gate|up|down)_proj))"
    r"|(merger|deepstack_merger_list\.\d+)\.(mlp\.[02]|linear_fc[12]))"
)
_RENAMED = {"model.language_model.": "language_model.model.", "model.visual.": "visual."}
_QWEN_VL = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
_LIKE_LLAVA = ("llava", "llava_next", "gemma3", "gemma4", "internvl", "mistral3")
# For each class with `SupportsLoRA`: its mapper's prefixes, and where it keeps the decoder.
CLASSES = {
    **dict.fromkeys((*_QWEN_VL, *_LIKE_LLAVA), (_RENAMED, "language_model.model.")),
    **dict.fromkeys(("idefics3", "smolvlm"), ({}, "model.text_model.")),
    **dict.fromkeys(("llama", "mixtral", "qwen3"), ({}, "model.")),
}


def objections(folder, max_lora_rank=MAX_LORA_RANKS[-1], tower_lora=False):
    """Why vLLM would refuse the adapter, or leave a part of it out."""
    settings = json.loads(Path(folder, "adapter_config.json").read_text())
    config = Path(settings["base_model_name_or_path"], "config.json")
    if (kind := json.loads(config.read_text())["model_type"]) not in CLASSES:
        return ["class"]
    variants = ("modules_to_save", "use_dora", "lora_bias", "layer_replication")
    found = [name for name in variants if settings.get(name)]
    found += [name for name in ("r", "lora_alpha", "target_modules") if name not in settings]
    if max_lora_rank not in MAX_LORA_RANKS or settings["r"] > max_lora_rank:
        found.append("rank")
    prefixes, decoder = CLASSES[kind]
    layers = f"{re.escape(decoder)}({_LAYER})"
    if tower_lora and kind in _QWEN_VL:
        layers += f"|{_QWEN_ENCODER}"
    tensors = load_file(Path(folder, "adapter_model.safetensors"))
    for name in tensors:
        parsed = re.fullmatch(r"base_model\.model\.(.*)\.lora_[AB]\.weight", name)
        module = parsed[1] if parsed else ""
        for old, new in prefixes.items():
            module = re.sub(f"^{re.escape(old)}", new, module)
        if not re.fullmatch(layers, module):
            found.append(name)
            continue
        down, up = (tensors[f"base_model.model.{parsed[1]}.lora_{x}.weight"] for x in "AB")
        if not down.shape[0] == up.shape[1] == settings["r"]:
            found.append(name)
    return found
