"""Models of Qwen3-VL's shape with random weights, and photos of mixed sizes for them."""

from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks import generated


class Shape(NamedTuple):
    """Qwen3-VL-2B, with these shares of its widths and of its depths."""

    width: float
    depth: float

    def photo_sizes(self) -> list[tuple[int, int]]:
        """Tokens shrink as the widths do, so that attention keeps its share of the work."""
        scale = self.width**0.5
        return [(round(width * scale), round(height * scale)) for width, height in _PHOTOS]


SHAPES = {
    "qwen3_vl_tiny": Shape(1 / 16, 1 / 6),
    "qwen3_vl_small": Shape(1 / 4, 1 / 2),
    "qwen3_vl_2b": Shape(1, 1),
}
# In the full shape, these give from 80 to 1,230 tokens.
_PHOTOS = [
    (640, 480),
    (427, 640),
    (1280, 720),
    (500, 375),
    (2048, 1536),
    (320, 240),
    (768, 1024),
    (1920, 1080),
]
_MOST_TOKENS, _TOKEN_AREA = 1280, 32 * 32
_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' ~ m.role ~ '\\n' }}"
    "{% for part in ([{'text': m.content}] if m.content is string else m.content) %}"
    "{% if 'text' in part %}{{ part.text }}"
    "{% else %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>{% endif %}"
    "{% endfor %}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
)


def write_model(shape: Shape, folder: Path) -> Path:
    """Write the model as transformers would, in the precision of the runs."""
    import transformers

    words = generated.write_tokenizer(folder / "words")
    tokenizer = transformers.AutoTokenizer.from_pretrained(words, extra_special_tokens=_TOKENS)
    tokenizer.pad_token, tokenizer.bos_token = tokenizer.eos_token, None
    areas = {"shortest_edge": 64, "longest_edge": _MOST_TOKENS}
    images = transformers.Qwen2VLImageProcessor(
        size={name: round(count * shape.width) * _TOKEN_AREA for name, count in areas.items()},
        patch_size=16,
        image_mean=[0.5] * 3,
        image_std=[0.5] * 3,
    )
    videos = transformers.Qwen3VLVideoProcessor()
    transformers.Qwen3VLProcessor(images, tokenizer, videos, _TEMPLATE).save_pretrained(folder)
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(text) for name, text in _TOKENS.items()}
    config = transformers.Qwen3VLConfig(**_sizes(shape), **ids, tie_word_embeddings=True)
    torch.manual_seed(0)
    on_gpu = torch.cuda.is_available()
    with torch.device("cuda" if on_gpu else "cpu"):
        model = transformers.AutoModelForImageTextToText.from_config(
            config, dtype=torch.bfloat16 if on_gpu else torch.float32
        )
    model.save_pretrained(folder)
    del model
    torch.cuda.empty_cache()
    return folder


def _sizes(shape: Shape) -> dict[str, Any]:
    def wide(**sizes: int) -> dict[str, int]:
        return {name: max(round(size * shape.width), 1) for name, size in sizes.items()}

    text = wide(hidden_size=2048, intermediate_size=6144)
    text |= wide(num_attention_heads=16, num_key_value_heads=8)
    tower = wide(hidden_size=1024, intermediate_size=4096, num_heads=16, out_hidden_size=2048)
    depth = round(24 * shape.depth)
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20]}
    return {
        "text_config": text
        | {
            "num_hidden_layers": round(28 * shape.depth),
            "head_dim": 128,
            # The output layer keeps its share of the work.
            "vocab_size": round(151936 * shape.width * shape.depth),
            "rope_parameters": rope | {"mrope_interleaved": True},
        },
        "vision_config": tower
        | {"depth": depth, "deepstack_visual_indexes": [depth * at // 4 - 1 for at in (1, 2, 3)]},
    }
