"""Bad metadata never costs sound pixels, and no damaged file causes a traceback."""

import io
import os
import random
import struct
import zlib
from contextlib import suppress

import numpy as np
import pytest
from PIL import Image

from nemo_mm.data.conversation import Excerpt
from nemo_mm.data.media import image_files
from nemo_mm.errors import DataError
from tests.support import datasets, media
from tests.support.media import INPUTS, RED, encoded, exif, library, loaded, marked, png_chunk
from tests.support.samples import noise_image, write_video

TURNED = (274, 3, 1, b"\x06\0\0\0")
XMP_TURNED = b'<x tiff:Orientation="6"/>'
PNG, JPEG = encoded(marked(), "PNG"), encoded(marked(), "JPEG", quality=95)
# More rounds search longer: MEDIA_FUZZ_ROUNDS=2000 pytest tests/data/test_media_damage.py
ROUNDS = int(os.environ.get("MEDIA_FUZZ_ROUNDS", 25))


def assert_marked(pixels, turned):
    assert pixels.shape == ((96, 48, 3) if turned else (48, 96, 3))
    np.testing.assert_allclose(pixels[8, -8 if turned else 8], RED, atol=4)


@pytest.mark.parametrize(
    ("name", "turned"),
    [
        ("unreadable_exif.webp", False),
        ("exif_resolution_as_text.jpg", True),
        ("exif_software_as_number.jpg", True),
    ],
)
def test_bad_exif(name, turned):
    assert_marked(loaded("image", name, INPUTS), turned)


def test_data_check_accepts_bad_exif():
    options = f"model.data.image_folder={INPUTS}", "model.data.image_aspect_ratio=keep"
    assert datasets.check(INPUTS / "bad_exif.jsonl", *options)["problems"] == []


def segment(marker, data):
    return bytes([0xFF, marker]) + struct.pack(">H", len(data) + 2) + data


SEGMENTS = {
    "resolution of one letter": segment(
        0xE1, b"Exif\0\0" + exif((282, 2, 2, b"7\0\0\0"), (296, 3, 1, b"\x02\0\0\0"))
    ),
    "short JFIF": segment(0xE0, b"JFIF\0"),
    "short profile": segment(0xE2, b"ICC_PROFILE\0"),
    "short Adobe": segment(0xEE, b"Adobe"),
    "short Photoshop": segment(0xED, b"Photoshop 3.0\08BIM\x03\xed"),
    "bad list of pictures": segment(0xE2, b"MPF\0II*\0"),
    "bad XMP": segment(0xE1, b"http://ns.adobe.com/xap/1.0/\0\xff\xfe<tiff:Orientation>x"),
}


@pytest.mark.parametrize("bad", SEGMENTS.values(), ids=SEGMENTS)
def test_a_bad_jpeg_segment_is_skipped(bad):
    without_jfif = JPEG[20:]  # whose resolution would take precedence
    assert_marked(loaded("image", JPEG[:2] + bad + without_jfif), turned=False)


CHUNKS = {
    "long text": png_chunk(b"zTXt", b"prompt\0\0" + zlib.compress(bytes(2**21))),
    "endless text": png_chunk(b"zTXt", b"prompt\0\0" + zlib.compress(bytes(2**24 + 9))),
    "much text": png_chunk(b"zTXt", b"prompt\0\0" + zlib.compress(bytes(2**20))) * 70,
    "unknown compression": png_chunk(b"iCCP", b"name\0\x07abc"),
    "short resolution": png_chunk(b"pHYs", b"\0"),
    "wrong checksum": png_chunk(b"tEXt", b"a\0b")[:-4] + bytes(4),
    "bad EXIF as text": png_chunk(b"tEXt", b"Raw profile type exif\0\n\n\nnot hex"),
    "XMP as text": png_chunk(b"tEXt", b"xmp\0<x/>"),
}


@pytest.mark.parametrize("at", [33, -12], ids=["before the pixels", "after them"])
@pytest.mark.parametrize("bad", CHUNKS.values(), ids=CHUNKS)
def test_a_bad_png_chunk_is_skipped(bad, at):
    np.testing.assert_array_equal(loaded("image", PNG[:at] + bad + PNG[at:]), marked())


ORIENTED = {
    "PNG, after the pixels": PNG[:-12] + png_chunk(b"eXIf", exif(TURNED)) + PNG[-12:],
    "PNG, odd tag": encoded(marked(), "PNG", exif=exif(TURNED, (305, 3, 1, bytes(4)))),
    "WebP, XMP beside bad EXIF": encoded(
        marked(), "WEBP", lossless=True, exif=b"nonsense", xmp=XMP_TURNED
    ),
    "TIFF": encoded(marked(), "TIFF", tiffinfo={274: 6}),
    "TIFF, XMP": encoded(marked(), "TIFF", tiffinfo={700: XMP_TURNED}),
}


@pytest.mark.parametrize("content", ORIENTED.values(), ids=ORIENTED)
def test_the_index_knows_the_upright_size(content):
    assert_marked(loaded("image", content), turned=True)


@pytest.mark.parametrize("tags", [{700: 5}, {34675: 5}, {40965: 5}, {34665: 60000}], ids=str)
def test_a_bad_tiff_tag_is_skipped(tags):
    content = media.grey_tiff(b"\x10\x20", 2, 1, 8, tags={274: 6} | tags)
    assert loaded("image", content)[..., 0].tolist() == [[16], [32]]


@pytest.mark.parametrize("content", [PNG[:-40], JPEG[:-40]], ids=["PNG", "JPEG"])
def test_missing_pixels_are_still_refused(content):
    with pytest.raises(DataError, match="truncated or damaged"):
        loaded("image", content)


def test_pillow_is_as_strict_as_before_for_others():
    content = PNG[:33] + CHUNKS["long text"] + PNG[33:]
    loaded("image", content)
    with pytest.raises(ValueError, match="too large"):
        Image.open(io.BytesIO(content))


def heic(image, **options):
    file = io.BytesIO()
    pytest.importorskip("pillow_heif").from_pillow(image).save(file, quality=-1, **options)
    return file.getvalue()


def test_heic_is_read_upright():
    assert_marked(loaded("image", heic(marked())), turned=False)
    assert_marked(loaded("image", heic(marked(), exif=b"Exif\0\0" + exif(TURNED))), turned=True)


def test_heic_names_its_extra_while_indexing(monkeypatch, tmp_path):
    (tmp_path / "a.HEIC").write_bytes(heic(marked()))
    monkeypatch.setattr(image_files, "reads_heif", lambda: False)
    with pytest.raises(DataError, match=r"a\.HEIC .* pip install 'nemo-mm\[heif\]'"):
        library(needs_size=False).describe("image", "a.HEIC")


def sound_file(kind, format):
    frames = [noise_image(seed, 32, 16) for seed in range(6)]
    if kind == "image":
        profile = media.icc_profile(1.8, media.SRGB)
        options = {"exif": b"Exif\0\0" + exif(TURNED), "icc_profile": profile}
        if format == "HEIF":
            return heic(frames[0], **options)
        return encoded(frames[0], format, **options)
    if format.isupper():
        return encoded(frames[0], format, save_all=True, append_images=frames[1:], duration=125)
    suffix, codec = format.split()
    if kind == "video":
        return write_video(f"a.{suffix}", frames, codec=codec).read_bytes()
    return media.write_sound(f"a.{suffix}", np.sin(np.arange(4000) / 9), 8000, codec).read_bytes()


def damaged(content, rng):
    content = bytearray(content)
    for _ in range(rng.choice((1, 1, 3, 10))):
        # Most of what a reader parses lies at either end.
        at = rng.choice((rng.randrange(300), -rng.randrange(600), rng.randrange(2**20)))
        at, length = at % len(content), rng.choice((1, 1, 2, 4))
        new = rng.choice((rng.randbytes(length), bytes(length), b"\xff" * length, b""))
        content[at : at + length] = new
    return bytes(content[: rng.randrange(len(content))] if rng.random() < 0.1 else content)


FORMATS = {
    "image": "JPEG,PNG,WEBP,GIF,BMP,TIFF,AVIF,HEIF,PPM,JPEG2000,ICO",
    "video": "mp4 libx264,mkv libx264,avi mpeg4,ts libx264,GIF,WEBP,PNG",
    "audio": "wav pcm_s16le,wav pcm_f32le,flac flac,mp3 mp3,m4a aac,ogg libopus",
}


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("kind", "format"), [(kind, one) for kind in FORMATS for one in FORMATS[kind].split(",")]
)
def test_a_damaged_file_is_read_or_refused_in_words(kind, format, monkeypatch, capfd):
    monkeypatch.setattr(image_files, "MAX_PIXELS", 10**6)  # a damaged size would only cost time
    content, rng, files = sound_file(kind, format), random.Random(format), library()
    loaded(kind, content)
    for number in range(ROUNDS):
        reference = damaged(content, rng)
        if kind != "image" and number % 2:
            reference = Excerpt(reference, 0.2, 0.4)
        with suppress(DataError):
            item = files.describe(kind, reference)
            files.fingerprint(item)
            shape = files.load(item).shape
            assert kind == "audio" or shape == (item.frames, item.height, item.width, 3)
    assert "Traceback" not in capfd.readouterr().err
