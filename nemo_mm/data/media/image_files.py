"""Open image files with Pillow, and say what is wrong with those that it cannot read."""

import importlib.util
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import BinaryIO

from PIL import Image, TiffImagePlugin, UnidentifiedImageError

from nemo_mm.data.media import bad_metadata
from nemo_mm.errors import DataError, first_line
from nemo_mm.utils.console import shorten
from nemo_mm.utils.patching import Patches

MAX_PIXELS = 250_000_000  # above the 200-megapixel phones
# Pillow's other formats include some that start outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000", "ICO")
_MARKS = (b"\xff\xd8", b"\x89PNG", b"GIF8", b"RIFF")
# Twelve-bit samples are packed alike in both byte orders, but Pillow lists only one of them.
_TIFF_LAYOUTS = {(b"MM", 1, (1,), 1, (12,), ()): ("I;16", "I;12"), **TiffImagePlugin.OPEN_INFO}


@contextmanager
def opened(file: BinaryIO, name: str) -> Iterator[Image.Image]:
    """Open an image by its header. Whatever fails, here or inside the block, is a DataError."""
    file.seek(0)
    head = file.read(64)
    if not head:
        raise DataError(f"{name} is empty (0 bytes)")
    try:
        with _our_settings():
            image = _open(file)
            check_pixels(*image.size, name)
            bad_metadata.drop_unreadable_xmp(image)
            yield image
    except DataError:
        raise
    except Image.DecompressionBombError as error:
        raise DataError(f"{name} is over the limit of {MAX_PIXELS:,} pixels; shrink it") from error
    except UnidentifiedImageError as error:
        raise DataError(f"{name} {_what_it_is(head)}") from error
    except Exception as error:  # Pillow's readers raise nearly every kind on damaged files
        raise DataError(
            f"{name} is truncated or damaged ({shorten(first_line(error), 200)})"
        ) from error


def has_format(file: BinaryIO, formats: Sequence[str] = _FORMATS) -> bool:
    """Return whether Pillow takes the file for one of its `formats`, be it sound or not."""
    Image.init()
    file.seek(0)
    head = file.read(16)
    file.seek(0)
    tests = (Image.OPEN[name][1] for name in formats if name in Image.OPEN)
    return any(test(head) for test in tests if test)


def check_pixels(width: int, height: int, name: str) -> None:
    if width * height > MAX_PIXELS:
        raise DataError(
            f"{name} has {width}x{height} pixels, over the limit of {MAX_PIXELS:,}; shrink it"
        )


@cache
def reads_heif() -> bool:
    return importlib.util.find_spec("pillow_heif") is not None


@contextmanager
def _our_settings() -> Iterator[None]:
    # Pillow warns of damaged EXIF data, and its own limit on the size lies below ours.
    with warnings.catch_warnings(action="ignore"), Patches() as patches:
        patches.set(Image, "MAX_IMAGE_PIXELS", MAX_PIXELS)
        patches.set(TiffImagePlugin, "OPEN_INFO", _TIFF_LAYOUTS)
        bad_metadata.tolerate(patches)
        yield


def _open(file: BinaryIO) -> Image.Image:
    try:
        return Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError:
        if not reads_heif():
            raise
        import pillow_heif

        file.seek(0)
        if not pillow_heif.is_supported(file):
            raise
        # Registering its opener instead would change Pillow for the whole process.
        return pillow_heif.HeifImageFile(file)


def _what_it_is(head: bytes) -> str:
    if head.startswith((b"\xff\xd8", *TiffImagePlugin.PREFIXES)):
        return (
            "is truncated or damaged in its header, or has a bit depth that Pillow cannot read; "
            "if a viewer shows it, convert it to PNG"
        )
    if head.startswith(_MARKS) or head[4:11] == b"ftypavi":
        return "is truncated or damaged in its header"
    if head[4:10] in (b"ftyphe", b"ftypmi", b"ftypms"):
        return "is a HEIC image, which needs the `heif` extra: pip install 'nemo-mm[heif]'"
    if head.startswith(b"version https://git-lfs"):
        return "is not an image but a Git LFS pointer; run `git lfs pull`"
    return "is not an image" + (" but an HTML or XML page" if head.lstrip()[:1] == b"<" else "")
