"""Features that format 2 cached are used again, unless they came from wrong colours."""

import os
import shutil
from pathlib import Path

from tests.support.media import INPUTS
from tests.support.ranks import FROZEN_TOWER, train
from tests.support.samples import record, write_records

IMAGES = ("red.png", "wide_gamut.jpg")
# Where a run of format 2 put the demo tower's features of the two images, given this file time.
FILE_TIME = 10**9
FORMER_FOLDER = "59b1f6ad941927bd76a30c981d7c3597"
FORMER_NAMES = ("6e8a8f3205705675d400d0a2cb493dde", "bfef214c38c77eca9177e21c55f79263")


def newly_cached(run, images):
    data = write_records(f"{run}.json", [record("<image>Why?", "So.", image=one) for one in images])
    options = "model.data.cache_dir=cache", "model.data.feature_cache_gib=1", "trainer.max_steps=1"
    train(run, data, FROZEN_TOWER, *options)
    paths = Path("cache/features").rglob("*.npy")
    return [path for path in paths if FORMER_FOLDER not in path.parts]


def test_only_features_of_right_pixels_are_taken_over():
    for name in IMAGES:
        os.utime(shutil.copy(INPUTS / name, "."), (FILE_TIME, FILE_TIME))
    (of_red,) = newly_cached("first", IMAGES[:1])
    red_features = of_red.read_bytes()
    of_red.unlink()
    for name in FORMER_NAMES:
        path = Path("cache/features", FORMER_FOLDER, name[:2], f"{name}.npy")
        path.parent.mkdir(parents=True)
        path.write_bytes(red_features)
    (computed,) = newly_cached("second", IMAGES)
    assert computed != of_red and computed.read_bytes() != red_features
