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
from nemo_mm.checkpoint.resolve import resolve_model
from nemo_mm.config import load_config
from nemo_mm.config.data_schema import SourceOptions
from nemo_mm.models.processing import build_processor

_BATCH = 16


def rate(load: Callable[[list[str]], Any], names: list[str]) -> float:
    """Pictures a second."""
    began = time.perf_counter()
    for start in range(0, len(names), _BATCH):
        load(names[start : start + _BATCH])
    return len(names) / (time.perf_counter() - began)


def loader(tar: Path, cache: str, resize_with: str) -> Callable[[list[str]], Any]:
    settings = [
        "mm_cfg.vision_encoder.crop_size=[336,336]",
        f"data.cache_dir={cache}",
        f"data.resize_with={resize_with}",
    ]
    model = load_config(["+conf=demo", *(f"model.{setting}" for setting in settings)]).model
    processor = build_processor(model, resolve_model(model))
    library = processor.library(SourceOptions(image_folder=str(tar)), Path())
    return lambda names: np.concatenate(
        [library.load(library.describe("image", name)) for name in names]
    )


def compare(
    archive: tarfile.TarFile, ours: Callable[[list[str]], Any], kind: Any, repeats: int
) -> str:
    members = {member.name: member for member in archive.getmembers() if member.isfile()}
    processor = kind(size={"shortest_edge": 336}, crop_size=336)
    names = list(members)

    def theirs(names: list[str]) -> Any:
        pictures = [Image.open(archive.extractfile(members[name])) for name in names]
        return processor(pictures, return_tensors="pt").pixel_values

    values = (
        theirs(names[:4]).permute(0, 2, 3, 1).numpy() * processor.image_std + processor.image_mean
    )
    assert np.abs(values * 255 - ours(names[:4])).max() < 0.01, "the two give different pictures"
    own, other = np.max([[rate(load, names) for load in (ours, theirs)] for _ in range(repeats)], 0)
    return f"{own:.0f} pictures/s, and transformers {other:.0f}; ours is {own / other:.2f}x"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tar", type=Path, help="default: generated photos of 640 x 480")
    parser.add_argument("--pictures", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=5, help="the best counts")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        tar = options.tar or generated.write_tar(Path(scratch, "photos.tar"), options.pictures)
        with tarfile.open(tar) as archive:
            for library, kind in (("pillow", CLIPImageProcessorPil), ("torch", CLIPImageProcessor)):
                ours = loader(tar, scratch, library)
                print(f"Resizing with {library}: {compare(archive, ours, kind, options.repeats)}")


if __name__ == "__main__":
    main()
