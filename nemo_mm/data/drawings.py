"""The demos' data: coloured shapes, drawn on first use. Validation pictures are unseen ones."""

import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from nemo_mm.errors import look_up
from nemo_mm.files import fingerprint, locked, write_text

PREFIX = "builtin:"
SIDE = 32
COLOURS = {
    "red": (220, 40, 40),
    "green": (40, 180, 60),
    "blue": (50, 80, 230),
    "yellow": (235, 220, 50),
    "purple": (170, 60, 200),
}
SHAPES = ("square", "ring", "triangle")
QUESTIONS = {
    "colour": "What colour is the shape?",
    "shape": "Which shape is it?",
    "side": "Which side is it on?",
}
_SIZES = {"train": 4000, "validation": 200}


def draw(name: str, split: str, cache: Path) -> Path:
    """The JSON Lines file of a built-in dataset; its pictures lie beside it."""
    make = look_up(_DATASETS, name, "model.data.data_path")
    count = look_up(_SIZES, split, "split")
    folder = (
        cache
        / "drawings"
        / fingerprint(Path(__file__).read_bytes())[:8]
        / name.removeprefix(PREFIX)
        / split
    )
    path = folder / f"{split}.jsonl"
    with locked(folder / "lock"):
        if not path.exists():  # it is written last
            rng = random.Random(f"{name} {split}")
            records = [make(rng, folder / str(number)) for number in range(count)]
            write_text(path, "".join(json.dumps(record) + "\n" for record in records))
    return path


def picture(rng: random.Random, colour: str, shape: str, x: float, y: float) -> Image.Image:
    """A shape around (x, y) on a dark ground. Tint, ground and size vary."""
    scale, radius = 4, rng.uniform(6.5, 8)
    ground = tuple(rng.randrange(40) for _ in range(3))
    fill = tuple(level + rng.randint(-20, 20) for level in COLOURS[colour])
    image = Image.new("RGB", (SIDE * scale, SIDE * scale), ground)
    pen = ImageDraw.Draw(image)
    left, top, right, bottom = (
        scale * at for at in (x - radius, y - radius, x + radius, y + radius)
    )
    if shape == "triangle":
        pen.polygon([(left, bottom), (right, bottom), (scale * x, top)], fill)
    elif shape == "ring":
        pen.ellipse((left, top, right, bottom), outline=fill, width=2 * scale)
    else:
        pen.rectangle((left, top, right, bottom), fill)
    return image.reduce(scale)


def _scene(rng: random.Random, stem: Path) -> tuple[str, dict[str, str]]:
    facts = {
        "colour": rng.choice(list(COLOURS)),
        "shape": rng.choice(SHAPES),
        "side": rng.choice(["left", "right"]),
    }
    x = (8 if facts["side"] == "left" else 24) + rng.uniform(-1, 1)
    image = picture(rng, facts["colour"], facts["shape"], x, rng.uniform(14, 18))
    image.save(stem.with_suffix(".png"))
    return f"{stem.name}.png", facts


def _shapes(rng: random.Random, stem: Path) -> dict[str, Any]:
    name, facts = _scene(rng, stem)
    turns: list[dict[str, str]] = []
    for topic in rng.sample(list(QUESTIONS), len(QUESTIONS)):
        question = ("" if turns else "<image>\n") + QUESTIONS[topic]
        turns += [{"from": "human", "value": question}, {"from": "gpt", "value": facts[topic]}]
    return {"image": name, "conversations": turns}


_DATASETS: dict[str, Callable[[random.Random, Path], dict[str, Any]]] = {
    f"{PREFIX}shapes": _shapes,
}
