"""Keep Pillow from refusing an image for metadata that it cannot parse. A viewer skips them too."""

import struct
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from PIL import Image, JpegImagePlugin, PngImagePlugin, TiffImagePlugin, TiffTags

from nemo_mm.utils.patching import Patches

_PARSING_ERRORS = (SyntaxError, ValueError, TypeError, LookupError, struct.error)
_PROFILE_HEADER_BYTES = 14
_MOST_TEXT_BYTES = 16 * 2**20
_NO_TAG = -1
_read_chunk, _check_chunk = PngImagePlugin.ChunkStream.call, PngImagePlugin.ChunkStream.crc
_load_exif = Image.Exif.load


def tolerate(patches: Patches) -> None:
    """Make Pillow skip bad metadata until `patches` closes. Bad pixels remain an error."""
    patches.set(Image.Exif, "load", _load_exif_if_readable)
    patches.set(PngImagePlugin.ChunkStream, "call", _read_or_skip_chunk)
    patches.set(PngImagePlugin.ChunkStream, "crc", _check_critical_chunk)
    patches.set(PngImagePlugin, "MAX_TEXT_CHUNK", _MOST_TEXT_BYTES)  # it limits profiles too
    patches.set(JpegImagePlugin, "MARKER", _JPEG_MARKERS)
    # Resolutions and a camera's further pictures are of no use here, so they are not parsed.
    patches.set(JpegImagePlugin.JpegImageFile, "_read_dpi_from_exif", _skip)
    patches.set(JpegImagePlugin.JpegImageFile, "_getmp", _skip)
    patches.set(TiffImagePlugin, "RESOLUTION_UNIT", _NO_TAG)
    patches.set(TiffTags, "TAGS_V2_GROUPS", {})


def drop_unreadable_xmp(image: Image.Image) -> None:
    """Remove XMP of the wrong type, which Pillow would search for an orientation."""
    if not isinstance(image.info.get("xmp", b""), bytes):
        del image.info["xmp"]


def _skip(image: Image.Image) -> None:
    return None


def _load_exif_if_readable(exif: Image.Exif, data: bytes) -> None:
    with suppress(*_PARSING_ERRORS):
        _load_exif(exif, data)


def _is_ancillary(chunk_type: bytes) -> bool:
    return chunk_type[:1].islower() and chunk_type not in (b"fcTL", b"fdAT")  # an APNG's frames


def _read_or_skip_chunk(stream: Any, chunk_type: bytes, position: int, length: int) -> bytes:
    if not _is_ancillary(chunk_type):
        return _read_chunk(stream, chunk_type, position, length)
    is_text = chunk_type in (b"tEXt", b"zTXt", b"iTXt")
    if not (is_text and stream.text_memory > _MOST_TEXT_BYTES):
        with suppress(OSError, *_PARSING_ERRORS):
            return _read_chunk(stream, chunk_type, position, length)
    stream.fp.seek(position + length)
    return b""


def _check_critical_chunk(stream: Any, chunk_type: bytes, data: bytes) -> None:
    if _is_ancillary(chunk_type):
        stream.crc_skip(chunk_type, data)
    else:
        _check_chunk(stream, chunk_type, data)


def _read_or_skip_segment(image: Any, marker: int) -> None:
    # Pillow reads a segment whole before parsing it, so the next one is found after an error.
    with suppress(*_PARSING_ERRORS):
        JpegImagePlugin.APP(image, marker)
    image.icclist = [part for part in image.icclist if len(part) >= _PROFILE_HEADER_BYTES]


def _tolerant(handler: Callable[..., None] | None) -> Callable[..., None] | None:
    return _read_or_skip_segment if handler is JpegImagePlugin.APP else handler


_JPEG_MARKERS = {
    marker: (name, description, _tolerant(handler))
    for marker, (name, description, handler) in JpegImagePlugin.MARKER.items()
}
