"""Files like those that users really have, each with its expected result."""

import gzip
import hashlib
import random
import tarfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from nemo_mm.checkpoint.resolve import resolve_model
from nemo_mm.data import open_media
from nemo_mm.data.text.templates import TEMPLATES
from nemo_mm.errors import DataError
from nemo_mm.models.encoders.resizing import Resizer
from nemo_mm.utils.workers import Prefetcher
from tests.support import datasets, text
from tests.support.samples import GOLDEN, golden

FIELD = GOLDEN / "field"
CASES = golden("field/expected.json")["cases"]
FOLDER = f"model.data.image_folder={FIELD}"
FORMATS = {"llava": "sharegpt", "messages": "openai"}


def cases(kind, outcome):
    chosen = [case for case in CASES if case["kind"] == kind and case["outcome"] == outcome]
    return pytest.mark.parametrize("case", chosen, ids=[Path(case["file"]).name for case in chosen])


def assert_picture(image, expect):
    assert image.mode == "RGB" and expect["size"] in (None, list(image.size))
    corners = np.asarray(image)[[0, 0, -1, -1], [0, -1, 0, -1]]
    wanted = [
        expect["corners"][name] for name in ("top_left", "top_right", "bottom_left", "bottom_right")
    ]
    np.testing.assert_allclose(corners, wanted, atol=expect["tolerance"], rtol=0)


def frame_numbers(frames, expect):
    greys = [np.mean(frame.getpixel((frame.width // 2, frame.height // 2))) for frame in frames]
    distances = np.abs(np.subtract.outer(greys, expect["centre_grey"]))
    assert distances.min(1).max() <= 4
    return distances.argmin(1).tolist()


def assert_video(store, name, expect):
    frames, total = store.video(name, expect["ask"]), expect["frame_count"]
    assert_picture(frames[0], expect)
    numbers = frame_numbers(frames, expect)
    assert len(frames) == expect["ask"] and len({frame.size for frame in frames}) == 1
    assert numbers == sorted(numbers) and len(set(numbers)) == min(total, expect["ask"])
    assert (numbers[0], numbers[-1]) == (0, total - 1)
    assert frame_numbers(store.video(name, -1), expect) == list(range(total))


def assert_message(message, expect):
    assert all(word in message for word in expect["must_name"]), message
    assert any(word in message.lower() for word in expect["any_of"]), message


def test_the_fixtures_kept_their_bytes():
    assert all(
        hashlib.sha256((FIELD / case["file"]).read_bytes()).hexdigest() == case["sha256"]
        for case in CASES
    )


@cases("image", "ok")
def test_pictures(case):
    image = open_media(FIELD).image(case["file"])
    assert_picture(image, case["expect"])
    for aspect in ("square", "pad", "keep"):
        resize = Resizer(
            resolve_model(text.model_settings(f"model.data.image_aspect_ratio={aspect}")).tower
        )
        size = resize.input_size(*image.size)
        assert resize(image, *size).shape == (*size, 3) and min(size) >= 16


@cases("video", "ok")
def test_videos(case):
    assert_video(open_media(FIELD), case["file"], case["expect"])


@pytest.mark.parametrize(
    "case", [case for case in CASES if case["outcome"] == "error"], ids=lambda case: case["file"]
)
def test_broken_files(case):
    readers = {
        "image": open_media(FIELD).image,
        "video": lambda name: open_media(FIELD).video(name, 8),
        "tar": lambda name: open_media(FIELD / name),
        "dataset": lambda name: datasets.check(FIELD / name, FOLDER),
    }
    with pytest.raises(DataError) as caught:
        readers[case["kind"]](case["file"])
    assert_message(str(caught.value), case["expect"])


def is_medium(store, name):
    for read in (store.image, lambda name: store.video(name, 1)):
        with suppress(DataError):
            return bool(read(name))
    return False


@cases("tar", "ok")
def test_archives(case):
    path, expect = FIELD / case["file"], case["expect"]
    if expect.get("gunzip_first"):
        Path("plain.tar").write_bytes(gzip.decompress(path.read_bytes()))
        path = "plain.tar"
    store = open_media(path)
    with tarfile.open(path) as archive:
        names = [member.name for member in archive if member.isfile()]
    assert sum(is_medium(store, name) for name in names) == expect["media_count"]
    for name, member in expect["members"].items():
        if member["kind"] == "video":
            assert_video(store, name, member)
        else:
            assert_picture(store.image(name), member)
    for name in expect["absent"]:
        with pytest.raises(DataError, match="not found"):
            store.image(name)


def test_two_workers_read_one_archive():
    store = open_media(FIELD / "tars/many_members.tar.gz")
    numbers = random.Random(0).sample(range(5000), 5000)

    def colours(start):
        return [
            store.image(f"{n // 1000:02d}/{n:05d}.png").getpixel((0, 0))
            for n in numbers[start : start + 250]
        ]

    with Prefetcher(colours, range(0, 5000, 250), workers=2) as parts:
        assert [colour for part in parts for colour in part] == [
            (n // 256, n % 256, 77) for n in numbers
        ]


def answers(line):
    return [answer.replace("<|im_end|>", "").strip() for answer in line["trained_text"]]


@cases("dataset", "ok")
def test_datasets(case):
    path, expect = FIELD / case["file"], case["expect"]
    report = datasets.check(path, FOLDER)
    shown = {line["index"]: line for line in datasets.show(path, FOLDER)}
    problems = {problem["index"]: problem for problem in report["problems"]}
    assert (report["total"], report["usable"], len(shown)) == (
        expect["total"],
        expect["usable"],
        expect["usable"],
    )
    assert list(report["formats"]) == [FORMATS.get(expect["format"], expect["format"])]
    assert sum(report["repairs"].values()) == sum(
        record.get("repaired", 0) for record in expect["records"]
    )
    for record in expect["records"]:
        if not record["usable"]:
            assert_message(problems[record["index"]]["message"], record)
            continue
        line = shown[record["index"]]
        assert (line["images"], line["videos"]) == (record["images"], record["videos"])
        assert answers(line) == record.get(
            "trained_text", [record.get("chosen"), record.get("rejected")]
        )
        assert all(words in line["text"] for words in record.get("prompt_contains", ()))
        assert not any(words in line["text"] for words in record.get("prompt_lacks", ()))
    assert bool(report["would_stop"]) == bool(problems)
    assert not datasets.check(path, FOLDER, f"model.data.skip_bad_records={len(problems)}")[
        "would_stop"
    ]


@pytest.mark.parametrize("name", [name for name in TEMPLATES if name != "interleaved"])
def test_mask_traps_under_every_template(name):
    (case,) = (case for case in CASES if "mask_traps" in case["file"])
    lines = datasets.show(
        FIELD / case["file"],
        FOLDER,
        f"model.data.conv_template={name}",
        "model.data.enable_thinking=false",
    )
    expected = [record["trained_text"] for record in case["expect"]["records"]]
    if name == "plain":  # it takes one round only
        expected = [answers for answers in expected if len(answers) == 1]
    end = TEMPLATES[name].answer.partition("{content}")[2].strip()
    assert [
        [found.strip().removesuffix(end).strip() for found in line["trained_text"]]
        for line in lines
    ] == expected
