"""Decode an image to what a viewer shows: upright, 8-bit RGB."""

import io
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from nemo_mm.errors import DataError
from nemo_mm.utils.patching import Patches

MAX_PIXELS = 250_000_000  # above the 200-megapixel phones
# Pillow's other formats include some that start outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000", "ICO")
_MARKS = (b"\xff\xd8", b"\x89PNG", b"GIF8", b"RIFF")


def decode(file: BinaryIO, name: str) -> Image.Image:
    with _opened(file, name) as image:
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return _to_rgb(image)


def upright_size(file: BinaryIO, name: str) -> tuple[int, int]:
    """Return the width and height of the upright image, from its header."""
    with _opened(file, name) as image:
        turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        # Pillow's TIFF reader has applied the orientation to the size already.
        return (image.height, image.width) if turned and image.format != "TIFF" else image.size


def check_pixels(width: int, height: int, name: str) -> None:
    if width * height > MAX_PIXELS:
        raise DataError(
            f"{name} has {width}x{height} pixels, over the limit of {MAX_PIXELS:,}; shrink it"
        )


@contextmanager
def _opened(file: BinaryIO, name: str) -> Iterator[Image.Image]:
    head = file.read(64)
    if not head:
        raise DataError(f"{name} is empty (0 bytes)")
    file.seek(0)
    try:
        # Pillow warns of damaged EXIF data, and its own limit on the size lies below ours.
        with warnings.catch_warnings(action="ignore"), Patches() as patches:
            patches.set(Image, "MAX_IMAGE_PIXELS", MAX_PIXELS)
            image = Image.open(file, formats=_FORMATS)
            check_pixels(*image.size, name)
            yield image
    except Image.DecompressionBombError as error:
        raise DataError(f"{name} is over the limit of {MAX_PIXELS:,} pixels; shrink it") from error
    except UnidentifiedImageError as error:
        raise DataError(f"{name} {_what_it_is(head)}") from error
    except (
        OSError,
        SyntaxError,
        ValueError,
        EOFError,
        IndexError,
        TypeError,
        struct.error,
    ) as error:
        raise DataError(f"{name} is truncated or damaged ({error})") from error


def _what_it_is(head: bytes) -> str:
    if head.startswith(_MARKS):
        return "is truncated or damaged in its header"
    if head[4:10] in (b"ftyphe", b"ftypmi"):
        return "is a HEIC image, which cannot be read; convert it to JPEG"
    if head.startswith(b"version https://git-lfs"):
        return "is not an image but a Git LFS pointer; run `git lfs pull`"
    return "is not an image" + (" but an HTML or XML page" if head.lstrip()[:1] == b"<" else "")


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        return _scale_deep_grey(image).convert("RGB")
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        return _through_profile(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    return image if image.mode == "RGB" else image.convert("RGB")


def _scale_deep_grey(image: Image.Image) -> Image.Image:
    """Scale deep greyscale to 8 bits. Pillow clips at 255, which turns a 16-bit scan white."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    peak = float(values.max())
    ranges = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
    white = next((limit for limit in ranges if peak <= limit), peak)
    if "transparency" in image.info:
        values = np.where(values == image.info["transparency"], white, values)
    return Image.fromarray((values.clip(0) * (255 / white)).round().astype(np.uint8))


def _through_profile(image: Image.Image) -> Image.Image:
    from PIL import ImageCms

    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(image.info["icc_profile"]))
        screen = ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, profile, screen, outputMode="RGB") or image
    except (ImageCms.PyCMSError, OSError):  # a viewer ignores a broken profile too
        return image.convert("RGB")
