"""Draw the demos' data, coloured shapes, on first use. Validation images are unseen ones."""

import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from nemo_mm.config.data_schema import DatasetConfig
from nemo_mm.data.sources.base import DataShard
from nemo_mm.data.sources.json_files import JsonSource
from nemo_mm.errors import look_up
from nemo_mm.utils.checked_folders import checked_folder
from nemo_mm.utils.files import fingerprint
from nemo_mm.utils.source_code import statements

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
_VALIDATION_SIZE = 200


class SyntheticSource(JsonSource):
    splits_itself = True

    def claims(self, location: str) -> bool:
        return location.startswith(PREFIX)

    def matches(self, path: Path, head: bytes) -> bool:
        return False

    def shards(self, path: str, dataset: DatasetConfig, split: str, cache: Path) -> list[DataShard]:
        return super().shards(str(draw(path, split, cache)), dataset, split, cache)


def draw(name: str, split: str, cache: Path) -> Path:
    """Return a built-in dataset's JSON Lines file, drawn on first use. Its images lie beside it."""
    make, size = look_up(_DATASETS, name, "model.data.data_path")
    count = look_up({"train": size, "validation": _VALIDATION_SIZE}, split, "split")
    folder = (
        cache
        / "drawings"
        / fingerprint([one.digest for one in statements(Path(__file__).read_bytes())])[:8]
        / name.removeprefix(PREFIX)
        / split
    )

    def fill(draft: Path) -> None:
        rng = random.Random(f"{name} {split}")
        records = [make(rng, draft / str(number)) for number in range(count)]
        (draft / f"{split}.jsonl").write_text("".join(json.dumps(one) + "\n" for one in records))

    return checked_folder(folder, fill) / f"{split}.jsonl"


def draw_shape(rng: random.Random, colour: str, shape: str, x: float, y: float) -> Image.Image:
    """Draw a shape around (x, y) on a dark ground. Tint, ground and size vary."""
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
    attributes = {
        "colour": rng.choice(list(COLOURS)),
        "shape": rng.choice(SHAPES),
        "side": rng.choice(["left", "right"]),
    }
    x = (8 if attributes["side"] == "left" else 24) + rng.uniform(-1, 1)
    image = draw_shape(rng, attributes["colour"], attributes["shape"], x, rng.uniform(14, 18))
    image.save(stem.with_suffix(".png"))
    return f"{stem.name}.png", attributes


def _shapes(rng: random.Random, stem: Path) -> dict[str, Any]:
    name, attributes = _scene(rng, stem)
    turns: list[dict[str, str]] = []
    for topic in rng.sample(list(QUESTIONS), len(QUESTIONS)):
        question = ("" if turns else "<image>\n") + QUESTIONS[topic]
        turns += [{"from": "human", "value": question}, {"from": "gpt", "value": attributes[topic]}]
    return {"image": name, "conversations": turns}


def _shape_pairs(rng: random.Random, stem: Path) -> dict[str, Any]:
    """Make a preference pair. Either answer is as often right as wrong, so only the image tells."""
    name, attributes = _scene(rng, stem)
    wrong = rng.choice([colour for colour in COLOURS if colour != attributes["colour"]])
    return {
        "image": name,
        "conversations": [{"from": "human", "value": f"<image>\n{QUESTIONS['colour']}"}],
        "chosen": {"from": "gpt", "value": attributes["colour"]},
        "rejected": {"from": "gpt", "value": wrong},
    }


def _shape_prompts(rng: random.Random, stem: Path) -> dict[str, Any]:
    """Make a question without an answer. Only a reward function reads its `solution`."""
    name, attributes = _scene(rng, stem)
    question = {"role": "user", "content": f"<image>\n{QUESTIONS['colour']}"}
    return {"image": name, "prompt": [question], "solution": attributes["colour"]}


def write_clip(path: Path, frames: list[Image.Image], rate: int = 4) -> str:
    import av

    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate, {"qmax": "2"})
        stream.codec_context.width, stream.codec_context.height = frames[0].size
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())
    return path.name


def _moving(rng: random.Random, colours: list[str]) -> list[Image.Image]:
    shape = rng.choice(SHAPES)
    start = rng.uniform(8, 24)
    end = rng.uniform(8, 24)
    step = (end - start) / len(colours)
    return [
        draw_shape(rng, colour, shape, start + at * step, 16) for at, colour in enumerate(colours)
    ]


def _clips(rng: random.Random, stem: Path) -> dict[str, Any]:
    """Make a clip that shows two colours equally long, so only the order of the frames tells."""
    first, second = rng.sample(list(COLOURS), 2)
    name = write_clip(stem.with_suffix(".mp4"), _moving(rng, [first, first, second, second]))
    turns = [
        {"from": "human", "value": "<video>\nWhich colour is first?"},
        {"from": "gpt", "value": first},
    ]
    return {"video": name, "conversations": turns}


def _rated_clips(rng: random.Random, stem: Path) -> dict[str, Any]:
    """Make two rated clips. A clip may be washed out (VQ), and may lose frames (MQ)."""
    record, flaws = {"prompt": "a shape on the move"}, []
    for side in "AB":
        frames = _moving(rng, [rng.choice(list(COLOURS))] * 4)
        is_pale, flickers = rng.random() < 0.5, rng.random() < 0.5
        if flickers:
            for at in rng.sample(range(4), 2):
                frames[at] = Image.new("RGB", frames[at].size)
        grey = Image.new("RGB", frames[0].size, "grey")
        frames = [Image.blend(frame, grey, 0.5 if is_pale else 0.0) for frame in frames]
        record[f"path_{side}"] = write_clip(stem.with_name(f"{stem.name}{side}.mp4"), frames)
        flaws.append((is_pale, flickers))
    for name, a, b in zip(("VQ", "MQ"), *flaws, strict=True):
        record[name] = "same" if a == b else "B" if a else "A"
    return record


# A name -> what makes a record, and how many there are to train on.
_DATASETS: dict[str, tuple[Callable[[random.Random, Path], dict[str, Any]], int]] = {
    f"{PREFIX}shapes": (_shapes, 4000),
    f"{PREFIX}shape_pairs": (_shape_pairs, 1000),
    f"{PREFIX}shape_prompts": (_shape_prompts, 1000),
    f"{PREFIX}clips": (_clips, 600),
    f"{PREFIX}rated_clips": (_rated_clips, 400),
}
