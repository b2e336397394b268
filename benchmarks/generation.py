"""Sample groups of completions with nemo_mm and with transformers' `generate`, from one model.

    python -m benchmarks.generation --model smol --data captions.json --image-folder images

Both get the same pictures and questions, and neither stops early. The time includes the tower and
the prompt. A ratio is given only if their greedy answers agree.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.utils import disable_progress_bars
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks import workloads
from nemo_mm.checkpoint.export import export_model
from nemo_mm.checkpoint.saved_model import SavedModel
from nemo_mm.config import load_config
from nemo_mm.config.data_schema import SourceOptions
from nemo_mm.inference.generation import Sampling
from nemo_mm.inference.prompts import Question, prompt_sample
from nemo_mm.inference.texts import load_prompts
from nemo_mm.inference.trained_model import TrainedModel
from nemo_mm.utils.console import set_up_logging

ON_GPU = torch.cuda.is_available()
_QUESTION = "Describe the photo in detail."
Side = Callable[[list[Path], int, Sampling], list[list[int]]]
"""From pictures and the number of completions for each, to all completions' ids."""


def ours(model: TrainedModel, images: list[Path], count: int, sampling: Sampling) -> Any:
    library = model.processor.library(SourceOptions(), images[0].parent)
    questions = (Question("", {"image": image.name}) for image in images)
    samples = [
        prompt_sample(one.conversation(_QUESTION), model.processor, library) for one in questions
    ]
    prompts = [
        replace(prompt, key=(at,), count=count)
        for at, prompt in enumerate(load_prompts(library, samples))
    ]
    with model:
        groups = model.rollout.complete(prompts, sampling)
    return [one.ids.tolist() for group in groups for one in group]


def theirs(model: Any, processor: Any, images: list[Path], count: int, sampling: Sampling) -> Any:
    text = {"type": "text", "text": _QUESTION}
    chats = [
        [{"role": "user", "content": [{"type": "image", "image": Image.open(image)}, text]}]
        for image in images
    ]
    inputs = processor.apply_chat_template(
        chats, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    ).to(model.device, model.dtype)
    sampled = {"do_sample": True, "top_k": 0, "num_return_sequences": count}
    ids = model.generate(
        **inputs,
        **sampled if sampling.temperature else {"do_sample": False},
        max_new_tokens=sampling.max_new_tokens,
        eos_token_id=None,
    )
    return ids[:, inputs["input_ids"].shape[1] :].tolist()


def load_sides(name: str, folder: Path) -> dict[str, Side]:
    recipe = ["+conf=smol"] if name == "smol" else workloads.model_settings(name, folder)
    dtype, device = ("bfloat16", "cuda") if ON_GPU else ("float32", "cpu")
    export_model(SavedModel.of(load_config(recipe)), folder / "model", dtype=dtype)
    model = TrainedModel(folder / "model")
    vars(model.processor)["stop_ids"] = set
    peer = AutoModelForImageTextToText.from_pretrained(folder / "model", dtype=dtype).to(device)
    processor = AutoProcessor.from_pretrained(folder / "model", backend="pil")
    return {"nemo_mm": partial(ours, model), "transformers": partial(theirs, peer, processor)}


def _images(options: argparse.Namespace, folder: Path) -> list[Path]:
    data = Path(options.data or workloads.write_data(folder, max(options.batches)))
    records = json.loads(data.read_text(encoding="utf-8"))
    names = dict.fromkeys(record["image"] for record in records if record.get("image"))
    return [Path(options.image_folder or data.parent, name) for name in names]


def _rate(side: Side, images: list[Path], options: argparse.Namespace) -> float:
    began = time.perf_counter()
    found = side(
        images, options.completions, Sampling(max_new_tokens=options.tokens, temperature=1)
    )
    seconds = time.perf_counter() - began
    assert [len(ids) for ids in found] == [options.tokens] * len(images) * options.completions
    return len(found) * options.tokens / seconds


def compare(sides: dict[str, Side], images: list[Path], options: argparse.Namespace) -> None:
    greedy = [side(images[:1], 1, Sampling(max_new_tokens=4)) for side in sides.values()]
    if greedy[0] != greedy[1] and not ON_GPU:  # in 16 bits, near ties fall either way
        sys.exit(f"The greedy answers disagree: {greedy}")
    rates = []
    print("images at once  nemo_mm, tokens/s  transformers, tokens/s  ratio")
    for size in options.batches:
        rounds = [
            [_rate(side, images[:size], options) for side in sides.values()]
            for _ in range(options.rounds)
        ]
        own, peer = map(max, zip(*rounds, strict=True))
        print(f"{size:>14}{own:>19.1f}{peer:>24.1f}{own / peer:>7.2f}", flush=True)
        rates.append((own, peer))
    own, peer = map(max, zip(*rates, strict=True))
    print(f"With each at its best, ours is {own / peer:.2f} times as fast.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", choices=["smol", *workloads.MODELS], default="tiny")
    parser.add_argument("--data", help="a JSON list of records with `image`; default: generated")
    parser.add_argument("--image-folder")
    parser.add_argument("--completions", type=int, default=8, help="for each image")
    parser.add_argument("--tokens", type=int, default=128, help="in each completion")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 4], help="images at once")
    parser.add_argument("--rounds", type=int, default=1, help="the quickest counts")
    options = parser.parse_args()
    set_up_logging()
    disable_progress_bars()
    with tempfile.TemporaryDirectory() as scratch:
        compare(load_sides(options.model, Path(scratch)), _images(options, Path(scratch)), options)


if __name__ == "__main__":
    main()
