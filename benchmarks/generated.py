"""Records and photos with the lengths and sizes of LLaVA's instruction mix."""

import io
import json
import random
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

_WORDS = [
    "the",
    "a",
    "of",
    "and",
    "in",
    "is",
    "on",
    "with",
    "to",
    "image",
    "man",
    "woman",
    "table",
    "street",
    "there",
    "are",
    "which",
    "what",
    "left",
    "right",
    "standing",
    "holding",
    "large",
    "small",
    "white",
    "blue",
    "people",
    "dog",
    "scene",
    "background",
    "several",
    "appears",
    "colour",
]
# Share of the records, rounds, and words per answer: short answers, regions, talks, text only.
_KINDS = (
    (0.45, (1, 12), (1, 3)),
    (0.25, (4, 12), (6, 14)),
    (0.24, (1, 5), (40, 130)),
    (0.06, (1, 6), (80, 260)),
)


def photo(seed: int, width: int = 640, height: int = 480) -> bytes:
    """A JPEG with coarse and fine detail, about as large as a photo's."""
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(0, 256, (12, 16, 3), np.uint8)).resize((width, height))
    grainy = np.asarray(coarse) + rng.normal(0, 10, (height, width, 1))
    Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(
        file := io.BytesIO(), "JPEG", quality=90
    )
    return file.getvalue()


def write_tar(path: Path, count: int, distinct: int = 64, side: int = 640) -> Path:
    photos = [photo(seed, side, side * 3 // 4) for seed in range(min(count, distinct))]
    with tarfile.open(path, "w") as archive:
        for number in range(count):
            member = tarfile.TarInfo(f"{number}.jpg")
            member.size = len(content := photos[number % len(photos)])
            archive.addfile(member, io.BytesIO(content))
    return path


def records(
    count: int, pictures: int, pairs: bool = False, scale: float = 1
) -> Iterator[dict[str, Any]]:
    """Each text has `scale` times its usual number of words."""
    rng = random.Random(0)

    def said(speaker: str, words: tuple[int, int]) -> dict[str, str]:
        length = max(round(scale * rng.randint(*words)), 1)
        return {"from": speaker, "value": " ".join(rng.choices(_WORDS, k=length))}

    for number in range(count):
        kind = _KINDS[2] if pairs else rng.choices(_KINDS, [kind[0] for kind in _KINDS])[0]
        rounds = 1 if pairs else rng.randint(*kind[1])
        turns = [
            turn for _ in range(rounds) for turn in (said("human", (5, 16)), said("gpt", kind[2]))
        ]
        record: dict[str, Any] = {"id": number, "conversations": turns}
        if kind is not _KINDS[-1]:
            record["image"] = f"{number % pictures}.jpg"
            turns[0]["value"] = f"<image>\n{turns[0]['value']}"
        yield record | ({"chosen": turns.pop(), "rejected": said("gpt", kind[2])} if pairs else {})


def write_json(path: Path, items: Iterator[dict[str, Any]]) -> Path:
    with path.open("w") as file:
        for number, item in enumerate(items):
            file.write(("," if number else "[") + json.dumps(item) + "\n")
        file.write("]")
    return path


def write_tokenizer(folder: Path) -> Path:
    """The demo's tokenizer, with a token for each of these words."""
    from nemo_mm.data.text.tokenizer_files import built_in

    built_in(_WORDS).save_pretrained(folder)
    return folder
