"""What the data sources yield, without a model."""

import json
from pathlib import Path

from nemo_mm.config.data_schema import DatasetConfig
from nemo_mm.data.sources.find import open_shards
from nemo_mm.utils.files import cache_folder
from tests.support.samples import GOLDEN, noise_image

INPUTS = GOLDEN / "inputs"


def shards(path, default_split="train", **settings):
    return open_shards(DatasetConfig(path=str(path), **settings), default_split, cache_folder())


def raw_records(path, *split, **settings):
    return [raw for shard in shards(path, *split, **settings) for raw in shard.records()]


def values(path, *split, **settings):
    return [raw.value for raw in raw_records(path, *split, **settings)]


def write_files(folder, files):
    """Write a picture for None, a text as it is, and anything else as JSON."""
    for seed, (name, content) in enumerate(files.items()):
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            noise_image(seed).save(path)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def answers(line):
    """The trained texts of a line of `data show`, without the end of the turn."""
    return [text.replace("<|im_end|>", "").strip() for text in line["trained_text"]]
