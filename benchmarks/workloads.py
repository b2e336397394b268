"""The models and the generated data that the benchmarks train."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from benchmarks import generated

_DECODER_KEYS = ("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads")
_DECODERS = {"3b": (26, 3200, 8640, 25), "7b": (32, 4096, 11008, 32)}
_CLIP_LARGE_336 = {
    "crop_size": "[336,336]",
    "patch_dim": 14,
    "hidden_size": 1024,
    "num_layers": 24,
    "num_attention_heads": 16,
}
MODELS = ("tiny", *_DECODERS)
SMOLVLM = ("model.restore_from_path=HuggingFaceTB/SmolVLM-256M-Instruct",)
TILES = ("model.data.do_image_splitting=true", "model.data.image_longest_edge=1024")
"""A photo then has up to four tiles, and one more that shows it whole."""
LORA = (
    "model.peft.peft_scheme=lora",
    "model.peft.lora_tuning.adapter_dim=128",
    "model.peft.lora_tuning.target_modules=[all]",
)
QLORA = (
    *LORA,
    "model.peft.lora_tuning.adapter_dim=16",
    "model.peft.quantization_bit=4",
    "model.micro_batch_tokens=4096",
    "model.activations_checkpoint_granularity=full",
)


def add_adapter_options(parser: argparse.ArgumentParser) -> None:
    """Add the options whose settings the parsed `adapters` then has."""
    kinds = parser.add_mutually_exclusive_group()
    for name, settings, text in (
        ("--lora", LORA, "of rank 128, on all linear layers"),
        ("--qlora", QLORA, "of rank 16 on a base in 4 bits, recomputed, with 4,096 tokens a pass"),
    ):
        kinds.add_argument(
            name, action="store_const", dest="adapters", const=settings, default=(), help=text
        )


def model_settings(name: str, folder: Path) -> list[str]:
    """Describe the demo's model, or a Llama with CLIP-L/336. Both have random weights."""
    tokenizer = generated.write_tokenizer(folder / "tokenizer")
    settings = ["+conf=demo", f"model.tokenizer.type={tokenizer}"]
    if name == "tiny":
        return settings
    shape = dict(zip(_DECODER_KEYS, _DECODERS[name], strict=True))
    return [
        *settings,
        *(f"model.{key}={value}" for key, value in shape.items()),
        f"model.num_query_groups={shape['num_attention_heads']}",
        "model.override_vocab_size=32000",
        "model.init_method_std=0.02",
        *(f"model.mm_cfg.vision_encoder.{key}={value}" for key, value in _CLIP_LARGE_336.items()),
    ]


def write_data(
    folder: Path,
    count: int,
    pairs: bool = False,
    sizes: Sequence[tuple[int, int]] = ((640, 480),),
    scale: float = 1,
) -> Path:
    """Write records with LLaVA's lengths. Each has a file of its own, so that none is shared."""
    distinct = min(count, 8)
    for number in range(distinct):
        (folder / f"{number}.jpg").write_bytes(generated.photo(number, *sizes[number % len(sizes)]))
    for number in range(distinct, count):
        os.link(folder / f"{number % distinct}.jpg", folder / f"{number}.jpg")
    return generated.write_json(folder / "data.json", generated.records(count, count, pairs, scale))


def job_settings(name: str, folder: Path, samples: int) -> list[str]:
    """Describe the main job: the language model and the projector train behind a frozen tower."""
    return [
        *model_settings(name, folder),
        "model.mm_cfg.vision_encoder.freeze=true",
        "model.optim.lr=2e-5",
        f"model.data.data_path={write_data(folder, samples)}",
        f"model.data.cache_dir={folder / 'cache'}",
        "model.data.num_workers=8",
        f"exp_manager.explicit_log_dir={folder / 'run'}",
        "exp_manager.create_checkpoint_callback=false",
        "exp_manager.create_tensorboard_logger=false",
    ]
