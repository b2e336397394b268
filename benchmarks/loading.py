"""From JPEGs in a tar to a batch of 336 pixels, in one thread, beside transformers' processor.

python -m benchmarks.loading [--tar PHOTOS.tar]
"""

import argparse
import tarfile
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import CLIPImageProcessor, CLIPImageProcessorPil

from benchmarks import generated
from nemo_mm.config import load_config
from nemo_mm.config.data_schema import SourceOptions
from nemo_mm.config.describe import describe_model
from nemo_mm.data.media.library import MediaLibrary

_BATCH = 16


def rate(load: Callable[[list[str]], Any], names: list[str], repeats: int) -> float:
    """Pictures a second, in the best of several passes."""
    seconds = []
    for _ in range(repeats):
        began = time.perf_counter()
        for start in range(0, len(names), _BATCH):
            load(names[start : start + _BATCH])
        seconds.append(time.perf_counter() - began)
    return len(names) / min(seconds)


def compare(tar: Path, cache: str, repeats: int) -> None:
    overrides = [
        "+conf=demo",
        "model.mm_cfg.vision_encoder.crop_size=[336,336]",
        f"model.data.cache_dir={cache}",
    ]
    model = load_config(overrides).model
    library = MediaLibrary(
        model, describe_model(model), SourceOptions(image_folder=str(tar)), Path()
    )

    def ours(names: list[str]) -> Any:
        return np.concatenate(
            [library.load(library.describe("image", name, set())) for name in names]
        )

    with tarfile.open(tar) as archive:
        members = {member.name: member for member in archive if member.isfile()}
        own = rate(ours, list(members), repeats)
        print(f"{'nemo_mm':<38}{own:6.0f} pictures/s")
        for kind in (CLIPImageProcessorPil, CLIPImageProcessor):
            processor = kind(size={"shortest_edge": 336}, crop_size=336)

            def theirs(names: list[str], processor: Any = processor) -> Any:
                pictures = [Image.open(archive.extractfile(members[name])) for name in names]
                return processor(pictures, return_tensors="pt").pixel_values

            first = list(members)[:4]
            as_bytes = (
                theirs(first).permute(0, 2, 3, 1).numpy() * processor.image_std
                + processor.image_mean
            ) * 255
            assert np.abs(as_bytes - ours(first)).mean() < 0.5, "the two give different pictures"
            other = rate(theirs, list(members), repeats)
            print(
                f"{'transformers, ' + processor.backend:<38}{other:6.0f} pictures/s; ours is "
                f"{own / other:.2f}x"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tar", type=Path, help="default: generated photos of 640 x 480")
    parser.add_argument("--pictures", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        compare(
            options.tar or generated.write_tar(Path(scratch, "photos.tar"), options.pictures),
            scratch,
            options.repeats,
        )


if __name__ == "__main__":
    main()
