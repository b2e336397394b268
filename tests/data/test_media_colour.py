"""Colour follows a file's profile, bit depth and transfer curve, and caches know when it did."""

import io
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image, ImageCms

from nemo_mm.data.media import profiles
from tests.support import media
from tests.support.media import INPUTS, RED, encoded, grey_tiff, icc_profile, library, loaded
from tests.support.samples import noise_image

LINEAR_RGB, LINEAR_GREY = icc_profile(1.0, media.SRGB), icc_profile(1.0)
HALF_LIGHT = 188  # sRGB's level for the light that a linear file stores as 128
PQ, HLG, BT709, BT2020 = 16, 18, 1, 9


def is_corrected(kind, reference, folder="."):
    files = library(folder)
    return files.colour_was_corrected(files.describe(kind, reference))


def assert_colour(pixels, expected, within=1):
    np.testing.assert_allclose(pixels, np.broadcast_to(expected, pixels.shape), atol=within)


def test_a_wide_gamut_picture_is_red():
    assert_colour(loaded("image", "wide_gamut.jpg", INPUTS)[8, 8], (198, 42, 40), 2)
    assert is_corrected("image", "wide_gamut.jpg", INPUTS)


@pytest.mark.parametrize(
    ("mode", "format", "profile"),
    [
        *(("RGB", format, LINEAR_RGB) for format in ("JPEG", "PNG", "TIFF", "WEBP", "AVIF")),
        *((mode, "PNG", LINEAR_RGB) for mode in ("P", "RGBA")),
        *((mode, "PNG", LINEAR_GREY) for mode in ("L", "LA")),
        ("L", "JPEG", LINEAR_GREY),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_profile_is_followed_in_every_mode(mode, format, profile):
    image = Image.new("RGB", (8, 8), (128,) * 3).convert(mode, palette=Image.Palette.ADAPTIVE)
    content = encoded(image, format, icc_profile=profile)
    assert_colour(loaded("image", content), HALF_LIGHT)
    assert is_corrected("image", content)


def test_transparency_is_laid_over_white_after_the_profile():
    image = Image.fromarray(np.array([[[128] * 3 + [alpha] for alpha in (0, 128, 255)]], np.uint8))
    pixels = loaded("image", encoded(image, "PNG", icc_profile=LINEAR_RGB))
    assert pixels[0, :, 0].tolist() == [255, 221, HALF_LIGHT]


def test_a_deep_grey_keeps_its_shadows_through_a_profile():
    image = Image.fromarray(np.array([[0, 100, 128 * 257, 65535]], np.uint16))
    pixels = loaded("image", encoded(image, "PNG", icc_profile=LINEAR_GREY))
    assert pixels[0, :, 0].tolist() == [0, 5, HALF_LIGHT, 255]


def test_cmyk_follows_its_profile_as_it_always_did():
    content = encoded(Image.new("CMYK", (8, 8), 255), "TIFF", icc_profile=media.cmyk_profile())
    assert_colour(loaded("image", content), 119)
    assert not is_corrected("image", content)


@pytest.mark.parametrize(
    "profile",
    [
        ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(),
        b"no profile",
        LINEAR_RGB[:200],
        LINEAR_GREY,
        media.cmyk_profile(),
    ],
    ids=["sRGB", "nonsense", "cut off", "for grey", "for CMYK"],
)
def test_pixels_stay_as_stored_under_srgb_or_a_useless_profile(profile):
    content = encoded(noise_image(0), "PNG", icc_profile=profile)
    np.testing.assert_array_equal(loaded("image", content), noise_image(0))
    assert not is_corrected("image", content)


def test_a_profile_is_built_once():
    profiles._transform.cache_clear()
    for seed in range(3):
        loaded("image", encoded(noise_image(seed), "PNG", icc_profile=LINEAR_RGB))
    assert profiles._transform.cache_info().misses == 1


def test_twelve_bits_reach_white():
    pixels = loaded("image", "twelve_bit.tif", INPUTS)
    assert (pixels.min(), pixels.max()) == (0, 255)
    assert is_corrected("image", "twelve_bit.tif", INPUTS)


def row(values, dtype, tags=None):
    pixels = np.array(values, dtype)
    return grey_tiff(pixels.tobytes(), len(values), 1, 8 * pixels.itemsize, tags=tags)


DEPTHS = {
    "12 bits, big-endian": (grey_tiff(b"\x33\x3f\xff", 2, 1, 12, ">"), [51, 255], True),
    "10 bits in 16": (row([205, 1023], "<u2", {281: 1023}), [51, 255], True),
    "a wrong full scale": (row([13107, 65535], "<u2", {281: 1023}), [51, 255], False),
    "a mere statistic": (row([0, 13107], "<u2", {281: 13107}), [0, 51], False),
    "signed": (row([-5, 32767], "<i2", {339: 2}), [0, 255], True),
    "zero is white": (row([0, 65535], "<u2", {262: 0}), [255, 0], True),
    "dark 16 bits": (row([0, 257], "<u2"), [0, 1], False),
    "PGM of 12 bits": (b"P5 2 1 4095 \x03\x33\x0f\xff", [51, 255], False),
    "dark PGM": (b"P5 2 1 65535 \x00\x00\x00\xff", [0, 1], True),
}


@pytest.mark.parametrize(("content", "expected", "corrected"), DEPTHS.values(), ids=DEPTHS)
def test_white_is_what_the_header_says(content, expected, corrected):
    assert loaded("image", content)[0, :, 0].tolist() == expected
    assert is_corrected("image", content) == corrected


def test_all_32_bits_count():
    assert loaded("image", row([2**32 // 5, 2**32 - 1], "<u4"))[0, :, 0].tolist() == [51, 255]


@pytest.mark.parametrize("reader", ["pyav", "decord"])
def test_pq_video_is_a_clear_red(reader):
    pytest.importorskip("av" if reader == "pyav" else reader)
    assert_colour(loaded("video", "hdr_pq.mp4", INPUTS, video_reader=reader), RED, 3)
    assert is_corrected("video", "hdr_pq.mp4", INPUTS)
    assert not is_corrected("video", "three_colours.mp4", INPUTS)


def write_tagged(signal, transfer, primaries):
    with av.open("a.mkv", "w") as container:
        stream = container.add_stream("ffv1", 8, width=16, height=16, pix_fmt="gbrp16le")
        stream.codec_context.color_trc, stream.codec_context.color_primaries = transfer, primaries
        pixels = np.full((16, 16, 3), np.multiply(signal, 65535), np.uint16)
        frame = av.VideoFrame.from_ndarray(pixels, "rgb48le")
        container.mux([*stream.encode(frame), *stream.encode()])
    return "a.mkv"


# ITU-R BT.2408 gives the signals of a grey card (26 nits) and of white (203 nits).
@pytest.mark.parametrize(
    ("transfer", "grey_card", "white"), [(PQ, 0.38, 0.58), (HLG, 0.38, 0.75)], ids=["PQ", "HLG"]
)
def test_hdr_keeps_midtones_and_compresses_highlights(transfer, grey_card, white):
    black, grey, white, peak = (
        loaded("video", write_tagged(signal, transfer, BT2020))
        for signal in (0, grey_card, white, 1)
    )
    assert_colour(black, 0, 0)
    assert_colour(grey, 100)
    assert_colour(white, 231)
    assert peak.min() > 248


def test_wide_primaries_count_without_hdr():
    signal = np.divide((165, 69, 48), 255)  # RED, in the primaries of BT.2020
    assert_colour(loaded("video", write_tagged(signal, BT709, BT2020)), RED, 2)
    assert_colour(loaded("video", write_tagged(signal, BT709, BT709)), (165, 69, 48))


def test_an_hdr_heic_is_mapped_too():
    pillow_heif = pytest.importorskip("pillow_heif")
    file, stored = io.BytesIO(), Image.new("RGB", (16, 16), (148,) * 3)
    tags = {"color_primaries": BT2020, "transfer_characteristics": PQ, "matrix_coefficients": 9}
    pillow_heif.from_pillow(stored).save(file, quality=-1, **tags)
    assert_colour(loaded("image", file.getvalue()), 231)
    assert is_corrected("image", file.getvalue())


def test_an_hdr_avif_is_mapped_too():
    with av.open("a.avif", "w") as container:
        stream = container.add_stream("libsvtav1", 1, width=64, height=64, pix_fmt="yuv420p10le")
        stream.codec_context.color_trc, stream.codec_context.color_primaries = PQ, BT2020
        frame = av.VideoFrame.from_image(Image.new("RGB", (64, 64), (148,) * 3))
        container.mux([*stream.encode(frame), *stream.encode()])
    assert_colour(loaded("image", "a.avif"), 231)


def test_a_broken_file_was_not_corrected():
    Path("a.png").write_text("text")
    files = library(needs_size=False)
    assert not files.colour_was_corrected(files.describe("image", "a.png"))
