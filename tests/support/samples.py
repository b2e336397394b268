"""Small generated datasets."""

import json
import random
import wave
from pathlib import Path

import numpy as np
from PIL import Image

GOLDEN = Path(__file__).parents[1] / "data"
WORDS = ["red", "green", "the", "shape", "left", "fog", "heron", "3", "ü", "了"]


def golden(name):
    return json.loads((GOLDEN / name).read_text(encoding="utf-8"))


def noise_image(seed, width=40, height=30):
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)


def record(*texts, **fields):
    turns = [{"from": ("human", "gpt")[at % 2], "value": text} for at, text in enumerate(texts)]
    return {"conversations": turns, **fields}


def write_records(path, records):
    path = Path(path)
    lines = "".join(json.dumps(item) + "\n" for item in records)
    path.write_text(lines if path.suffix == ".jsonl" else json.dumps(records, indent=1))
    return path


def flip_bit(path, bit):
    with Path(path).open("r+b") as file:
        file.seek(bit // 8)
        (byte,) = file.read(1)
        file.seek(bit // 8)
        file.write(bytes([byte ^ 1 << bit % 8]))


def write_mixed(folder, count=30):
    rng, records = random.Random(0), []
    for number in range(12):
        noise_image(number, rng.randint(20, 60), rng.randint(20, 60)).save(folder / f"{number}.png")
    for number in range(count):
        pictures = [f"{rng.randrange(12)}.png" for _ in range((1, 0, 2, 1, 0)[number % 5])]
        texts = [
            " ".join(rng.choices(WORDS, k=rng.randint(1, 14))) for _ in range(2 * rng.randint(1, 3))
        ]
        texts[0] = "<image>\n" * len(pictures) + texts[0]
        records.append(record(*texts, image=pictures))
    return write_records(folder / "mixed.json", records)


def write_video(path, frames, rate=8, codec="libx264", **options):
    import av

    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate, options)
        stream.codec_context.width, stream.codec_context.height = frames[0].size
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())
    return Path(path)


def write_audio(path, channels, rate):
    """`channels` is [samples, channels], from -1 to 1."""
    with wave.open(str(path), "wb") as file:
        file.setparams((channels.shape[1], 2, rate, 0, "NONE", ""))
        file.writeframes((channels * 32767).astype("<i2").tobytes())
    return Path(path)
