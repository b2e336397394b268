"""Small sets of shards, written by the `webdataset` library."""

import io
import json
from pathlib import Path

import webdataset
import yaml

from tests.support.samples import noise_image, record


def jpeg(seed, *size):
    noise_image(seed, *size).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def caption_sample(number):
    return {"jpg": jpeg(number), "txt": f"Picture {number}."}


def chat_sample(number):
    answer = f"Picture {number}." + " More." * (number % 5)
    return {"jpg": jpeg(number), "json": record("<image>\nWhich is it?", answer)}


def pair_sample(number):
    sides = {"chosen": f"Picture {number}.", "rejected": "No idea."}
    return {"jpg": jpeg(number), "json": {"question": "Which is it?", **sides}}


def write_shard(path, samples, first=0):
    """Samples without a `__key__` are numbered from `first`. A name in `.gz` is compressed."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with webdataset.TarWriter(str(path), mtime=0.5) as writer:
        for number, sample in enumerate(samples, first):
            writer.write({"__key__": f"{number:09}", **sample})
    return Path(path)


def write_shards(folder, shards=3, samples=4, make=chat_sample, name="{:05}.tar", first=0):
    """Write `samples` in each shard, numbered through from `first`, and return the paths."""
    starts = range(first, first + shards * samples, samples)
    return [
        write_shard(Path(folder, name.format(at)), map(make, range(start, start + samples)), start)
        for at, start in enumerate(starts)
    ]


def write_energon(folder, sample_type, field_map, splits, exclude=(), **described):
    """`splits` maps each split to the samples of each of its shards, `SPLIT-N.tar`."""
    counts, parts = {}, {}
    for split, shards in splits.items():
        parts[split] = [f"{split}-{at}.tar" for at in range(len(shards))]
        for name, samples in zip(parts[split], shards, strict=True):
            write_shard(Path(folder, name), samples, sum(counts.values()))
            counts[name] = len(samples)
    described["sample_type"] = {"__module__": "megatron.energon", "__class__": sample_type}
    if field_map:
        described["field_map"] = field_map
    (meta := Path(folder, ".nv-meta")).mkdir(exist_ok=True)
    (meta / ".info.json").write_text(json.dumps({"shard_counts": counts}))
    (meta / "dataset.yaml").write_text(yaml.safe_dump(described))
    (meta / "split.yaml").write_text(yaml.safe_dump({"split_parts": parts, "exclude": [*exclude]}))
    return Path(folder)
