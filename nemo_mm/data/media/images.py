"""Decode an image to what a viewer shows: upright, 8-bit sRGB."""

from contextlib import suppress
from typing import Any, BinaryIO

from PIL import ExifTags, Image

from nemo_mm.data.media import colour, containers
from nemo_mm.data.media.image_files import opened
from nemo_mm.data.media.tone_mapping import ColourSpace
from nemo_mm.errors import DataError

_T = Image.Transpose
# An EXIF orientation -> what makes the image upright.
_TURNS = {
    2: _T.FLIP_LEFT_RIGHT,
    3: _T.ROTATE_180,
    4: _T.FLIP_TOP_BOTTOM,
    5: _T.TRANSPOSE,
    6: _T.ROTATE_270,
    7: _T.TRANSVERSE,
    8: _T.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)


def decode(file: BinaryIO, name: str) -> Image.Image:
    with opened(file, name) as image:
        return as_shown(image, file)


def as_shown(image: Image.Image, file: BinaryIO) -> Image.Image:
    """Decode the current frame of an open image."""
    image.load()
    # Pillow's own `exif_transpose` also writes the EXIF data anew, and fails on any odd tag.
    turn = _TURNS.get(_orientation(image)) if image.format != "TIFF" else None
    shown = colour.to_srgb(image, _stated_space(image, file))
    if turn is None:
        return shown
    upright = shown.transpose(turn)
    upright.info.clear()  # a caller who heeds the orientation would turn it once more
    return upright


def upright_size(file: BinaryIO, name: str) -> tuple[int, int]:
    """Return the width and height of the upright image, without decoding it."""
    with opened(file, name) as image:
        if image.format == "PNG":
            _read_chunks_after_pixels(image, file)
        # Pillow's TIFF reader has applied its own tag to the size already, but not XMP's.
        is_applied = getattr(image, "tag_v2", {}).get(ExifTags.Base.Orientation) in _SIDEWAYS
        is_turned = _orientation(image) in _SIDEWAYS and not is_applied
        return (image.height, image.width) if is_turned else image.size


def colour_is_corrected(file: BinaryIO, name: str) -> bool:
    with opened(file, name) as image:
        return colour.is_corrected(image, _stated_space(image, file))


def _orientation(image: Image.Image) -> Any:
    try:
        # The PNG reader's own method would decode the pixels.
        value = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        return value if value in _TURNS else None
    except Exception:  # damaged metadata raise many kinds, and none of them harms the pixels
        return None


def _read_chunks_after_pixels(image: Any, file: BinaryIO) -> None:
    """Let Pillow pass over a PNG's pixels, since the orientation may follow them."""
    image.load_prepare()
    file.seek(image.tile[0][2])
    image.load_end()


def _stated_space(image: Image.Image, file: BinaryIO) -> ColourSpace:
    """Return the colour space of a HEIC or AVIF image that has no ICC profile."""
    if image.info.get("icc_profile"):
        return ColourSpace()
    if image.format == "HEIF" and (stated := image.info.get("nclx_profile")):
        return ColourSpace(stated["color_primaries"], stated["transfer_characteristics"])
    if image.format == "AVIF":  # Pillow does not pass it on
        with suppress(DataError), containers.opened(file, "") as container:
            return ColourSpace.of_stream(container.streams.video[0])
    return ColourSpace()
