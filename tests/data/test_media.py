"""Media beyond the field files: shards, long and trimmed clips, sounds, resizing and limits."""

import struct
import tarfile
import zlib
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from nemo_mm.checkpoint.resolve import resolve_model
from nemo_mm.data import open_media
from nemo_mm.data.media import containers, timeline
from nemo_mm.errors import DataError
from nemo_mm.models.encoders.resizing import Resizer
from tests.support import datasets, text
from tests.support.samples import noise_image, record, write_audio, write_records, write_video


def greys(count):
    return [Image.new("RGB", (32, 32), (10 + 3 * number,) * 3) for number in range(count)]


def numbers(frames):
    return [round((np.mean(frame) - 10) / 3) for frame in frames]


def frames_of(source, *options):
    path = write_records("a.json", [record("<video>q", "a", video=source)])
    (part,) = datasets.run_data(path, *(f"model.data.{option}" for option in options)).corpus.parts
    (sample,) = part.samples(0)
    frames = part.library.load(sample.media[0])
    assert sample.placeholders[0].length == len(frames) * datasets.features_per_image()
    return numbers(frames)


@pytest.mark.parametrize("folder", ["s_{00..02}.tar", "s_*.tar", "[s_00.tar,s_01.tar,s_02.tar]"])
def test_tar_shards(folder):
    for number in range(3):
        noise_image(number).save("file.png")
        with tarfile.open(f"s_{number:02}.tar", "w") as archive:
            archive.add("file.png", f"./{number}.png")
    path = write_records("a.json", [record("q", "a", image=f"{n}.png") for n in range(3)])
    (part,) = datasets.run_data(path, f"model.data.image_folder={folder}").corpus.parts
    for number in range(3):
        (picture,) = part.library.frames(part.samples(number)[0].media[0])
        assert picture.tobytes() == noise_image(number).tobytes()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["num_frames=4"], [0, 13, 26, 39]),
        (["num_frames=4", "video_reader=decord"], [0, 13, 26, 39]),
        (["video_fps=1"], [0, 9, 19, 29, 39]),
        (["video_maxlen=2"], [0, 39]),
        (["num_frames=-1"], list(range(40))),
        (["splice_single_frame=middle", "image_aspect_ratio=pad"], [20]),
    ],
)
def test_frames_of_a_clip_with_several_key_frames(options, expected):
    if "video_reader=decord" in options:
        pytest.importorskip("decord")
    write_video("clip.mp4", greys(40), g="12", bf="2", crf="5")
    assert frames_of("clip.mp4", *options) == expected


@pytest.mark.parametrize(
    ("name", "codec"), [("a.avi", "mpeg4"), ("a.mkv", "libx264"), ("a.ts", "libx264")]
)
def test_other_containers(name, codec):
    write_video(name, greys(40), codec=codec, g="12", qmax="2")
    assert numbers(open_media(".").video(name, 4)) == [0, 13, 26, 39]


def test_a_trimmed_clip_gives_only_what_a_player_shows():
    write_video("whole.mp4", greys(40), bf="0", crf="5")
    with av.open("whole.mp4") as source, av.open("trimmed.mp4", "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in (packet for packet in source.demux() if packet.size):
            packet.pts = packet.dts = packet.pts - 10 * packet.duration  # makes an edit list
            packet.stream = stream
            target.mux(packet)
    assert numbers(open_media(".").video("trimmed.mp4", 2)) == [10, 39]


def test_a_list_of_frames():
    for number, frame in enumerate(greys(5)):
        frame.save(f"{number}.png")
    names = [[f"{number}.png" for number in range(5)]]
    assert frames_of(names) == [0, 1, 2, 3, 4]
    assert frames_of(names, "num_frames=3") == [0, 2, 4]


def test_sound_is_mono_and_resampled():
    tone = np.sin(2 * np.pi * 440 * np.arange(44100) / 44100)
    write_audio("a.wav", np.stack([0.8 * tone, 0.2 * tone], 1), 44100)
    found = open_media(".").audio("a.wav")
    expected = 0.5 * np.sin(2 * np.pi * 440 * np.arange(16000) / 16000)
    np.testing.assert_allclose(found[50:-50], expected[50:-50], atol=1e-3)
    Path("cut.wav").write_bytes(Path("a.wav").read_bytes()[:9000])
    with pytest.raises(DataError, match=r"cut\.wav is truncated"):
        open_media(".").audio("cut.wav")


@pytest.fixture
def tower():
    return resolve_model(text.model_settings()).tower


def test_pad_centres_the_picture_on_the_mean_colour(tower):
    pixels = Resizer(replace(tower, aspect="pad"))(Image.new("RGB", (32, 15), "white"), 32, 32)
    assert (pixels[8:23] == 255).all()
    assert (pixels[:8] == (122, 116, 104)).all() and (pixels[23:] == (122, 116, 104)).all()


@pytest.mark.parametrize(
    ("size", "limited"), [((2000, 1000), (1086, 543)), ((10, 20), (22, 45)), ((99, 50), (99, 50))]
)
def test_pixel_limits(size, limited, tower):
    assert Resizer(tower, 32**2, 768**2).limited_size(*size) == limited


@pytest.mark.parametrize("size", [(640, 427), (333, 500), (17, 300), (224, 224)])
@pytest.mark.parametrize(("library", "suffix"), [("pillow", "Pil"), ("torch", "")])
def test_pixels_equal_those_of_transformers(library, suffix, size, tower):
    import transformers

    picture = noise_image(0, *size)
    for family, short_side in (("CLIP", 224), ("Siglip", None)):
        processor = getattr(transformers, f"{family}ImageProcessor{suffix}")()
        expected = processor(picture, do_rescale=False, do_normalize=False).pixel_values[0]
        shape = replace(tower, image_size=224, short_side=short_side)
        found = Resizer(shape, library=library)(picture, 224, 224)
        np.testing.assert_array_equal(found.transpose(2, 0, 1), expected)


@pytest.mark.parametrize("side", [16_000, 60_000])
def test_a_picture_over_the_limit_is_refused_by_its_header(side):
    noise_image(0).save("a.png")
    content = bytearray(Path("a.png").read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    with pytest.raises(DataError, match="over the limit of 250,000,000"):
        open_media(".").image(bytes(content))


def test_a_clip_over_the_limit_is_refused():
    from fractions import Fraction

    write_video("a.mkv", greys(14), rate=Fraction(1, 3600))
    with pytest.raises(DataError, match="longer than the limit of 12 hours"):
        open_media(".").video("a.mkv", 2)


@pytest.mark.parametrize(
    ("module", "limit", "words"),
    [
        (timeline, "MAX_FRAMES", "limit of 0 frames"),
        (containers, "TIME_LIMIT_SECONDS", "within 0 s"),
    ],
)
def test_endless_clips_end_in_an_error(module, limit, words, monkeypatch):
    write_video("a.mp4", greys(4))
    monkeypatch.setattr(module, limit, 0)
    with pytest.raises(DataError, match=f"a.mp4 .*{words}"):
        open_media(".").video("a.mp4", 2)


def test_a_playlist_opens_no_other_file():
    write_video("secret.mp4", greys(4))
    Path("list.mp4").write_text("ffconcat version 1.0\nfile secret.mp4\n")
    with pytest.raises(DataError, match="not video"):
        open_media(".").video("list.mp4", 2)


def test_a_title_that_is_not_utf8_does_no_harm():
    with av.open("a.mp4", "w") as container:
        container.metadata["title"] = "TITLE"
        stream = container.add_stream("libx264", 8, width=32, height=32)
        for frame in [*map(av.VideoFrame.from_image, greys(4)), None]:
            container.mux(stream.encode(frame))
    Path("a.mp4").write_bytes(Path("a.mp4").read_bytes().replace(b"TITLE", b"caf\xe9s"))
    assert len(open_media(".").video("a.mp4", 2)) == 2
