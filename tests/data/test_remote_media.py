"""Media in object stores give what the same files on a disk give."""

import json
import multiprocessing
import os
import shutil
import tarfile

import numpy as np
import pytest

from nemo_mm.data import open_media
from nemo_mm.data.remote.paths import as_path
from nemo_mm.errors import DataError, NetworkError
from tests.support import datasets
from tests.support.sources import INPUTS, write_files


def record(image):
    return {"image": image, "prompt": "What is it?", "response": "Noise."}


def write_records(name, images):
    return (
        write_files(".", {name: "".join(json.dumps(record(one)) + "\n" for one in images)}) and name
    )


def pixels(path, *overrides):
    corpus = datasets.run_data(path, *overrides).corpus
    items = map(corpus.locate, range(len(corpus)))
    return np.stack([part.library.load(part.samples(at)[0].media[0]) for part, at in items])


@pytest.fixture
def pictures(tmp_path):
    write_files("set", {"a.png": None, "sub/b #1.png": None})
    write_records("set/data.jsonl", ["a.png", "./sub/b #1.png"])
    return tmp_path / "set"


def test_remote_media_equal_local_ones_wherever_they_are_named(s3, pictures):
    for at, name in enumerate(["a.png", "sub/b #1.png"]):
        with tarfile.open(pictures / f"{at}.tar", "w") as tar:
            tar.add(pictures / name, name)
    expected, remote = pixels("set/data.jsonl"), s3.upload(pictures)
    shutil.copy("set/data.jsonl", "data.jsonl")
    write_records("addresses.jsonl", [f"{remote}/a.png", f"{remote}/sub/b #1.png"])
    mixed = write_records("mixed.jsonl", [f"{remote}/a.png", f"{pictures}/sub/b #1.png"])
    for settings in (
        [f"{remote}/data.jsonl"],
        ["data.jsonl", f"model.data.image_folder={remote}/"],
        ["data.jsonl", f"model.data.image_folder='{remote}/{{0..1}}.tar'"],
        [f"{remote}/data.jsonl", "model.data.image_folder=set"],
        ["addresses.jsonl"],
        [s3.upload(mixed)],
    ):
        np.testing.assert_array_equal(pixels(*settings), expected, err_msg=str(settings))


def test_a_name_that_no_store_can_hold_is_no_network_error(s3):
    s3.fail()
    for name in ("A" * 2000, "\udc80.png", "s3://no bucket/a.png"):
        assert open_media(as_path(s3.address)).find(name) is None


def test_clips_and_folders_of_frames(s3):
    s3.upload(INPUTS / "frames")
    s3.upload(INPUTS / "animated.webp")
    for name in ("frames", "animated.webp"):
        assert open_media(s3.address).video(name, 3) == open_media(INPUTS).video(name, 3)
    assert s3.fetched().count("animated.webp") == 1


def test_a_missing_picture_is_a_bad_record_until_it_is_uploaded(s3, pictures):
    remote = s3.upload(pictures)
    s3.delete("set/a.png")
    problem = datasets.only_problem(f"{remote}/data.jsonl")
    assert f"a.png is not found in {remote}" in str(problem)
    s3.upload(pictures)
    assert len(datasets.run_data(f"{remote}/data.jsonl").corpus) == 2
    with pytest.raises(DataError, match=f"{remote}/none does not exist"):
        open_media(f"{remote}/none")


@pytest.mark.parametrize("kind", ["error", "denied"])
def test_a_failing_store_makes_no_bad_record(s3, pictures, kind):
    os.environ["NEMO_MM_RETRY_SECONDS"] = "0"
    settings = [s3.upload(pictures) + "/data.jsonl", "model.data.skip_bad_records=9"]
    workers = ["model.data.preprocessing_batch_size=1", "model.data.preprocessing_num_workers=2"]
    for method, more in (("HEAD", workers), ("GET", [])):  # when indexing, and when loading
        s3.fail(kind, key="a.png", method=method)
        with pytest.raises(NetworkError, match=r"set/a\.png"):
            pixels(*settings, *more)
        s3.mend()
    assert len(pixels(*settings)) == 2


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_store_that_was_used_serves_a_forked_process(s3, pictures):
    store = open_media(s3.upload(pictures))
    store.image("a.png")
    child = multiprocessing.get_context("fork").Process(target=store.image, args=["sub/b #1.png"])
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert s3.fetched() == ["set/a.png", "set/sub/b #1.png"]
