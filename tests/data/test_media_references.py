"""The ways in which a record names its media: folders, time ranges, base64 and stray files."""

import base64
import json
import os
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from nemo_mm.data import open_media
from nemo_mm.data.conversation import Excerpt
from nemo_mm.data.read_stats import ReadStats
from nemo_mm.errors import DataError
from tests.support import datasets
from tests.support.media import INPUTS, encoded, library, loaded, write_sound
from tests.support.samples import noise_image, record, write_records, write_video

CLIP = "three_colours.mp4"


def colours(frames):
    return "".join("rgb"[np.mean(frame, axis=(0, 1)).argmax()] for frame in frames)


def grey(level):
    return Image.new("RGB", (16, 16), (level,) * 3)


def levels(frames):
    return [round(np.mean(frame) / 10) for frame in frames]


def corpus_of(path, folder, *options):
    return datasets.run_data(path, f"model.data.image_folder={folder}", *options).corpus


def first_media(path, folder, *options):
    """The decoded frames of each record's first media item, by way of the stored index."""
    corpus = corpus_of(path, folder, *options)
    (part,) = corpus.parts
    return [part.library.frames(part.samples(at)[0].media[0]) for at in range(len(corpus))]


def test_an_animated_webp_is_a_video():
    assert colours(open_media(INPUTS).video("animated.webp", 3)) == "rbg"


@pytest.mark.parametrize("format", ["GIF", "WEBP", "PNG", "AVIF"])
def test_animations_are_timed_alike(format):
    first, *rest = (grey(10 * number) for number in range(4))
    options = {"duration": [500, 500, 2000, 1000], "lossless": True}
    content = encoded(first, format, save_all=True, append_images=rest, **options)
    assert levels(loaded("video", content)) == [0, 1, 2, 3]
    assert levels(loaded("video", content, video_fps=0.5)) == [0, 3]
    assert levels(loaded("video", Excerpt(content, 1.5, 2.5))) == [2]
    assert levels(loaded("video", Excerpt(content, 2.5))) == [2, 3]


def test_the_still_of_an_animated_png_is_no_frame():
    options = {"save_all": True, "append_images": [grey(10), grey(20)], "default_image": True}
    assert levels(open_media(".").video(encoded(grey(90), "PNG", **options), -1)) == [1, 2]


def test_the_case_of_a_folder_of_frames():
    (frames,) = first_media(INPUTS / "frames_folder.jsonl", INPUTS)
    expected = [open_media(INPUTS).image(f"frames/{number}.png") for number in range(1, 5)]
    np.testing.assert_array_equal(frames, expected)


@pytest.fixture
def frame_folder():
    Path("media/clip/thumbnails").mkdir(parents=True)
    for number in (10, 2, 1):
        grey(10 * number).save(f"media/clip/frame_{number}.png")
    for other in ("._frame_1.png", "notes.txt", "thumbnails/1.png", "../clip0.png"):
        Path("media/clip", other).write_text("no frame")
    with tarfile.open("media.tar", "w") as archive:
        archive.add("media", ".")


@pytest.mark.parametrize("store", ["media", "media.tar"])
@pytest.mark.parametrize("name", ["clip", "./clip/"])
def test_frames_are_in_natural_order(store, name, frame_folder):
    assert levels(loaded("video", name, store)) == [1, 2, 10]
    assert levels(open_media(store).video(name, 2)) == [1, 10]


def test_a_new_frame_renews_the_index(frame_folder):
    path = write_records("a.json", [record("<video>q", "a", video="clip")])
    assert levels(*first_media(path, "media")) == [1, 2, 10]
    grey(30).save("media/clip/frame_3.png")
    os.utime("media/clip", (1, 1))
    assert levels(*first_media(path, "media")) == [1, 2, 3, 10]


def test_a_folder_that_is_no_video_is_called_a_folder(frame_folder):
    Path("media/empty").mkdir()
    with pytest.raises(DataError, match=r"empty in .* is a folder, and it holds no images"):
        loaded("video", "empty", "media")
    with pytest.raises(DataError, match="is a folder, which only a video can be"):
        loaded("image", "clip", "media")


def test_a_range_of_frames_says_which_rate_it_assumes(frame_folder):
    files, stats = library("media"), ReadStats()
    assert levels(files.load(files.describe("video", Excerpt("clip", 0.5), stats))) == [2, 10]
    assert "2 frames a second" in next(iter(stats.warnings))


def test_the_case_of_a_time_range():
    videos = first_media(INPUTS / "video_segment.jsonl", INPUTS)
    assert list(map(colours, videos)) == ["ggg", "ggg"]


@pytest.mark.parametrize(
    ("start", "end", "options", "expected"),
    [
        (2, 4, {"num_frames": 5}, "ggggg"),
        (2, 4, {"num_frames": 5, "video_reader": "decord"}, "ggggg"),
        (0, 2, {}, "rrrr"),
        (3, None, {"video_fps": 1}, "gbb"),
        (4.01, 4.02, {}, "b"),
        (0, 3, {"splice_single_frame": "last"}, "g"),
    ],
)
def test_a_range_is_sampled_as_a_clip_of_its_own(start, end, options, expected):
    if "video_reader" in options:
        pytest.importorskip("decord")
    assert colours(loaded("video", Excerpt(CLIP, start, end), INPUTS, **options)) == expected


@pytest.mark.parametrize(("name", "codec"), [("a.avi", "mpeg4"), ("a.ts", "libx264")])
def test_a_range_counts_from_the_first_frame(name, codec):
    write_video(name, [grey(10 * number) for number in range(24)], codec=codec, g="5", qmax="2")
    assert levels(loaded("video", Excerpt(name, 1, 2), num_frames=-1)) == list(range(8, 16))


def chirp(rate, seconds=6):
    time = np.arange(rate * seconds) / rate
    return 0.5 * np.sin(2 * np.pi * (100 + 20 * time) * time)


@pytest.mark.parametrize("start", [0.5, 4])
@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.wav", "pcm_s16le"), ("a.flac", "flac"), ("a.mp3", "mp3"), ("a.m4a", "aac")],
)
def test_a_range_of_sound_is_that_part_of_the_whole(name, codec, start):
    write_sound(name, chirp(16000), 16000, codec)
    expected = loaded("audio", name)[int(start * 16000) :][:16000]
    np.testing.assert_allclose(
        loaded("audio", Excerpt(name, start, start + 1)), expected, atol=1e-3
    )


def test_sound_may_change_its_rate_midway():
    parts = [
        write_sound("a.aac", chirp(rate, 1), rate, "aac").read_bytes() for rate in (8000, 16000)
    ]
    assert len(loaded("audio", b"".join(parts))) == sum(len(loaded("audio", p)) for p in parts)


@pytest.fixture(params=["video", "audio"])
def six_seconds(request):
    if request.param == "video":
        return "video", str(INPUTS / CLIP)
    return "audio", str(write_sound("a.wav", chirp(8000), 8000, "pcm_s16le"))


def test_a_range_outside_the_clip_is_refused_while_indexing(six_seconds):
    (kind, name), files = six_seconds, library(needs_size=False, num_frames=2)
    for start in (6, 2000):
        with pytest.raises(DataError, match=rf"{start} s to 3900 s lies outside .* lasts 6\.00 s"):
            files.describe(kind, Excerpt(name, start, 3900))
    with pytest.raises(DataError, match=r"3 s to 2 s of .* must end after it starts"):
        files.describe(kind, Excerpt(name, 3, 2))


def test_a_range_past_the_end_is_a_repair(six_seconds):
    kind, name = six_seconds
    for end, repairs in ((6.04, 0), (9, 1)):
        stats = ReadStats()
        library().describe(kind, Excerpt(name, 5, end), stats)
        assert stats.repairs.total() == repairs


def test_ranges_have_their_own_keys(six_seconds):
    (kind, name), files = six_seconds, library(num_frames=2)
    items = [files.describe(kind, Excerpt(name, start, start + 2)) for start in (0, 2)]
    items.append(files.describe(kind, name))
    assert len(set(items)) == len(set(map(files.fingerprint, items))) == 3


def test_the_case_of_bare_base64():
    ((picture,),) = first_media(INPUTS / "bare_base64.jsonl", INPUTS)
    (text,) = json.loads((INPUTS / "bare_base64.jsonl").read_text())["images"]
    assert picture.size == (96, 48) and picture == open_media(".").image(base64.b64decode(text))


@pytest.mark.parametrize("side", [1, 20, 200])
@pytest.mark.parametrize("prefix", ["", "data:image/png;base64,"])
def test_base64_in_all_its_spellings(side, prefix):
    picture = noise_image(0, side, side)
    content = encoded(picture, "PNG")
    for text in (base64.encodebytes(content), base64.urlsafe_b64encode(content).rstrip(b"=")):
        np.testing.assert_array_equal(loaded("image", prefix + text.decode()), picture)


def test_a_short_sound_in_bare_base64():
    content = write_sound("a.wav", np.zeros(50), 16000, "pcm_s16le").read_bytes()
    assert len(loaded("audio", base64.b64encode(content).decode())) == 50


@pytest.mark.parametrize("text", ["QUJD" * 50, "QUJD" * 500, "QUJD" * 5000 + "Q", "b'" + "Q" * 900])
def test_errors_quote_no_long_base64(text):
    with pytest.raises(DataError) as caught:
        loaded("image", text)
    assert text[:70] not in str(caught.value)


def test_a_missing_file_named_by_its_hash_is_not_base64():
    with pytest.raises(DataError, match=f"{'0f' * 32} is not found"):
        loaded("image", "0f" * 32)


def test_a_file_from_the_current_directory_is_announced(tmp_path):
    Path("pictures").mkdir()
    grey(10).save("a.png")
    path = write_records("a.json", [record("<image>q", "a", image="a.png")] * 2)
    corpus = corpus_of(path, "pictures")
    assert corpus.counts("repairs") == {"took image files from the current directory": 2}
    (warning,) = corpus.counts("warnings")
    assert f"not in {tmp_path / 'pictures'}," in warning and f"directory, {tmp_path}," in warning

    grey(20).save("pictures/a.png")
    os.utime("pictures", (1, 1))
    assert levels(first_media(path, "pictures")[0]) == [2]
    assert not corpus_of(path, "pictures").counts("warnings")


def test_a_full_path_is_no_stray_file(tmp_path):
    grey(10).save("a.png")
    stats = ReadStats()
    library(INPUTS).describe("image", str(tmp_path / "a.png"), stats)
    assert not stats.warnings and not stats.repairs
