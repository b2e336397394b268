"""Samples a second from local tar shards in one process, beside the `webdataset` library.

python -m benchmarks.shards [--samples 2000] [--side 256]

Both sides decode each JPEG to RGB with Pillow. Ours reads in shuffled order and gives tokens and
labels too; `webdataset` reads in the shards' order. Time is CPU time.
"""

import argparse
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import webdataset
from PIL import Image

from benchmarks import generated
from nemo_mm.checkpoint.resolve import resolve_model
from nemo_mm.config import load_config
from nemo_mm.data.dataset import open_corpus
from nemo_mm.data.order import permutation
from nemo_mm.models.processing import build_processor

_SAMPLES_PER_SHARD = 1000
_WORDS = "a the red green small heron bridge in on fog river morning near two old stone".split()  # noqa: SIM905
_DISTINCT_PICTURES = 32

Pass = Callable[[], Iterator[Image.Image]]


def write_shards(folder: Path, samples: int, side: int) -> list[str]:
    """Write img2dataset's three parts for each sample."""
    rng = random.Random(0)
    photos = [generated.photo(seed, side, side) for seed in range(_DISTINCT_PICTURES)]
    folder.mkdir()
    with webdataset.ShardWriter(f"{folder}/%05d.tar", _SAMPLES_PER_SHARD, verbose=0) as writer:
        for number in range(samples):
            key, caption = f"{number:09}", " ".join(rng.choices(_WORDS, k=rng.randint(5, 25)))
            about = {"key": key, "caption": caption, "status": "success", "width": side}
            photo = photos[number % len(photos)]
            writer.write({"__key__": key, "jpg": photo, "txt": caption, "json": about})
    return sorted(map(str, folder.iterdir()))


def theirs(shards: list[str], tokenizer: Any = None) -> Iterator[Image.Image]:
    for sample in webdataset.WebDataset(shards, shardshuffle=False).decode("pil"):
        if tokenizer:
            tokenizer(sample["txt"])
        yield sample["jpg"]


def ours(model: Any, processor: Any, cache: str) -> Iterator[Image.Image]:
    """Open the shards, which indexes them if `cache` is new, and read each sample."""
    model.data.cache_dir = cache
    corpus = open_corpus(model.data, processor)
    for item in permutation(len(corpus), seed=0, stream=0).tolist():
        part, local = corpus.locate(item)
        (sample,) = part.samples(local)
        yield part.library.frames(sample.media[0])[0]


def rate(one_pass: Pass) -> float:
    began = time.process_time()
    count = sum(1 for _ in one_pass())
    return count / (time.process_time() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=2000)
    parser.add_argument("--side", type=int, default=256, help="of the square pictures, in pixels")
    parser.add_argument("--repeats", type=int, default=3, help="the best counts")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        shards = write_shards(folder := Path(scratch, "shards"), options.samples, options.side)
        settings = [f"model.data.data_path={folder}", "model.data.preprocessing_num_workers=1"]
        model = load_config(["+conf=demo", *settings]).model
        processor = build_processor(model, resolve_model(model))
        indexed = f"{scratch}/cache"
        pictures = (ours(model, processor, indexed), theirs(shards))
        own, other = (sorted(hash(image.tobytes()) for image in side) for side in pictures)
        assert own == other, "the two give different pictures"
        passes: list[Pass] = [
            lambda: ours(model, processor, indexed),
            lambda: theirs(shards),
            lambda: ours(model, processor, tempfile.mkdtemp(dir=scratch)),
            lambda: theirs(shards, processor.tokenizer.pretrained),
        ]
        rates = np.max([list(map(rate, passes)) for _ in range(options.repeats)], 0)
    titles = (
        "Indexed shards; webdataset does not tokenise",
        "First pass, with indexing; webdataset tokenises too",
    )
    for title, (own_rate, other_rate) in zip(titles, rates.reshape(2, 2), strict=True):
        print(
            f"{title}: {own_rate:.0f} samples/s, and webdataset {other_rate:.0f}; "
            f"ours is {own_rate / other_rate:.2f}x"
        )


if __name__ == "__main__":
    main()
